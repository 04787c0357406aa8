"""The user's own code in a run: a backbone, a pseudo-label filter and an extra loss term.

A config holds each as an import path, `module:name`, or as the description of an object that was
passed from Python, `<module.Class(argument=1)>`, which cannot be imported.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from spwood_data.errors import SpwoodError
from spwood_train.config.import_paths import (
    IMPORTS_VARIABLE,
    import_listed_modules,
    import_user_module,
)
from spwood_train.config.schema import Config

# The settings that take an object, and the parameter of `train` for each.
_PARAMETERS = {"teacher.filter": "pseudo_label_filter", "loss.extra": "extra_loss"}
_BACKBONE_KEY = "model.backbone"


class Extensions(NamedTuple):
    """The objects that a run uses instead of, or besides, spwood's own."""

    pseudo_label_filter: Callable[..., Any] | None
    extra_loss: Callable[..., Any] | None
    source_hashes: dict[str, str]  # by `<setting>@source`, for the code whose source is available


def describe_objects(pseudo_label_filter: object, extra_loss: object) -> dict[str, str]:
    """Return the settings, by dotted key, that record the objects that are not None."""
    settings = {}
    for key, value in zip(_PARAMETERS, (pseudo_label_filter, extra_loss), strict=True):
        if value is None:
            continue
        if not callable(value):
            raise SpwoodError(f"`{_PARAMETERS[key]}` must be callable, not {value!r}.")
        settings[key] = f"<{_describe_value(value)}>"
    return settings


def import_requested_modules(config: Config, requested: Config) -> None:
    """Import the modules that the user names, and refuse code that only a stored run names.

    Args:
        config: The run's settings, which may be inherited from a stored run.
        requested: The defaults, with only what the user passed in this call.
    """
    listed_modules = import_listed_modules()
    for key in (_BACKBONE_KEY, *_PARAMETERS):
        value = attrgetter(key)(config) or ""
        is_requested, module = value == attrgetter(key)(requested), value.partition(":")[0]
        if value.startswith("<") or ":" not in value:
            continue
        if is_requested:
            import_user_module(module, f"{key}={value}")
        elif key != _BACKBONE_KEY and module not in listed_modules:  # timm looks a backbone up
            raise SpwoodError(
                f"The run uses {key}={value}, and a stored run never imports code by itself. If "
                f'you trust {module}, pass `settings=["{key}={value}"]` again, or set the '
                f"environment variable {IMPORTS_VARIABLE}={module}."
            )


def load_extensions(
    config: Config,
    pseudo_label_filter: Callable[..., Any] | None = None,
    extra_loss: Callable[..., Any] | None = None,
) -> Extensions:
    """Return the objects of a config that has passed `import_requested_modules`.

    A class is instantiated without arguments. `config` must record the given objects.
    """
    objects: list[Any] = []
    sources: dict[str, object] = {}
    for key, given in zip(_PARAMETERS, (pseudo_label_filter, extra_loss), strict=True):
        value, extension = attrgetter(key)(config) or "", given
        if given is None and value.startswith("<"):
            raise SpwoodError(
                f"{key}={value} describes a Python object. Pass it to spwood_train.train as "
                f"`{_PARAMETERS[key]}`, or set {key} to an import path, module:name."
            )
        if given is None and ":" in value:
            extension = _load_object(key, value)
        objects.append(extension() if inspect.isclass(extension) else extension)
        sources[key] = extension
    sources[_BACKBONE_KEY] = _find_custom_backbone(config.model.backbone)
    hashes = {f"{key}@source": _hash_source(code) for key, code in sources.items()}
    return Extensions(objects[0], objects[1], {k: value for k, value in hashes.items() if value})


def check_sources_are_unchanged(extensions: Extensions, manifest: Mapping[str, Any]) -> None:
    """Raise if the code of a resumed run differs from the code that its manifest records."""
    for key, digest in manifest.get("requested", {}).items():
        if extensions.source_hashes.get(key, digest) != digest:
            raise SpwoodError(
                f"The source code of {key.removesuffix('@source')} has changed since the run "
                "started. Restore it, or start a new run."
            )


def _load_object(key: str, path: str) -> Any:
    module_name, _, name = path.partition(":")
    module = import_user_module(module_name, f"{key}={path}")
    if not callable(value := getattr(module, name, None)):
        raise SpwoodError(f"{key}={path}: {module_name} has no class or function {name}.")
    try:
        if inspect.isclass(value):
            inspect.signature(value).bind()
    except TypeError as error:
        raise SpwoodError(
            f"{key}={path} is instantiated without arguments ({error}). Give them defaults, or "
            f"name an instance that {module_name} defines."
        ) from None
    return value


def _find_custom_backbone(backbone: str) -> object:
    """Return the function that builds `backbone`, if it is registered and not timm's own."""
    if not (timm := sys.modules.get("timm")):  # then nothing can have been registered
        return None
    name = backbone.rpartition(":")[2].partition(".")[0]
    function = timm.models.model_entrypoint(name) if timm.is_model(name) else None
    return function if function and not function.__module__.startswith("timm.") else None


def _hash_source(value: Any) -> str | None:
    """Hash the function or class behind `value`, with those of its module that it refers to."""
    value = value.func if isinstance(value, functools.partial) else value
    code = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    try:
        source = inspect.getsource(code)
        sources = [
            inspect.getsource(member)
            for name, member in sorted(getattr(inspect.getmodule(code), "__dict__", {}).items())
            if inspect.isfunction(member) or inspect.isclass(member)
            if name in source and member.__module__ == code.__module__
        ]
    except OSError, TypeError:  # None, a built-in, or code from an interactive session
        return None
    return hashlib.sha256("".join([source, *sources]).encode()).hexdigest()[:12]


def _describe_value(value: Any, depth: int = 0) -> str:
    """Return a name with the arguments that `value` was created with, without memory addresses."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe_value(item, depth + 1) for item in value)}]"
    arguments: dict[str, Any] = {}
    if isinstance(value, functools.partial):
        arguments = {str(i): item for i, item in enumerate(value.args)} | value.keywords
        value = value.func
    elif inspect.isfunction(value):  # a closure's other variables may be its mutable state
        variables = inspect.getclosurevars(value).nonlocals
        arguments = {k: v for k, v in variables.items() if isinstance(v, int | float | str)}
    elif not (inspect.isclass(value) or inspect.isroutine(value)):
        names = inspect.signature(type(value).__init__).parameters
        arguments = {name: getattr(value, name) for name in names if hasattr(value, name)}
    named = value if hasattr(value, "__qualname__") else type(value)
    items = [f"{k}={_describe_value(v, depth + 1)}" for k, v in arguments.items() if depth < 3]
    return f"{named.__module__}.{named.__qualname__}" + (f"({', '.join(items)})" if items else "")
