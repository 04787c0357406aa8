"""Tables as GitHub-flavored Markdown, aligned so that they also read well in a terminal."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

from spwood_data.storage.files import CONTROL_CHARACTER

# An underscore between two letters or digits is not emphasis.
_MARKUP_CHARACTER = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")


class CaptionedTable(NamedTuple):
    """A table of plain text. A row with one cell is the title of the rows below it."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    name_column_count: int  # the other columns hold numbers


def escape_markdown(text: str) -> str:
    """Return Markdown that renders as `text`, on one line."""
    return _MARKUP_CHARACTER.sub(r"\\\g<0>", CONTROL_CHARACTER.sub(" ", text))


def format_markdown(tables: Sequence[CaptionedTable]) -> str:
    """Return each table below its caption. Each titled section becomes a table of its own."""
    return "\n".join(map(_format_table, tables))


def _format_table(table: CaptionedTable) -> str:
    header, *rows = ([*map(escape_markdown, row)] for row in (table.header, *table.rows))
    columns = zip(header, *(row for row in rows if len(row) > 1), strict=True)
    widths = [max(3, *map(cell_len, column)) for column in columns]
    is_name = [index < table.name_column_count for index in range(len(header))]

    def format_row(row: Sequence[str]) -> str:
        paddings = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        items = zip(row, paddings, is_name, strict=True)
        return f"| {' | '.join(c + p if is_left else p + c for c, p, is_left in items)} |"

    rule = ["-" * (w - 1) + ":-"[is_left] for w, is_left in zip(widths, is_name, strict=True)]
    heading = [format_row(header), format_row(rule)]
    lines = [escape_markdown(table.caption), *(["", *heading] if len(rows[0]) > 1 else [])]
    for row in rows:
        lines += [format_row(row)] if len(row) > 1 else ["", f"**{row[0]}**", "", *heading]
    return "\n".join([*lines, ""])
