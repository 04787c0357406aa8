"""Reading and writing text files, and normalizing the image names in them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.images.image_files import IMAGE_SUFFIXES
from spwood_data.limits import MAX_LABEL_FILE_BYTES

MANIFEST_FILE = "spwood.json"  # marks a directory as spwood's output
# Not str.isprintable, which also rejects the joiners and wide spaces of ordinary writing.
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path) -> str:
    """Read UTF-8 text, without its byte-order mark and with universal newlines."""
    try:
        text = read_bytes(path).decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise SpwoodError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_bytes(path: Path) -> bytes:
    """Read a file of at most `MAX_LABEL_FILE_BYTES`."""
    with io.FileIO(os.fspath(path)) as file:
        if os.fstat(file.fileno()).st_size > MAX_LABEL_FILE_BYTES:
            raise SpwoodError(
                f"{path} is over the limit of {MAX_LABEL_FILE_BYTES >> 30} GiB. Split it."
            )
        return file.readall()


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines, stripped."""
    return list(filter(None, map(str.strip, read_text(path).split("\n"))))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_bytes("\n".join([*lines, ""]).encode())


def write_csv_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `format_csv_table` with a byte-order mark, without which Excel garbles non-ASCII."""
    path.write_bytes(format_csv_table(header, rows).encode("utf-8-sig"))


def format_csv_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    buffer = io.StringIO(newline="")
    csv.writer(buffer).writerows(map(escape_formula, row) for row in (header, *rows))
    return buffer.getvalue()


def normalize_reference(text: str) -> str:
    """Return an image's path from a label file with forward slashes, in Unicode form NFC."""
    return unicodedata.normalize("NFC", text.replace("\\", "/")).strip()


def normalize_image_name(text: str) -> str:
    """Return the image name in a path, without its directories and image suffix."""
    if text.isascii() and text.isalnum():  # a shortcut for long lists of plain names
        return text
    name = normalize_reference(text).rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return (stem if dot + suffix.lower() in IMAGE_SUFFIXES else name).strip()
