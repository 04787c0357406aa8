"""Tests that recognize each label format, usually from the first 4 KiB of a file.

A damaged label file is still recognized, so that its reader can report the damage.
"""

import json
import mmap
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from spwood_data.formats.tokenizer import DOTA_HEADER, SPREADSHEET_ERROR
from spwood_data.formats.yolo import is_yolo_row

MAX_SAMPLED_ROWS = 20
TOKEN = re.compile(r"[^\s,;|\"'()\[\]]+")
NUMBER = re.compile(
    rf"(?i:[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|[-+]?inf)|{SPREADSHEET_ERROR.pattern}"
)

_HEAD_BYTES = 4096
_MAX_CLASS_TOKENS = 5
_DETECTION_FILE = re.compile(r"task[12]_", re.IGNORECASE)
_METADATA_LINE = re.compile(r"[A-Za-z][\w ]*:|\s*$")
_XML_ROOT = re.compile(r"(?:<!--.*?-->|<[?!][^>]*>|[^<])*+<(?:[\w.-]+:)?([\w.-]+)", re.DOTALL)
_JSON_KEY = re.compile(r'"([\w -]+)"\s*:')
_IMAGES_VALUE = re.compile(rb'"images"\s*:\s*([\[{])')
_ANNOTATIONS_KEY = re.compile(rb'"annotations"\s*:')


class FileHead(NamedTuple):
    """The decoded start of a file."""

    path: Path
    text: str

    @property
    def json_keys(self) -> set[str]:
        return set(_JSON_KEY.findall(self.text))

    @property
    def is_json_array(self) -> bool:
        return self.text.lstrip().startswith("[")


def read_head(path: Path) -> FileHead:
    """Read the start of a file. Dropping NUL bytes exposes UTF-16, which the readers report."""
    with path.open("rb", buffering=0) as file:
        head = file.read(_HEAD_BYTES)
    return FileHead(path, head.replace(b"\0", b"").decode("utf-8", "ignore").lstrip("\ufeff"))


def is_yolo(head: FileHead) -> bool:
    return is_yolo_row(_find_label_row(head) or "")


def is_dota(head: FileHead) -> bool:
    return _find_label_row(head) is not None


def has_only_dota_header(path: Path) -> bool:
    """Return whether a text file has lines such as `gsd:0.5`, and only such `key:value` lines."""
    lines = read_head(path).text.strip().splitlines() if path.suffix.lower() == ".txt" else []
    is_metadata = all(_METADATA_LINE.match(line) for line in lines)
    return is_metadata and any(map(DOTA_HEADER.match, lines))


def has_xml_root(tags: Collection[str], head: FileHead) -> bool:
    root = _XML_ROOT.match(head.text)
    return root is not None and root[1] in tags


def is_labelme(head: FileHead) -> bool:
    keys = head.json_keys
    has_shapes = keys == {"shapes"} or ("shapes" in keys and {"version", "points"} & keys)
    return bool(has_shapes or {"imagePath", "imageData"} & keys) and not head.is_json_array


def is_label_studio(head: FileHead) -> bool:
    keys = head.json_keys
    if not head.is_json_array:
        return {"annotations", "result"} <= keys and bool({"from_name", "original_width"} & keys)
    has_results = {"annotations", "completions", "predictions"} & keys and {"data", "result"} & keys
    return bool(has_results or {"original_width", "annotation_id"} & keys)


def has_coco_images(bracket: bytes, head: FileHead) -> bool:
    """Return whether the file has COCO's keys, and its `images` value opens with `bracket`."""
    keys = head.json_keys
    if head.is_json_array or not {"images", "annotations", "categories", "licenses", "info"} & keys:
        return False
    # COCO's top-level keys come in any order and may be far apart.
    with head.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        images = _IMAGES_VALUE.search(data)
        is_match = bracket == (images[1] if images else b"[")
        if images and _ANNOTATIONS_KEY.search(data):
            return is_match
        try:
            json.loads(data[:].decode("utf-8-sig"))
        except ValueError, RecursionError:
            return is_match  # truncated, or not UTF-8
    return bracket == b"[" and {"annotations", "image_id"} <= keys


def _find_label_row(head: FileHead) -> str | None:
    """Return the first label row, "" if there is only DOTA's header, and None for other text.

    The first row decides. After a title or a damaged row, half of the rows must be labels.
    """
    if _DETECTION_FILE.match(head.path.name):
        return None
    rows: list[str] = []
    has_header = False
    for line in map(str.strip, head.text.splitlines()):
        if DOTA_HEADER.match(line):
            has_header = True
        elif TOKEN.search(line) and not line.startswith("# "):
            rows.append(line)
            if len(rows) == 1 and _is_label_row(line):
                return line
    sample = [row for row in rows if row[0] != "#" or _is_label_row(row)][:MAX_SAMPLED_ROWS]
    label_rows = list(filter(_is_label_row, sample))
    has_title = bool(label_rows) and label_rows == sample[-len(label_rows) :] and len(sample) <= 4
    if label_rows and (2 * len(label_rows) >= len(sample) or has_title):
        return label_rows[0]
    return "" if has_header else None


def _is_label_row(line: str) -> bool:
    tokens = TOKEN.findall(line)
    is_number = [NUMBER.fullmatch(token) is not None for token in tokens]
    number_count = sum(is_number)
    if len(tokens) == 2:  # a point without a class, but not `000005 -1` of VOC's ImageSets
        return number_count == 2 and tokens[1] not in ("-1", "0", "1")
    if is_number[:2] == [True, True]:
        return len(tokens) - number_count <= _MAX_CLASS_TOKENS
    return number_count >= 2 and len(tokens) - number_count <= 1 + (number_count >= 4)
