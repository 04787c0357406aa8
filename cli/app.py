"""The Typer application: its command list, help format and error reporting."""

import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from spwood_data.errors import SpwoodError

from .commands.check import run_check
from .commands.complete import run_complete
from .commands.convert import run_convert
from .commands.demo import run_demo
from .commands.evaluate import run_eval
from .commands.export import run_export
from .commands.merge import run_merge
from .commands.predict import run_predict
from .commands.results import run_results
from .commands.show import run_show
from .commands.split import run_split
from .commands.stats import run_stats
from .commands.suggest import run_suggest
from .commands.tile import run_tile
from .commands.train import run_train
from .commands.weaken import run_weaken
from .messages import ROOT_CONTEXT, replace_control_characters, translate_parameters

# Typer validates options with pydantic, and passes its messages on unchanged.
_PYDANTIC_WORDING = re.compile(r"Value error, |, unable to parse string as an? \w+")

# In the order of the help.
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": run_train,
    "complete": run_complete,
    "predict": run_predict,
    "suggest": run_suggest,
    "eval": run_eval,
    "results": run_results,
    "export": run_export,
    "demo": run_demo,
    "check": run_check,
    "stats": run_stats,
    "show": run_show,
    "split": run_split,
    "weaken": run_weaken,
    "convert": run_convert,
    "tile": run_tile,
    "merge": run_merge,
}

# Options that take a list in some command. Typer would keep only the last of several occurrences.
_LIST_OPTIONS = {"--subset", "--scale", "--bands", "--published", "--to", "--mix"}
_LIST_OPTIONS |= {"--method", "--partial", "--sparse", "--seed"}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as Typer does, but refuse a list option that is given more than once."""
        _, _, given = self.make_parser(ctx).parse_args(args.copy())
        for parameter in given:
            if parameter.opts[0] in _LIST_OPTIONS and given.count(parameter) > 1:
                message = (
                    "the option is repeated. Give it once; commas separate the values of a list"
                )
                raise typer.BadParameter(message, param_hint=f"'{parameter.opts[0]}'")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the parameters as Typer does, but without the Python type of each argument."""
        for kind in ("argument", "option"):
            parameters = [p for p in self.get_params(ctx) if p.param_type_name == kind]
            rows = [row for p in parameters if (row := p.get_help_record(ctx))]
            if kind == "argument":
                rows = [(name.split()[0], text) for name, text in rows]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


app = typer.Typer(
    description="Train oriented object detectors for aerial images from very few, very cheap "
    "labels.",
    epilog="New here? Run: spwood demo",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=_Command)(_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"spwood {version('spwood')}")
        raise typer.Exit


@app.callback()
def _start_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, description="Show the version and exit."
        ),
    ] = False,
) -> None:
    ROOT_CONTEXT.set(context)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command, by default the one in `sys.argv`, and exit with its status."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # spwood reports damaged files itself
    if arguments is None:
        arguments = sys.argv[1:]
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up as on Ctrl-C
        # Reading a dataset creates many long-lived containers, which the default rescans often.
        gc.set_threshold(100_000)
        atexit.register(_skip_final_collection)
    try:
        sys.exit(app(arguments or ["--help"], prog_name="spwood", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message = _PYDANTIC_WORDING.sub("", " ".join(error.format_message().split()))
        message = message.replace(": Input should", ": it must")
        _exit_with_error(f"{message.rstrip('.')}. See --help.", 2)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except SpwoodError as error:
        _exit_with_error(translate_parameters(str(error)))


def _skip_final_collection() -> None:
    """Save the 0.1 s of scanning every module, except with torch, whose bindings report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def _exit_with_error(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"Error: {replace_control_characters(message)}", err=True)
    sys.exit(status)
