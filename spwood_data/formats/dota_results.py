"""DOTA's detection files, one for each class.

Task1_<class>.txt   image score x1 y1 x2 y2 x3 y3 x4 y4
Task2_<class>.txt   image score xmin ymin xmax ymax
"""

import re
import zipfile
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.tokenizer import TokenTable, map_blocks, to_data_frame
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.limits import MAX_COORDINATE
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_data.storage.files import normalize_image_name, normalize_reference, read_text
from spwood_data.structures.class_names import compute_class_key, index_classes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances

Task = Literal[1, 2]
_COORDINATE_COUNTS = {1: 8, 2: 4}
_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
_SCORE = re.compile(r"0|0?\.\d+|1(\.0+)?|[\d.]+e-\d+")  # a number from 0 to 1


def find_detection_files(directory: Path, task: Task) -> dict[str, Path]:
    """Return the `Task<task>_<class>.txt` files in `directory`, by class name."""
    if not directory.is_dir():
        raise SpwoodError(f"{directory} is not a directory of detection files, or a JSON file.")
    files = find_files_by_stem([directory], {".txt"}, nested=False).items()
    prefix = f"task{task}_"
    return {unquote(n[len(prefix) :]): path for n, path in files if n.lower().startswith(prefix)}


def read_detections(directory: Path, task: Task = 1, image_names: Collection[str] = ()) -> Dataset:
    """Read the files of one task.

    Args:
        directory: The directory that holds them.
        task: 1 for rotated boxes, 2 for horizontal ones.
        image_names: The dataset's image names, if known. A row that writes one of them keeps it.
            Any other name loses its directory and image suffix.
    """
    known_names = frozenset(image_names)
    files = find_detection_files(directory, task)
    if not files:
        hint = " For its Task2 files, use `task=2`." if find_detection_files(directory, 2) else ""
        raise SpwoodError(f"{directory} holds no Task{task}_<class>.txt file.{hint}")
    classes, class_indices = index_classes(list(files))
    image_indices: dict[str, int] = {}
    resolve_name = cache(partial(resolve_image_name, known_names=known_names))
    batches = []
    for class_index, path in zip(class_indices, files.values(), strict=True):
        text = read_text(path).replace("\t", " ")
        if text.startswith('"'):  # a spreadsheet quoted its cells
            text = text.replace('"', " ")
        parse_block = partial(_parse_block, path, task, class_index, known_names)
        for references, objects in map_blocks(parse_block, text):
            names = map(resolve_name, references)
            indices = [image_indices.setdefault(name, len(image_indices)) for name in names]
            image_index = np.array(indices, int)[objects.image_index]
            batches.append(replace(objects, image_index=image_index))
    return Dataset.from_instances(tuple(image_indices), classes, Instances.concatenate(batches))


def write_detections(detections: Dataset, directory: Path, task: Task = 1) -> None:
    """Write one file per class.

    In its name, spaces become hyphens, as DOTA's evaluation server requires, and characters that a
    file name cannot hold are percent-encoded.
    """
    import polars

    names = polars.Series(detections.names, dtype=polars.String)
    for class_index, name in enumerate(detections.classes):
        objects = detections.objects[detections.objects.class_index == class_index]
        corners = objects.corners.reshape(-1, 8) if task == 1 else compute_hboxes(objects.corners)
        rows = to_data_frame(names.gather(objects.image_index), objects.score, *corners.round(9).T)
        escaped = "".join(quote(c, safe="") if c in '%/\\:*?"<>|' else c for c in name)
        with (directory / f"Task{task}_{escaped.replace(' ', '-')}.txt").open("wb") as file:
            rows.write_csv(file, include_header=False, separator=" ", quote_style="never")


def write_submission(detections: Dataset, directory: Path) -> None:
    """Write the Task1 files, and `Task1.zip` of them for DOTA's evaluation server."""
    write_detections(detections, directory)
    with zipfile.ZipFile(directory / "Task1.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in find_detection_files(directory, 1).values():
            archive.write(path, path.name)


def resolve_image_name(reference: str, known_names: Collection[str]) -> str:
    path = normalize_reference(reference)
    *directories, file_name = path.split("/")
    # A stem that repeats in a dataset is prefixed with its directory, as in `day1_DJI_0001`.
    candidates = file_name, "_".join([*directories[-1:], normalize_image_name(path)])
    return next((name for name in candidates if name in known_names), normalize_image_name(path))


def _has_extra_column(
    reference: str, class_key: str, has_valid_scores: bool, known_names: Collection[str]
) -> bool:
    """Return whether an image name with spaces is rather a name and a score or a class."""
    tokens = reference.split()
    if len(tokens) == 1 or resolve_image_name(reference, known_names) in known_names:
        return False
    for index, token in enumerate(tokens[1:], 1):
        is_known = resolve_image_name(" ".join(tokens[:index]), known_names) in known_names
        if _SCORE.fullmatch(token) and (is_known or not token.isdecimal()):
            return True
        if is_known and compute_class_key(" ".join(tokens[index:])) == class_key:
            return True
        if _NUMBER.fullmatch(token) and not has_valid_scores:
            return True
    return False


def _parse_block(
    path: Path, task: Task, class_index: int, known_names: Collection[str], table: TokenTable
) -> tuple[list[str], Instances]:
    """Return the distinct image references in `table`, and its detections, which index them."""
    field_count = 1 + _COORDINATE_COUNTS[task]
    # An image's name may hold spaces: it is whatever comes before the numbers.
    name_token_count = table.token_count - field_count
    values = table.values.take(
        (table.first_token + name_token_count)[:, None] + np.arange(field_count), mode="clip"
    )
    is_valid = (name_token_count > 0) & np.isfinite(values[:, 0])
    is_valid &= (np.abs(values[:, 1:]) <= MAX_COORDINATE).all(1)
    if not is_valid.all():
        row = is_valid.argmin()
        raise SpwoodError(
            f"{path}, line {table.line_index[row] + 1}: cannot read {table.get_text(row)[:80]!r}. "
            f"A detection is an image name, a score and {field_count - 1} finite coordinates, with "
            "spaces between them and a point as the decimal mark."
        )
    references, image_index = table.join_tokens(table.first_token, name_token_count)
    invalid_counts = np.bincount(image_index, np.abs(values[:, 0] - 0.5) > 0.5, len(references))
    class_key = compute_class_key(path.stem.partition("_")[2])
    for index, reference in enumerate(references):
        if _has_extra_column(reference, class_key, not invalid_counts[index], known_names):
            line_number = table.line_index[np.argmax(image_index == index)] + 1
            raise SpwoodError(
                f"{path}, line {line_number}: the row has an extra column, since '{reference}' is "
                f"no image name. A detection is an image name, a score and {field_count - 1} "
                "coordinates."
            )
    corners, box_type = values[:, 1:], AnnotationType.RBOX
    if task == 2:
        corners, box_type = compute_hbox_corners(corners), AnnotationType.HBOX
    objects = Instances.from_arrays(image_index, class_index, corners, box_type, score=values[:, 0])
    return references, objects
