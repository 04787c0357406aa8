"""The pictures on which suggestions are answered in a labeling tool."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from spwood_data.formats.suggestion_record import PICTURE_DIRECTORY, Suggestion
from spwood_data.images.codecs import write_image
from spwood_data.images.raster import Raster, read_overview
from spwood_data.structures.dataset import Dataset
from spwood_data.visualization.drawing import REFERENCE_STYLE, draw_instances


def write_suggestion_pictures(
    suggestions: Sequence[Suggestion],
    dataset: Dataset,
    open_image: Callable[[int], Raster],
    directory: Path,
) -> None:
    """Write a crop around each suggestion, with the labels of `dataset` drawn on it in white.

    Args:
        suggestions: In images of `dataset`.
        dataset: Its labels become pixels, so that no edit of a picture's shapes can change them.
        open_image: Returns the RGB pixels of an image index.
        directory: The output directory.
    """
    (directory / PICTURE_DIRECTORY).mkdir()
    names = {suggestion.image for suggestion in suggestions}
    for image_index, rows in enumerate(dataset.group_rows_by_image()):
        if (name := dataset.names[image_index]) not in names:
            continue
        raster, labels = open_image(image_index), dataset.objects[rows]
        for suggestion in (item for item in suggestions if item.image == name):
            left, top, right, bottom = suggestion.window
            window = slice(top, bottom), slice(left, right)
            pixels = read_overview(raster, suggestion.scale, window).copy()  # it may be a view
            shifted = replace(labels, corners=suggestion.to_picture(labels.corners))
            draw_instances(pixels, shifted, 1, REFERENCE_STYLE)
            write_image(directory / PICTURE_DIRECTORY / suggestion.picture_file, pixels)
