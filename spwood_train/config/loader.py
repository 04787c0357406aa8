"""Building a config from a preset, a YAML file and `key=value` assignments."""

import difflib
import typing
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from spwood_data.errors import SpwoodError
from spwood_data.storage.files import read_text
from spwood_data.storage.parsers import parse_yaml
from spwood_train.config.schema import Config, Preset

_VALIDATOR = TypeAdapter(Config)
# What a setting must be, by pydantic's error type. The schema describes its other types itself.
_EXPECTED_VALUES = {"bool_type": "true or false", "tuple_type": "a list in [brackets]"}


def load_preset(name: str) -> Config:
    """Return the config of the preset `small`, `large` or `paper`."""
    if name not in typing.get_args(Preset):
        raise SpwoodError(f"There is no preset '{name}'. Choose small, large or paper.")
    text = (resources.files("spwood_train.config") / "presets" / f"{name}.yaml").read_text("utf-8")
    base = load_preset("small") if name == "large" else Config()
    return apply_overrides(base, parse_yaml(text, name) or {})


def apply_user_settings(config: Config, file: Path | None, assignments: Sequence[str]) -> Config:
    """Apply a YAML file, then `section.key=value` assignments whose values are YAML."""
    if file:
        config = apply_overrides(config, parse_yaml(read_text(file), str(file)) or {})
    for assignment in [assignments] if isinstance(assignments, str) else assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise SpwoodError(
                f"`settings` takes key=value, such as loss.omega=0.4, not '{assignment}'."
            )
        config = override_setting(config, key.strip(), parse_yaml(text, f"The value of {key}"))
    return config


def override_setting(config: Config, dotted_key: str, value: object) -> Config:
    """Return a copy of `config` with one setting, such as `loss.omega`, replaced."""
    for name in reversed(dotted_key.split(".")):
        value = {name: value}
    return apply_overrides(config, value)


def apply_overrides(config: Config, overrides: object) -> Config:
    """Return a copy of `config` with nested `overrides`, such as `{"loss": {"omega": 0.4}}`.

    Raises:
        SpwoodError: A key is unknown, or a value has the wrong type or is out of range.
    """
    try:
        return _copy_overridden_values(config, _VALIDATOR.validate_python(overrides), overrides)
    except ValidationError as error:
        raise SpwoodError(_format_error(error.errors()[0])) from None


def flatten_config(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return every setting of a config by its dotted key."""
    settings: dict[str, Any] = {}
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        settings |= flatten_config(value, f"{key}.") if is_dataclass(value) else {key: value}
    return settings


def _copy_overridden_values(base: Any, validated: Any, overrides: Any) -> Any:
    """Return `base` with the values of `validated` at the keys that `overrides` lists."""
    if not is_dataclass(type(base)):
        return validated
    values = {
        key: _copy_overridden_values(getattr(base, key), getattr(validated, key), value)
        for key, value in overrides.items()
    }
    return replace(base, **values)


def _format_error(error: ErrorDetails) -> str:
    location, defaults = error["loc"], Config()
    is_unknown = error["type"] in ("unexpected_keyword_argument", "invalid_key")
    key = ".".join(str(name) for name in location if is_unknown or isinstance(name, str))
    if not is_unknown and error["type"] != "dataclass_type":
        expected = _EXPECTED_VALUES.get(error["type"], error["msg"])
        expected = expected.removeprefix("Input should be ").replace("'", "")  # of a Literal
        return f"{key} must be {expected}, not {error['input']!r}."
    section = getattr(defaults, str(location[0])) if len(location) > is_unknown else defaults
    names = ", ".join(field.name for field in fields(section))
    if not is_unknown:
        return f"{key or 'A config'} holds named settings ({names}), not {error['input']!r}."
    value = error["input"]
    while isinstance(value, dict) and value:  # validation stops at a misspelled section
        name, value = next(iter(value.items()))
        key += f".{name}"
    matches = difflib.get_close_matches(key, list(flatten_config(defaults)), n=1, cutoff=0.5)
    advice = f"Did you mean {matches[0]}?" if matches else f"Choose from {names}."
    return f"There is no setting {key}. {advice}"
