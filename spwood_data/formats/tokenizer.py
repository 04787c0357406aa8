"""Splitting text rows into tokens. Polars parses many times faster than a loop over lines."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from spwood_data.concurrency import map_in_threads

if TYPE_CHECKING:
    import polars

DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?) *:", re.IGNORECASE)
# Such as #REF!, #NAME?, #N/A and their translations
SPREADSHEET_ERROR = re.compile(r"(?<!\S)#(?:[^\s#a-z]+[!?]|N/?[AVDB])(?!\S)")

_SEPARATORS = ',;\t"\xa0\ufeff'
_BLOCK_CHARACTERS = 1 << 20  # parsed at a time, which bounds memory and uses every core

# A comma inside a number, in a row whose numbers are separated by something else.
_COMMA_IN_NUMBER = re.compile(
    r"""^[ \t]*(?:
        -?(?:\d+,\d+|\d{1,3},\d{3}\.\d+|\d{1,3}\.\d{3},\d+)(?:[ \t;]+|,[ ]+)"?-?\d
        | (?:-?[\d.]+[ \t;]+)+-?[\d.]+,\d
        | (?:"?-?[\d.]+"?[ \t;,]+)*"-?[\d.]+,[\d.]+"
    )""",
    re.MULTILINE | re.VERBOSE,
)
_DECIMAL_COMMA_MESSAGE = (
    "a comma may be a decimal comma or a thousands separator here. Write 1024.5, not 1024,5 or "
    "1,024.5, and use one separator between all coordinates."
)


_EMPTY_CELL = re.compile(r'[,;\t][ "\xa0]*[,;\t]')
_DATA_ROW = re.compile(r'[\s,;"]*[-+.\d]')
_EMPTY_CELL_MESSAGE = "a cell is empty, which shifts the later columns. Fill it in or remove it."


@dataclass(frozen=True)
class TokenTable:
    """The non-empty lines of a text, split at spaces.

    Attributes:
        tokens: (T,) the tokens of all lines, concatenated.
        values: (T,) each token as a number, or NaN.
        line_index: (L,) the 0-based index of each line in the whole text.
        first_token: (L,) the index of each line's first token.
        token_count: (L,) the number of tokens in each line.
    """

    tokens: polars.Series
    values: np.ndarray
    line_index: np.ndarray
    first_token: np.ndarray
    token_count: np.ndarray

    def get_text(self, row: int) -> str:
        """Return the tokens of the `row`th non-empty line, joined by spaces."""
        return " ".join(self.tokens.slice(self.first_token[row], self.token_count[row]))

    def join_tokens(self, first: np.ndarray, count: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Join the (N,) token ranges that start at `first` and have `count` >= 1 tokens.

        Returns:
            The distinct joined texts, and the (N,) index of each range among them.
        """
        import polars

        if (count == 1).all():
            joined = self.tokens.gather(first)
        else:
            offsets = np.arange(count.sum()) - np.repeat(np.cumsum(count) - count, count)
            tokens = self.tokens.gather(np.repeat(first, count) + offsets)
            runs = polars.DataFrame(
                {"run": np.repeat(np.arange(len(count)), count), "text": tokens}
            )
            grouped = runs.set_sorted("run").group_by("run", maintain_order=True).agg("text")
            joined = grouped["text"].list.join(" ")
        distinct = joined.unique(maintain_order=True)
        return distinct.to_list(), joined.cast(polars.Enum(distinct)).to_physical().to_numpy()


def map_blocks[Result](parse: Callable[[TokenTable], Result], text: str) -> list[Result]:
    """Apply `parse` to each block of whole lines, in order."""
    spans, start, line_index = [], 0, 0
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        spans.append((start, end, line_index))
        start, line_index = end, line_index + text.count("\n", start, end)
    return map_in_threads(lambda span: parse(_tokenize(text[span[0] : span[1]], span[2])), spans)


def find_separator_errors(text: str) -> dict[int, str]:
    """Return a message by line number where the separators make the columns ambiguous."""
    errors = {}
    if any(separator in text for separator in ",;\t") and _EMPTY_CELL.search(text):
        lines = enumerate(text.split("\n"), 1)
        errors = {number: _EMPTY_CELL_MESSAGE for number, line in lines if _has_empty_cell(line)}
    if "," in text and (match := _COMMA_IN_NUMBER.search(text)):
        errors[text.count("\n", 0, match.start()) + 1] = _DECIMAL_COMMA_MESSAGE
    return errors


def normalize_separators(text: str) -> str:
    """Replace every character that may separate the fields of a label row with a space."""
    for separator in _SEPARATORS:
        text = text.replace(separator, " ")
    return text


def to_data_frame(*columns: np.ndarray | polars.Series) -> polars.DataFrame:
    import polars

    return polars.DataFrame({str(index): column for index, column in enumerate(columns)})


def _has_empty_cell(line: str) -> bool:
    """Return whether a label row has an empty cell that may stand for a missing value.

    Trailing cells never do. Leading cells and repeated tabs also serve for layout, so they count
    only where a pair of coordinates may be missing: at least two, in a row without all eight.
    """
    cells = re.split("[,;]", line)
    cells = [cell.strip('\t "\xa0') for cell in (cells if cells[1:] else line.split("\t"))]
    filled = [index for index, cell in enumerate(cells) if cell]
    if not _DATA_ROW.match(line) or filled[-1] < len(filled):
        return False
    has_inner_gap = filled[-1] - filled[0] >= len(filled) and ("," in line or ";" in line)
    is_short = len(normalize_separators(line).split()) < 9
    return has_inner_gap or (filled[-1] > len(filled) and is_short)


def _tokenize(text: str, first_line: int) -> TokenTable:
    import polars

    tokens_by_line = polars.Series([text]).str.split("\n")[0].str.split(" ")
    tokens = tokens_by_line.explode(empty_as_null=False)
    counts = tokens_by_line.list.len().to_numpy().astype(np.int64)
    is_empty = tokens == ""
    lines = np.searchsorted(np.cumsum(counts), is_empty.arg_true().to_numpy(), "right")
    tokens, counts = tokens.filter(~is_empty), counts - np.bincount(lines, minlength=len(counts))
    indices, starts = np.flatnonzero(counts), np.cumsum(counts) - counts
    values = tokens.cast(polars.Float64, strict=False).to_numpy()
    return TokenTable(tokens, values, indices + first_line, starts[indices], counts[indices])
