"""Label rows: DOTA's, and the two short forms for horizontal boxes and points.

x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]
xmin ymin xmax ymax class [difficult]
x y class [difficult]
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spwood_data.formats import dota_validation, tokenizer
from spwood_data.formats.builder import DatasetBuilder, ImageDirectories, Subsets
from spwood_data.formats.dota_validation import ROW_SYNTAX, YOLO_ROW_MESSAGE
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.storage.files import CONTROL_CHARACTER, write_lines
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType, Instances

_HEADER_OR_COMMENT = re.compile(rf"{tokenizer.DOTA_HEADER.pattern}|#|$", re.IGNORECASE)
# By AnnotationType, then for a line that starts with no coordinates.
_COORDINATE_COUNTS = np.array([8, 4, 2, 0])
_CORNER_COLUMNS = np.array([range(8), [0, 1, 2, 1, 2, 3, 0, 3], [0, 1] * 4, [0] * 8])
_NO_TYPE = len(AnnotationType)


class _Block(NamedTuple):
    objects: Instances  # `image_index` is the line index, and `class_index` refers to `names`
    names: list[str]
    errors: dict[int, str]  # by line index
    has_zero_difficulty: bool  # some row writes the difficulty 0


def read_dota(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read one file of rows per image. All files are concatenated and tokenized together."""
    texts = _read_texts(files, builder)
    paths = list(builder.label_files.values())
    starts = np.cumsum([0, *(text.count("\n") + 1 for text in texts)])
    declared_classes = builder.declared_classes
    declared_keys = set(map(compute_class_key, declared_classes))
    batches: list[Instances] = []
    names: list[str] = []
    errors: dict[int, str] = {}
    blocks = tokenizer.map_blocks(partial(_parse_block, declared_keys), "\n".join(texts))
    for block in blocks:
        batches.append(replace(block.objects, class_index=block.objects.class_index + len(names)))
        names += block.names
        errors |= block.errors
    objects = Instances.concatenate(batches)
    line_index = objects.image_index
    image_index = np.searchsorted(starts, line_index, "right") - 1
    last_rows = [
        row
        for row in np.flatnonzero(line_index == starts[image_index + 1] - 1).tolist()
        if texts[image_index[row]].endswith(names[objects.class_index[row]])
    ]
    messages = dota_validation.find_normalized_rows(objects, image_index)
    messages |= dota_validation.find_class_first_rows(objects, names)
    messages |= dota_validation.find_misread_boxes(objects, names)
    messages |= dota_validation.find_truncated_rows(objects, names, last_rows, declared_classes)
    if not any(block.has_zero_difficulty for block in blocks):
        messages |= dota_validation.find_numbered_classes(objects, names, declared_keys)
    errors |= {int(line_index[row]): message for row, message in messages.items()}
    for index, message in sorted(errors.items()):
        file_index = np.searchsorted(starts, index, "right") - 1
        builder.add_error(paths[file_index], index - starts[file_index] + 1, message)
    is_valid = ~np.isin(line_index, list(errors))
    objects = replace(objects, image_index=image_index)
    line_numbers = line_index - starts[image_index] + 1
    builder.add_instances(objects[is_valid], names, line_numbers[is_valid])


def write_dota(dataset: Dataset, directory: Path) -> None:
    """Create `directory` with one file per labeled image. Coordinates read back exactly."""
    import polars

    objects = dataset.objects
    coordinates = objects.corners.reshape(-1, 8).copy()
    is_short = objects.annotation_type != AnnotationType.RBOX
    coordinates[is_short, :4] = compute_hboxes(objects.corners[is_short])
    coordinates[np.arange(8) >= _COORDINATE_COUNTS[objects.annotation_type, None]] = np.nan
    classes = polars.Series(dataset.classes, dtype=polars.String).gather(objects.class_index)
    table = tokenizer.to_data_frame(*coordinates.T, classes, objects.difficult).fill_nan(None)
    lines = table.select(polars.concat_str("*", separator=" ", ignore_nulls=True))[:, 0].to_list()
    directory.mkdir(parents=True)
    images = zip(dataset.names, dataset.is_labeled, dataset.group_rows_by_image(), strict=True)
    for name, is_labeled, indices in images:
        if is_labeled:
            write_lines(directory / f"{name}.txt", map(lines.__getitem__, indices.tolist()))


def write_dota_metadata(dataset: Dataset, directory: Path) -> None:
    """Write what label rows cannot store: the order of the classes, and the background images."""
    write_lines(directory / "classes.txt", dataset.classes)
    is_background = dataset.is_complete & ~dataset.has_objects
    if is_background.any():
        write_lines(directory / "background.txt", np.array(dataset.names, object)[is_background])


def write_dota_dataset(subsets: Subsets, root: Path) -> ImageDirectories:
    """Write `<subset>/labelTxt`, with images in `<subset>/images`."""
    image_directories = {}
    for name, subset in subsets.items():
        directory = root if name == DEFAULT_SUBSET else root / name
        write_dota(subset, directory / "labelTxt")
        write_dota_metadata(subset, directory)
        image_directories[name] = [directory / "images"] * len(subset.names)
    return image_directories


def _read_texts(files: Mapping[str, Path], builder: DatasetBuilder) -> list[str]:
    """Register the images, and return the text of each; empty if its file has an error."""
    texts = []
    for name, path in files.items():
        with builder.capture_errors(path):
            builder.add_image(name, path)
            texts.append("")
            texts[-1] = builder.read_rows(path)
    return texts


def _parse_block(declared_keys: set[str], table: tokenizer.TokenTable) -> _Block:
    # A row's type is given by the longest run of 8, 4 or 2 numbers that leaves a class token.
    stops = np.append(np.flatnonzero(~np.isfinite(table.values)), len(table.values))
    number_count = stops[np.searchsorted(stops, table.first_token)] - table.first_token
    types = (np.minimum(number_count, table.token_count - 1)[:, None] < _COORDINATE_COUNTS).sum(1)
    counts = _COORDINATE_COUNTS[types]
    texts, text_index = table.join_tokens(table.first_token + counts, table.token_count - counts)
    # Few rows differ in type or in the text after the coordinates, so each pair is parsed once.
    row_codes = text_index.astype(int) * (_NO_TYPE + 1) + types
    codes, code_index = np.unique(row_codes, return_inverse=True)
    names, difficult = [""] * len(codes), np.zeros(len(codes), int)
    errors: dict[int, ValueError] = {}
    has_zero_difficulty = False
    for index, code in enumerate(codes.tolist()):
        text, annotation_type = texts[code // (_NO_TYPE + 1)], code % (_NO_TYPE + 1)
        try:
            if not text.startswith("# ") and (match := tokenizer.SPREADSHEET_ERROR.search(text)):
                raise ValueError(f"{match[0]} is a spreadsheet's error value. Correct the cell.")
            if annotation_type != _NO_TYPE:
                is_rbox = annotation_type == AnnotationType.RBOX
                names[index], difficult[index] = _parse_class(text, is_rbox, declared_keys)
                has_zero_difficulty |= not difficult[index] and names[index] != text
            elif not _HEADER_OR_COMMENT.match(text):
                raise ValueError(f"'{text[:40]}' does not start with coordinates. {ROW_SYNTAX}")
        except ValueError as error:
            errors[index] = error
    messages = {
        int(table.line_index[row]): _describe_error(table.get_text(row), errors[code_index[row]])
        for row in np.flatnonzero(np.isin(code_index, list(errors))).tolist()
    }
    rows = np.array(list(map(bool, names)), bool)[code_index]
    corners = table.values[table.first_token[rows, None] + _CORNER_COLUMNS[types[rows]]]
    objects = Instances.from_arrays(
        table.line_index[rows], code_index[rows], corners, types[rows], difficult[code_index[rows]]
    )
    return _Block(objects, names, messages, has_zero_difficulty)


def _parse_class(text: str, is_rbox: bool, declared_keys: set[str]) -> tuple[str, int]:
    """Return the class name and the difficulty from the `text` after a row's coordinates."""
    tokens = text.split()
    has_difficulty = len(tokens) > 1 and _parse_float(tokens[-1]) in (0, 1, 2)
    if has_difficulty and compute_class_key(" ".join(tokens[:-1])) not in declared_keys:
        has_difficulty = compute_class_key(" ".join(tokens)) not in declared_keys
    difficult = int(float(tokens.pop())) if has_difficulty else 0
    name = " ".join(tokens)
    if CONTROL_CHARACTER.search(name):
        raise ValueError("the class name holds control characters.")
    is_number = [_parse_float(token) is not None for token in tokens]
    if compute_class_key(name) in declared_keys or not any(is_number):
        return name, difficult
    if is_rbox and name.isdecimal():
        return name, difficult
    if has_difficulty and not is_number[0] and sum(is_number) == 1 and (is_rbox or is_number[-1]):
        return name, difficult  # such as "Boeing 737"
    hint = "" if is_number[0] else " List a class name that holds a number in classes.txt."
    raise ValueError(f"'{name[:40]}' is not a class name. {ROW_SYNTAX}{hint}")


def _describe_error(row: str, error: ValueError) -> str:
    """Return the likely cause of a refused `row`, or else the message of `error`."""
    tokens = row.split()
    values = [_parse_float(token) for token in tokens]
    numbers = [value for value in values if value is not None]
    if not all(map(math.isfinite, numbers)):
        return "a coordinate is not a finite number. Correct or remove the row."
    if len(numbers) < len(values):
        return str(error)
    if len(numbers) in (5, 9) and all(-0.5 <= value <= 1.5 for value in numbers[1:]):
        return YOLO_ROW_MESSAGE
    is_short = len(numbers) <= _COORDINATE_COUNTS[AnnotationType.RBOX]
    advice = ": is it truncated?" if is_short else ". Keep the coordinates, and add the class name."
    return (
        f"the row has {len(numbers)} numbers and no class{advice} "
        f"{ROW_SYNTAX} List classes that are numbers in classes.txt."
    )


def _parse_float(token: str) -> float | None:
    try:
        return float(token)
    except ValueError:
        return None
