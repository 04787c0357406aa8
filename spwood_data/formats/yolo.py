"""Ultralytics' YOLO rows: a class index, then coordinates as fractions of the image size."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats import shapes
from spwood_data.formats.builder import DatasetBuilder, ImageDirectories, Losses, Subsets
from spwood_data.formats.tokenizer import SPREADSHEET_ERROR, normalize_separators
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.reader import read_image_size
from spwood_data.storage.files import write_lines
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import AnnotationType, Origin

_ULTRALYTICS_TOLERANCE = 0.01  # the fraction of the image size by which a box may exceed it
_ROW_SYNTAX = "a YOLO row is a class index, then pairs of numbers from about 0 to 1"
_POSE_MESSAGE = (
    "this looks like a YOLO pose row, a box with keypoints. Keep the first five numbers of each "
    "row, or export the labels for detection or OBB."
)
_AMBIGUOUS_SCORE_MESSAGE = (
    "the sixth number may be a score or an angle, and there are too few rows to tell. Write the "
    "four corners of each box, followed by the score if it is one."
)
_MAX_CHANCE_PROBABILITY = 1e-3  # that angles are sorted as scores are
_NOMINAL_SIZE = (1000, 1000)
_MAX_CENTER_DISTANCE = 3  # in image sizes: a corner may lie outside, but pixel values lie farther


def is_yolo_row(row: str) -> bool:
    return _parse_numbers(normalize_separators(row)) is not None


def read_yolo(files: Mapping[str, Path], builder: DatasetBuilder) -> None:
    """Read one file per image. `builder.declared_classes` holds the class names by index."""

    def get_size(name: str) -> tuple[int, int]:
        if name in builder.images:
            return read_image_size(builder.images[name])
        if not builder.counts_only:
            raise ValueError("YOLO rows are fractions of the image size, and the image has no file")
        return _NOMINAL_SIZE

    scored_rows = _read_files(files, builder, get_size)
    if scored_rows and _may_hold_angles(scored_rows.values()):
        path, rows = next(iter(scored_rows.items()))
        builder.add_error(path, min(rows), _AMBIGUOUS_SCORE_MESSAGE)


def read_yolo_detections(
    files: Mapping[str, Path], truth: Dataset, class_names: Sequence[str]
) -> Dataset:
    """Read the rows that Ultralytics writes with `save_txt` and `save_conf`, as detections.

    Args:
        files: The text files, by image name.
        truth: The ground truth, which gives the image sizes. Detections in other images have no
            true geometry, and can only be counted.
        class_names: The names by class index. If empty, the indices are the names.
    """
    image_indices = {name: index for index, name in enumerate(truth.names)}

    def get_size(name: str) -> tuple[int, int]:
        index = image_indices.get(name)
        return _NOMINAL_SIZE if index is None else truth.require_image_size(index)

    builder = DatasetBuilder({}, class_names)
    _read_files(files, builder, get_size)
    result = builder.build(sorted(files))
    detections = result.require_valid()
    if (unscored := np.flatnonzero(detections.objects.origin != Origin.MODEL_LABELED)).size:
        message = "a detection needs a score. Predict with save_conf=True."
        raise SpwoodError(str(result.create_issue(int(unscored[0]), message)))
    if not class_names and detections.classes and not {*detections.classes} & {*truth.classes}:
        raise SpwoodError(
            f"{next(iter(files.values())).parent} has class indices without names. "
            "Put the model's dataset YAML file or a classes.txt there."
        )
    return detections


def write_yolo(dataset: Dataset, directory: Path) -> None:
    """Create `directory` with one file of OBB rows per labeled image."""
    directory.mkdir(parents=True)
    objects, row_format = dataset.objects, "%d" + " %.12g" * 8
    for index, rows in enumerate(dataset.group_rows_by_image()):
        if dataset.is_labeled[index]:
            size = dataset.require_image_size(index) if len(rows) else _NOMINAL_SIZE
            fractions = (objects.corners[rows] / size).reshape(-1, 8)
            table = np.column_stack([objects.class_index[rows], fractions]).tolist()
            lines = (row_format % tuple(row) for row in table)
            write_lines(directory / f"{dataset.names[index]}.txt", lines)


def write_yolo_dataset(subsets: Subsets, root: Path) -> ImageDirectories:
    """Write `labels/<subset>` and `data.yaml`, with images in `images/<subset>`."""
    import yaml

    content: dict[str, object] = {"train": None, "val": None}  # Ultralytics requires both keys
    image_directories, classes = {}, {}
    for name, subset in subsets.items():
        key = "train" if name == DEFAULT_SUBSET else name
        write_yolo(subset, root / "labels" / key)
        content[key], classes = f"images/{key}", dict(enumerate(subset.classes))
        image_directories[name] = [root / "images" / key] * len(subset.names)
    text = yaml.safe_dump(content | {"names": classes}, sort_keys=False, allow_unicode=True)
    (root / "data.yaml").write_text(text, encoding="utf-8")
    return image_directories


def write_yolo_detections(detections: Dataset, directory: Path) -> None:
    write_yolo(detections, directory / "labels")
    write_lines(directory / "classes.txt", detections.classes)


def list_losses(dataset: Dataset) -> Losses:
    objects, images = dataset.objects, dataset.objects.image_index.tolist()
    sizes = {image: dataset.require_image_size(image) for image in sorted(set(images))}
    scale = np.array([sizes[image] for image in images]).reshape(-1, 1, 2)
    low, high = np.split(compute_hboxes(objects.corners / scale), 2, 1)
    fractions = np.hstack([(low + high) / 2, high - low])
    is_outside = (np.abs(fractions - 0.5) > 0.5 + _ULTRALYTICS_TOLERANCE).any(1)
    is_outside &= objects.annotation_type != AnnotationType.POINT
    return {
        ("object", "written without the difficult flag"): objects.difficult > 0,
        ("unlabelled image", "that Ultralytics will take as background"): ~dataset.is_labeled,
        ("box", "so far outside the image that Ultralytics will skip the image"): is_outside,
    }


def _read_files(
    files: Mapping[str, Path], builder: DatasetBuilder, get_size: Callable[[str], tuple[int, int]]
) -> dict[Path, dict[int, list[float]]]:
    """Add the rows to `builder`, and return those of each file that was read with scores."""
    outline_count, scored_rows = 0, {}
    pose_rows: list[tuple[Path, int]] = []
    for name, path in files.items():
        with builder.capture_errors(path):
            image = builder.add_image(name, path)
            rows = _parse_rows(path, builder)
            size = get_size(name) if rows else _NOMINAL_SIZE
            has_scores = _has_scores(list(rows.values()))
            if has_scores and rows:
                scored_rows[path] = rows
            origin = Origin.MODEL_LABELED if has_scores else Origin.GIVEN
            for line_number, (index, *values) in rows.items():
                with builder.capture_errors(path, line_number):
                    score = values.pop() if has_scores else 1.0
                    if _has_visibility_flags(values) and (2 in values or len(values) % 2):
                        raise ValueError(_POSE_MESSAGE)
                    shape = _parse_shape(values, size)
                    outline_count += len(values) > 4
                    if _fits_pose(values):
                        pose_rows.append((path, line_number))
                    class_name = _get_class_name(int(index), builder.declared_classes)
                    builder.add_instance(
                        image, line_number, class_name, shape, score=score, origin=origin
                    )
    if 2 * len(pose_rows) > outline_count:  # a few true polygons fit the pattern by chance
        builder.add_error(*pose_rows[0], _POSE_MESSAGE)
    return scored_rows


def _parse_rows(path: Path, builder: DatasetBuilder) -> dict[int, list[float]]:
    """Return the numbers of each valid row by line number, and report the other rows."""
    rows = {}
    for line_number, line in enumerate(map(str.strip, builder.read_rows(path).split("\n")), 1):
        if numbers := _parse_numbers(line):
            rows[line_number] = numbers
        elif line and (line[0] != "#" or SPREADSHEET_ERROR.match(line)):
            builder.add_error(path, line_number, f"cannot read '{line[:40]}': {_ROW_SYNTAX}.")
    return rows


def _parse_numbers(row: str) -> list[float] | None:
    try:
        index, *values = map(float, row.split())
    except ValueError:
        return None
    is_normalized = all(abs(value - 0.5) < _MAX_CENTER_DISTANCE for value in values)
    return [index, *values] if index.is_integer() and len(values) >= 4 and is_normalized else None


def _has_scores(rows: Sequence[Sequence[float]]) -> bool:
    """Return whether each row of a file ends in a score, as with `save_conf`."""
    if not all(len(row) % 2 == 0 and 0 < row[-1] <= 1 for row in rows):
        return False
    if all(_has_visibility_flags(row[1:]) for row in rows):
        return False
    # After a horizontal box the number may be an angle, but YOLO sorts its rows by score.
    scores = [row[-1] for row in rows if len(row) == 6]
    return sorted(scores) in (scores, scores[::-1])


def _may_hold_angles(files: Iterable[Mapping[int, Sequence[float]]]) -> bool:
    """Return whether rows `class cx cy w h angle` could be sorted in all `files` by chance."""
    probability = 1.0
    for rows in files:
        if any(len(row) != 6 for row in rows.values()):  # no angle follows a polygon
            return False
        probability *= min(1, 2 / math.factorial(len({row[-1] for row in rows.values()})))
    return probability > _MAX_CHANCE_PROBABILITY


def _has_visibility_flags(values: Sequence[float]) -> bool:
    return len(values) >= 7 and len(values) % 3 == 1 and {*values[6::3]} <= {0, 1, 2}


def _fits_pose(values: Sequence[float]) -> bool:
    """Return whether `values` could be a box and keypoints inside it, rather than a polygon."""
    cx, cy, width, height = values[:4]

    def is_in_box(x: float, y: float) -> bool:
        return abs(x - cx) <= 0.6 * width and abs(y - cy) <= 0.6 * height

    step = 3 if _has_visibility_flags(values) else 2
    if len(values) < 6 or (len(values) - 4) % step or (step == 2 and is_in_box(width, height)):
        return False
    keypoints = zip(values[4::step], values[5::step], strict=True)
    return all(is_in_box(x, y) for x, y in keypoints if x or y)


def _get_class_name(index: int, class_names: Sequence[str]) -> str:
    if index < 0 or (class_names and index >= len(class_names)):
        raise ValueError(f"there is no class {index} among the {len(class_names)} that are named")
    return class_names[index] if class_names else str(index)


def _parse_shape(values: Sequence[float], size: tuple[int, int]) -> shapes.Shape:
    if len(values) % 2:
        raise ValueError(
            f"{_ROW_SYNTAX}. The last number here is unpaired. A score must end every row of the "
            "file, in sorted order, and an angle is not supported: give the four corners"
        )
    # To pixels first: angles and lengths mean nothing while x and y have different scales.
    pixels = [round(value * size[axis % 2], 6) for axis, value in enumerate(values)]
    if len(pixels) == 4:
        cx, cy, w, h = pixels
        return shapes.from_hbox(cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
    if len(pixels) == 6:
        raise ValueError("the row has three corners, so it may be truncated")
    return shapes.from_polygon(pixels)
