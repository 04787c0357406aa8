"""Parsing of XML, JSON and YAML, and validation of the values in them.

The parsers raise SpwoodError. The validators raise ValueError, to which
`DatasetBuilder.capture_errors` adds the file and the location.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.storage.files import read_bytes, read_text

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_MAX_QUOTED_CHARACTERS = 40


def read_xml(path: Path) -> Any:
    """Return the root element of a file, without comments and namespaces.

    libxml2 refuses deep nesting and entity bombs by itself.
    """
    try:
        root = _get_xml_parser()(read_bytes(path))
    except SyntaxError as error:
        cause = " ".join(str(error.msg).split()).rstrip(".")
        raise SpwoodError(f"{path}, line {error.lineno}: not readable XML: {cause}.") from None
    if root.tag.startswith("{"):
        for element in root.iter("*"):
            element.tag = element.tag.rpartition("}")[2]
    return root


def read_json(path: Path) -> Any:
    """Parse a JSON file. A key that is repeated with different values is an error."""
    try:
        return json.loads(read_text(path), object_pairs_hook=_build_json_object)
    except json.JSONDecodeError as error:
        raise SpwoodError(f"{path}, line {error.lineno}: not readable JSON: {error.msg}.") from None
    except RecursionError:
        raise SpwoodError(f"{path} is nested too deeply to be a label file.") from None
    except ValueError as error:
        raise SpwoodError(f"{path}: not readable JSON: {str(error).partition(':')[0]}.") from None


def parse_yaml(text: str, source: object, *, as_text: bool = False) -> Any:
    """Parse YAML. A repeated key is an error, and a date stays text.

    Args:
        text: The document.
        source: The file or option that `text` came from, for messages.
        as_text: Leave every scalar a string, so that a class named `no` is not false.
    """
    import yaml

    try:
        return yaml.load(text, _get_yaml_loader(as_text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise SpwoodError(f"{source} is not valid YAML{line}: {cause}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SpwoodError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValueError, KeyError:  # from the constructors of scalars, as for `!!int abc` or `0x_`
        raise SpwoodError(
            f"{source} is not valid YAML: a number or boolean is malformed."
        ) from None


def require_type[Value](value: object, expected: type[Value], name: str) -> Value:
    """Return a JSON `value` if it is of the `expected` type, which is dict, list or str."""
    if not isinstance(value, expected):
        raise ValueError(f"{name} must be {_TYPE_NAMES[expected]}, not {_quote_value(value)}")
    return value


def get_field[Value](
    entry: Mapping[str, Any], key: str, expected: type[Value], *, required: bool = True
) -> Value:
    """Return `entry[key]` as a dict, list or str. An optional one is empty if missing or null."""
    if not required and entry.get(key) in (None, ""):
        return expected()
    if key not in entry:
        raise ValueError(f"'{key}' is missing")
    return require_type(entry[key], expected, f"'{key}'")


def get_objects(
    entry: Mapping[str, Any], key: str, *, required: bool = True
) -> list[dict[str, Any]]:
    """Return `entry[key]`, which must be a list of JSON objects."""
    items, name = get_field(entry, key, list, required=required), f"each item of '{key}'"
    return [require_type(item, dict, name) for item in items]


def parse_number(value: Any, name: str) -> float:
    """Convert a number or its text to a float. `name` identifies the value in the message."""
    try:
        if not isinstance(value, bool):
            return float(value)
    except TypeError, ValueError, OverflowError:
        pass
    if value is None:
        raise ValueError(f"{name} is missing")
    raise ValueError(f"{name} must be a number, not {_quote_value(value)}")


def parse_numbers(values: object, name: str) -> list[float]:
    """Convert a list of numbers, or of [x, y] pairs, to a flat list of floats."""
    items = require_type(values, list, name)
    if items and all(isinstance(item, list) and len(item) == 2 for item in items):
        items = [coordinate for pair in items for coordinate in pair]
    item_name = f"a value of {name}"
    return [parse_number(item, item_name) for item in items]


def _quote_value(value: object) -> str:
    if isinstance(value, dict | list):
        return _TYPE_NAMES[type(value)]
    text = repr(value) if isinstance(value, str) else json.dumps(value)
    return text[:_MAX_QUOTED_CHARACTERS]


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        for key, value in pairs:
            if content[key] != value:
                raise ValueError(f"the key '{key}' is repeated with different values. Keep one")
    return content


@functools.cache
def _get_xml_parser() -> Any:
    from lxml import etree

    # Without indentation nodes, libxml2 parses and iterates faster.
    parser = etree.XMLParser(
        collect_ids=False, remove_comments=True, remove_pis=True, remove_blank_text=True
    )
    return functools.partial(etree.fromstring, parser=parser)


@functools.cache
def _get_yaml_loader(as_text: bool) -> Any:
    import yaml

    base: Any = yaml.BaseLoader if as_text else yaml.SafeLoader

    class UniqueKeyLoader(base):
        def compose_mapping_node(self, anchor: str | None) -> Any:
            node, keys = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in keys:
                        problem = f"the key '{key.value}' is repeated. Merge the two entries"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    keys.add(key.value)
            return node

    UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", base.construct_scalar)
    return UniqueKeyLoader
