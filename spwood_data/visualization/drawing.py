"""Drawing of labels and detections on images."""

import colorsys
import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import cv2
import numpy as np

from spwood_data.concurrency import ProgressCallback, map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.images.codecs import write_image
from spwood_data.images.normalization import ValueRange
from spwood_data.images.raster import Raster, open_raster, read_overview
from spwood_data.sampling.hashing import hash_names
from spwood_data.structures.areas import Area
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances

type LineStyle = tuple[tuple[int, ...], int]  # color and thickness
type LegendEntry = tuple[tuple[int, ...], str]  # color and text
REFERENCE_STYLE: LineStyle = (255, 255, 255), 1

_MIN_BOX_RADIUS, _POINT_RADIUS = 12, 48  # half the side of an instance crop, in source pixels
_SUBPIXEL_BITS = 4
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_BACKGROUND_COLOR, _TEXT_COLOR = (24, 26, 30), (235, 235, 235)
_MARGIN, _ROW_HEIGHT, _LEGEND_PADDING = 6, 26, 44
_AREA_COLOR = (170, 170, 170)
_MIN_THICK_WIDTH = 40  # drawn pixels; a narrower box gets an outline of one pixel
_SCORE_FONT_SCALE = 0.33

_LONG_SIDE_RANGE = (800, 2400)  # of an annotated image, in pixels
_MAX_ENLARGEMENT = 2  # within that range; it makes room for outlines and scores


@functools.cache
def get_class_color(class_index: int) -> tuple[int, ...]:
    """Return a bright RGB color. Hues step by the golden angle, so nearby indices contrast."""
    hue = (0.14 + class_index * (3 - math.sqrt(5)) / 2) % 1
    saturation = 0.6 if 0.6 < hue < 0.78 else 0.85  # a saturated blue is too dark for a thin line
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, 1))


def draw_instances(
    image: np.ndarray, objects: Instances, scale: float, style: LineStyle | None = None
) -> None:
    """Draw boxes as outlines and points as circles, in place.

    Args:
        image: (H, W, 3) RGB bytes.
        objects: In the coordinates of the unscaled image.
        scale: Pixels of `image` per unit of those coordinates.
        style: By default each object's class color, 2 pixels thick, or 1 for a narrow box.
    """
    scaled = np.round((objects.corners * scale - 0.5) * 2**_SUBPIXEL_BITS)
    outlines = scaled.clip(-(2**30), 2**30).astype(np.int32)
    is_point = objects.annotation_type == AnnotationType.POINT
    widths = compute_enclosing_boxes(objects.corners)[:, 3] * scale
    thicknesses = np.where(is_point | (widths >= _MIN_THICK_WIDTH), 2, 1).tolist()
    for index, class_index in enumerate(objects.class_index.tolist()):
        line_style = style or (get_class_color(class_index), thicknesses[index])
        arguments = *line_style, cv2.LINE_AA, _SUBPIXEL_BITS
        if is_point[index]:
            cv2.circle(image, outlines[index, 0].tolist(), 4 << _SUBPIXEL_BITS, *arguments)
        else:
            cv2.polylines(image, [outlines[index]], True, *arguments)


def draw_scores(image: np.ndarray, objects: Instances, scale: float) -> None:
    """Write each score below 1 in percent, in place, where it hides no small object or other text.

    A score is inside a narrow box that has room, and else beside its box, or is left out.
    """
    objects = objects[np.argsort(-objects.score, kind="stable")]
    corners = (objects.corners * scale).clip(-(2**20), 2**20)
    _, _, lengths, widths, _ = compute_enclosing_boxes(corners).T
    is_text, is_object = np.zeros((2, *image.shape[:2]), np.uint8)
    for outline in corners[widths < _MIN_THICK_WIDTH].round().astype(np.int32):
        cv2.fillConvexPoly(is_object, outline, 1)
    rows = np.flatnonzero(objects.score < 1)
    percents = np.minimum(99, np.round(100 * objects.score[rows])).astype(int).tolist()
    text_sizes = {n: cv2.getTextSize(str(n), _FONT, _SCORE_FONT_SCALE, 1)[0] for n in set(percents)}
    sizes = np.array([text_sizes[percent] for percent in percents], int).reshape(-1, 2) + 2
    origins = _compute_text_origins(corners[rows], sizes)
    is_allowed = (origins >= 0).all(-1) & (origins + sizes[:, None] <= image.shape[1::-1]).all(-1)
    has_room = (lengths[rows] >= 2 * sizes[:, 0]) & (widths[rows] >= 0.8 * sizes[:, 1])
    # Beside a box in a crowd, a score could be taken for a neighbor's, so the center comes first.
    is_allowed[:, 0] &= has_room & (widths[rows] < _MIN_THICK_WIDTH)
    columns = percents, sizes.tolist(), origins.tolist(), is_allowed.tolist()
    for percent, (width, height), candidates, allowed in zip(*columns, strict=True):
        for index, (x, y) in compress(enumerate(candidates), allowed):
            window = slice(y, y + height), slice(x, x + width)
            hides_object = index > 0 and cv2.hasNonZero(is_object[window])
            if not (hides_object or cv2.hasNonZero(is_text[window])):
                is_text[window], image[window] = 1, image[window] // 4
                text, color, origin = str(percent), _TEXT_COLOR, (x + 1, y + height - 2)
                cv2.putText(image, text, origin, _FONT, _SCORE_FONT_SCALE, color, 1, cv2.LINE_AA)
                break


def _compute_text_origins(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the (N, 5, 2) top left pixels of a text inside, above, below, right and left of a box.

    Args:
        corners: (N, 4, 2) boxes, in pixels of the image.
        sizes: (N, 2) the width and height of each text.
    """
    (x, y), (width, height), rows = corners.T.swapaxes(1, 2), sizes.T, np.arange(len(corners))
    order = y.argsort(1)
    top, bottom = (rows, order[:, 0]), (rows, order[:, -1])
    centers = [
        (x.mean(1), y.mean(1)),
        (x[top], y[top] - height / 2 - 1),
        (x[bottom], y[bottom] + height / 2 + 2),
        (x.max(1) + width / 2 + 2, y.mean(1)),
        (x.min(1) - width / 2 - 1, y.mean(1)),
    ]
    origins = np.array(centers).transpose(2, 0, 1) - sizes[:, None] / 2
    return origins.round().astype(int)


def draw_areas(image: np.ndarray, areas: Sequence[Area], scale: float) -> None:
    """Draw the outlines of `areas` in grey, in place."""
    rings = [ring for _, polygon in areas for ring in (polygon.exterior, *polygon.interiors)]
    outlines = [(np.array(ring.coords) * scale).round().astype(np.int32) for ring in rings]
    cv2.polylines(image, outlines, True, _AREA_COLOR, 2, cv2.LINE_AA)


def draw_instance_crop(
    raster: Raster,
    instance: Instances,
    side: int,
    style: LineStyle | None = None,
    reference: Instances | None = None,
    context_factor: float = 1.5,
) -> np.ndarray:
    """Return a (side, side, 3) crop centered on one `instance`, drawn over `reference` in white.

    The crop shows `context_factor` times the extent of a box.
    """
    low, high = instance.corners[0].min(0), instance.corners[0].max(0)
    is_point = instance.annotation_type[0] == AnnotationType.POINT
    extent = float((high - low).max()) * context_factor
    radius = max(extent / 2, _POINT_RADIUS if is_point else _MIN_BOX_RADIUS)
    origin, scale = (low + high) / 2 - radius, side / (2 * radius)
    start = np.clip(origin, 0, np.array(raster.shape[1::-1]) - 1).astype(int)
    stop = start + int(2 * radius) + 2
    window = read_overview(raster, scale, (slice(start[1], stop[1]), slice(start[0], stop[0])))
    translation = np.column_stack([np.eye(2), (start - origin) * scale])
    crop = cv2.warpAffine(window, translation, (side, side))
    if reference:
        shifted = replace(reference, corners=reference.corners - origin)
        draw_instances(crop, shifted, scale, REFERENCE_STYLE)
    draw_instances(crop, replace(instance, corners=instance.corners - origin), scale, style)
    return crop


def draw_image_grid(
    dataset: Dataset, count: int = 6, columns: int = 3, side: int = 400
) -> np.ndarray:
    """Return the first `count` images with their objects drawn, in a grid above a legend."""
    pairs = zip(dataset.paths, dataset.group_rows_by_image(), strict=True)
    selected = [(path, rows) for path, rows in pairs if path][:count]
    pitch = side + _MARGIN
    size = math.ceil(len(selected) / columns) * pitch + _MARGIN, columns * pitch + _MARGIN, 3
    grid = np.full(size, _BACKGROUND_COLOR, np.uint8)
    for index, (path, rows) in enumerate(selected):
        raster = open_raster(path)
        scale = side / max(raster.shape[:2])
        image = read_overview(raster, scale)
        draw_instances(image, dataset.objects[rows], scale)
        top, left = (_MARGIN + pitch * cell for cell in divmod(index, columns))
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return append_legend(grid, dict(enumerate(dataset.classes)))


def append_legend(
    image: np.ndarray, classes: Mapping[int, str], notes: Sequence[LegendEntry] = ()
) -> np.ndarray:
    """Return `image` above a legend: the color and text of each class index, and then `notes`."""
    entries = [*((get_class_color(index), text) for index, text in classes.items()), *notes]
    text_widths = [cv2.getTextSize(text, _FONT, 0.5, 1)[0][0] for _, text in entries]
    width, column_width = image.shape[1], max(text_widths, default=0) + _LEGEND_PADDING
    columns = max(1, width // column_width)
    height = math.ceil(len(entries) / columns) * _ROW_HEIGHT + _MARGIN
    legend = np.full((height, width, 3), _BACKGROUND_COLOR, np.uint8)
    for index, (color, name) in enumerate(entries):
        row, column = divmod(index, columns)
        x, y = _MARGIN + column * column_width, _MARGIN + row * _ROW_HEIGHT
        cv2.rectangle(legend, (x, y), (x + 14, y + 14), color, cv2.FILLED)
        cv2.putText(legend, name, (x + 22, y + 13), _FONT, 0.5, _TEXT_COLOR, 1, cv2.LINE_AA)
    return np.vstack([image, legend])


def sample_images(dataset: Dataset, limit: int) -> np.ndarray:
    """Return a deterministic mask of up to `limit` image files, preferring those with objects."""
    has_file = dataset.has_file
    if not has_file.any() or limit < 1:
        raise SpwoodError("There is no image to draw on. Name a dataset that has its images.")
    order = np.lexsort((hash_names(dataset.names, "show"), ~dataset.has_objects, ~has_file))
    return has_file & np.isin(range(len(order)), order[:limit])


def write_annotated_images(
    directory: Path,
    dataset: Dataset,
    reference: Dataset | None,
    on_progress: ProgressCallback | None = None,
    *,
    value_range: ValueRange = None,
    bands: Sequence[int] | None = None,
) -> None:
    """Write one JPEG per image: `dataset` in class colors, over `reference` in thin white.

    Scores are written at their boxes, and counts in the legend. Both datasets must list the
    same images, and every image must have a file.
    """
    reference = reference or replace(dataset, objects=Instances.concatenate([]))
    rows, reference_rows = dataset.group_rows_by_image(), reference.group_rows_by_image()

    def write_annotated_image(index: int) -> None:
        path, objects = dataset.paths[index], dataset.objects[rows[index]]
        assert path
        raster = open_raster(path, value_range, bands)
        side = max(raster.shape[:2])
        scale = float(np.clip(_MAX_ENLARGEMENT * side, *_LONG_SIDE_RANGE)) / side
        image = read_overview(raster, scale)
        name, labels = dataset.names[index], reference.objects[reference_rows[index]]
        draw_areas(image, areas := dataset.areas.get(name, ()), scale)
        draw_instances(image, labels, scale, REFERENCE_STYLE)
        draw_instances(image, objects, scale)
        draw_scores(image, objects, scale)
        counts = Counter(sorted(objects.class_index.tolist()))
        classes = {n: f"{dataset.classes[n]}: {count:,}" for n, count in counts.items()}
        notes: list[LegendEntry] = [(_BACKGROUND_COLOR, f"total: {len(objects):,}")]
        notes += [(REFERENCE_STYLE[0], f"labels: {len(labels):,}")] if labels else []
        notes += [(_AREA_COLOR, f"areas: {len(areas):,}")] if areas else []
        notes += [(_BACKGROUND_COLOR, "scores in %")] if (objects.score < 1).any() else []
        write_image(directory / f"{name}.jpg", append_legend(image, classes, notes))

    directory.mkdir(exist_ok=True)
    map_in_threads(write_annotated_image, range(len(rows)), on_progress)
