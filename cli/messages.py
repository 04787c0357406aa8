"""Text for the terminal: library messages with options in place of parameters."""

import ast
import re
import shlex
from contextvars import ContextVar
from typing import Any

import typer

# Set before each command runs. Unlike Typer's own stack, it is still set when `main` gets an error.
ROOT_CONTEXT: ContextVar[typer.Context] = ContextVar("ROOT_CONTEXT")

_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]*))?`")


def replace_control_characters(text: str) -> str:
    """Replace control characters with "?", so that a file name cannot inject escape sequences."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def translate_parameters(message: str) -> str:
    """Replace `gap` with --gap, `force=True` with --force, and `kind="hbox"` with --kind hbox.

    Each command names its parameters as the library function does, so the options are read from
    the commands themselves. Backticked text that is not a parameter is left unchanged.
    """
    return _PARAMETER_PATTERN.sub(_translate_match, message)


def _translate_match(match: re.Match[str]) -> str:
    name, value_text = match.groups()
    parameter = _find_parameter(name)
    if parameter is None:
        return match[0]
    option = parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar
    if value_text is None:
        return option
    try:
        value = ast.literal_eval(value_text)
    except ValueError, SyntaxError:  # a placeholder such as FILE, or nan
        return f"{option} {value_text}"
    if value is True:
        return option
    if value is False or value is None:
        return next(iter(parameter.secondary_opts), f"no {option}")
    values = [*map(str, value)] if isinstance(value, list | tuple) else [str(value)]
    if not parameter.multiple:
        values = [(":" if ":" in (parameter.metavar or "") else ",").join(values)]
    return " ".join(f"{option} {shlex.quote(value)}" for value in values)


def _find_parameter(name: str) -> Any:
    """Return the running command's parameter `name`, else another command's option, else None."""
    context: Any = ROOT_CONTEXT.get()
    commands = context.command.commands
    candidates = [*commands[context.invoked_subcommand].params]
    for command in commands.values():
        candidates += [other for other in command.params if other.param_type_name == "option"]
    return next((parameter for parameter in candidates if parameter.name == name), None)
