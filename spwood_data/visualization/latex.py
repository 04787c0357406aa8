"""Tables as LaTeX that needs no package and compiles with any engine, whatever their text."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from spwood_data.storage.files import CONTROL_CHARACTER
from spwood_data.visualization.markdown import CaptionedTable

LATEX_SIGNATURE = "% Written by spwood results."
# \begin{document} sets \@nodocument to \relax.
_FILE_START = rf"""{LATEX_SIGNATURE} Compile this file, or \input it in a document.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\spwoodend{{}}\else
\documentclass{{article}}\def\spwoodend{{\end{{document}}}}
\addtolength{{\textwidth}}{{4cm}}\addtolength{{\hoffset}}{{-2cm}}\begin{{document}}\fi
"""
_FILE_END = "\\spwoodend\n"
_FALLBACK_DEFINITION = r"""% pdfLaTeX has no font for some characters, and prints their code points.
\providecommand{\spwoodchar}[2]{\ifdefined\Umathchar#1\else[U+#2]\fi}
"""
_REPLACEMENTS = {
    **{character: "\\" + character for character in "#%&_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # which \\ would take as arguments
    **{c: rf"\texttt{{\char{ord(c)}}}" for c in '"$\\^`~'},  # the default roman font lacks these
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
# The letters of LaTeX's default font encoding, in Unicode form NFD.
_SUPPORTED_LETTER = re.compile(
    "[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]|[ßæÆøØłŁœŒ]"
)
_LAST_LATIN_LETTER = "ž"
_LIGATURE = re.compile(r"([-'])(?=\1)")
_MAX_LINE_CHARACTERS, _COLUMN_GAP_CHARACTERS, _MAX_ROWS = 115, 3, 50


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text`. It may use the macro that `format_latex` defines."""
    text = unicodedata.normalize("NFC", CONTROL_CHARACTER.sub(" ", text))
    return _LIGATURE.sub(r"{\1}{}", "".join(map(_escape_character, text)))


def _escape_character(character: str) -> str:
    if character.isascii() or character in _REPLACEMENTS:
        return _REPLACEMENTS.get(character, character)
    is_supported = _SUPPORTED_LETTER.fullmatch(unicodedata.normalize("NFD", character))
    if is_supported and character <= _LAST_LATIN_LETTER:
        return character
    return rf"\spwoodchar{{{character}}}{{{ord(character):04X}}}"


def format_latex(tables: Sequence[CaptionedTable], *, is_file: bool) -> str:
    """Return `table` environments. One that would not fit on a page continues in further ones.

    Args:
        is_file: Make a file that compiles by itself, and that a document can also input.
    """
    text = "\n".join(_format_table(page) for table in tables for page in _paginate(table))
    text = _FALLBACK_DEFINITION * (r"\spwoodchar" in text) + text
    return _FILE_START + text + _FILE_END if is_file else text


def _paginate(table: CaptionedTable) -> Iterator[CaptionedTable]:
    columns = zip(table.header, *(row for row in table.rows if len(row) > 1), strict=True)
    widths = [max(map(len, column)) + _COLUMN_GAP_CHARACTERS for column in columns]
    names = list(range(table.name_column_count))
    pages = [[*names, len(names)]]
    for index in range(len(names) + 1, len(widths)):
        if sum(widths[column] for column in (*pages[-1], index)) > _MAX_LINE_CHARACTERS:
            pages.append([*names])
        pages[-1].append(index)
    batches = itertools.batched(table.rows, _MAX_ROWS, strict=False)
    for number, (rows, page) in enumerate(itertools.product(batches, pages)):
        header, *cells = ([r[i] for i in page] if r[1:] else r for r in (table.header, *rows))
        caption = f"{table.caption} Continued." if number else table.caption
        yield table._replace(caption=caption, header=header, rows=cells)


def _format_table(table: CaptionedTable) -> str:
    column_count = len(table.header)

    def format_row(row: Sequence[str]) -> str:
        cells = " & ".join(map(escape_latex, row))
        title = rf"\hline \multicolumn{{{column_count}}}{{l}}{{\textit{{{cells}}}}}"
        return (cells if row[1:] else title) + r" \\"

    alignment = ("l" * table.name_column_count).ljust(column_count, "r")
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize",
        rf"\caption[]{{{escape_latex(table.caption)}}}\smallskip",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        format_row(table.header) + (r" \hline" if table.rows[0][1:] else ""),
        *map(format_row, table.rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])
