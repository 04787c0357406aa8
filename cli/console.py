"""Terminal output. Names from users' files are always shown as text, never read as markup."""

import contextlib
import io
import json
import logging
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .messages import ROOT_CONTEXT, replace_control_characters, translate_parameters

NESTED_COMMAND = "nested"  # the `obj` of the context of a command that `demo` runs

_LOG_INTERVAL_SECONDS = 30
_PIPED_WIDTH = 10_000  # so that no table wraps in a log


class _ConsoleHandler(logging.Handler):
    def __init__(self, output: CommandOutput) -> None:
        super().__init__()
        self.output = output

    def emit(self, record: logging.LogRecord) -> None:
        self.output.print_warning(record.getMessage())


class CommandOutput:
    """Prints text to stdout, or with `as_json` to stderr, so that stdout holds only JSON."""

    def __init__(self, as_json: bool = False) -> None:
        # Under torchrun, only rank 0 prints.
        quiet = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
        self.is_main_process = not quiet
        self.suggests_commands = not quiet and ROOT_CONTEXT.get().obj != NESTED_COMMAND
        self.as_json = as_json and not quiet
        self.console = Console(
            stderr=as_json, quiet=quiet, highlight=False, markup=False, emoji=False
        )
        if isinstance(self.console.file, io.TextIOWrapper):
            self.console.file.reconfigure(errors="replace")  # the encoding may lack a script
        if not self.console.is_terminal:
            self.console.width = _PIPED_WIDTH
        logging.getLogger("spwood").handlers = [_ConsoleHandler(self)]

    def print_line(self, line: str, style: str | None = None) -> None:
        self.console.print(replace_control_characters(line), style=style, soft_wrap=True)

    def print_warning(self, message: str) -> None:
        self.print_line(translate_parameters(message), "yellow")

    def print_written(self, path: Path) -> None:
        self.print_line(f"Wrote {path}", "green")

    def print_next_command(self, arguments: Sequence[str | Path]) -> None:
        """Suggest a command, if any. It goes to stderr, so that stdout ends with the result."""
        if arguments and self.suggests_commands:
            join = subprocess.list2cmdline if os.name == "nt" else shlex.join
            line = replace_control_characters(join([*map(str, arguments)]))
            console = Console(stderr=True, highlight=False, markup=False, emoji=False)
            console.print(f"Next: spwood {line}", style="cyan", soft_wrap=True)

    def print_table(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], has_total: bool = True
    ) -> None:
        """Print a table, with any total in its last row. Columns that do not fit continue below."""
        columns = [
            [Text(replace_control_characters(cell)) for cell in column]
            for column in zip(header, *rows, strict=True)
        ]
        widths = [
            max(line.cell_len for c in column for line in c.split()) + 3 for column in columns
        ]
        pages: list[list[int]] = [[0]]
        for index in range(1, len(columns)):
            page_width = sum(widths[column] for column in pages[-1])
            if len(pages[-1]) > 1 and page_width + widths[index] > self.console.width:
                pages.append([0])
            pages[-1].append(index)
        for page in pages:
            table = Table(box=box.HORIZONTALS, pad_edge=False, border_style="dim")
            for index in page:
                table.add_column(columns[index][0], justify="right" if index else "left")
            for row in range(1, len(rows) + 1):
                cells = (columns[index][row] for index in page)
                table.add_row(*cells, end_section=has_total and row == len(rows) - 1)
            self.console.print(table)

    def print_json(self, content: dict[str, Any]) -> None:
        if self.as_json:
            sys.stdout.write(json.dumps(content) + "\n")

    @contextlib.contextmanager
    def track_images(self) -> Generator[Callable[[float, int], None]]:
        """Yield a progress callback of the count of processed images and the total."""
        with self.track_progress() as update_progress:
            yield lambda count, total: update_progress(
                count / total, f"image {math.ceil(count):,} of {total:,}"
            )

    @contextlib.contextmanager
    def track_progress(self) -> Generator[Callable[[float, str], None]]:
        """Yield a callback of the fraction done and a status: a bar on a terminal, else lines."""
        if not self.console.is_terminal:
            next_log_time = time.monotonic() + 1  # a short task prints no progress

            def log_progress(fraction: float, status: str) -> None:
                nonlocal next_log_time
                if time.monotonic() >= next_log_time:
                    self.print_line(f"{fraction:4.0%}  {status}")
                    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

            yield log_progress
            return

        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        status_column = TextColumn("{task.description}", markup=False)
        columns = BarColumn(16), TaskProgressColumn(), status_column
        with Progress(*columns, console=self.console, transient=True) as bar:
            task = bar.add_task("", total=1, visible=False)
            yield lambda fraction, text: bar.update(
                task, completed=fraction, description=text, visible=True
            )


def start_output(as_json: bool, action: str, *paths: Path) -> CommandOutput:
    """Return a command's output, after printing a first line that names its inputs."""
    output = CommandOutput(as_json)
    output.print_line(f"{action}: {', '.join(str(p if p.name else p.resolve()) for p in paths)}")
    return output
