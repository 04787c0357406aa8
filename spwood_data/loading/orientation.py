"""Moving labels into the frame of images that have an EXIF orientation."""

from dataclasses import replace

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import LabelFrame, ParseResult, ValidationIssue
from spwood_data.geometry.boxes import compute_hbox_corners, compute_hboxes
from spwood_data.images.reader import read_exif_orientation
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.structures.instances import AnnotationType

_MAX_OUTPUT_DEPTH = 3  # of a label file below the manifest of spwood's output
# From stored to displayed pixels: whether to swap x and y, and then whether to flip each.
_TRANSFORMS = {
    2: (False, (True, False)),
    3: (False, (True, True)),
    4: (False, (False, True)),
    5: (True, (False, False)),
    6: (True, (True, False)),
    7: (True, (True, True)),
    8: (True, (False, True)),
}


def align_labels_with_exif(result: ParseResult) -> ParseResult:
    """Return `result` with its labels and stated sizes in the pixel frame of `read_image`.

    The size that a label file states decides its frame where it can. Otherwise the tool that wrote
    the file decides, or else the other images. If nothing does, an error is added to `issues`.
    """
    dataset, orientations = result.dataset, _read_orientations(result)
    if not orientations:
        return result
    sizes = {image: dataset.require_image_size(image) for image in orientations}
    frames_by_size = {
        image: _infer_frame(dataset.stated_sizes.get(dataset.names[image]), sizes[image], value)
        for image, value in orientations.items()
    }
    evidence = set(frames_by_size.values()) - {None}
    common_frame = evidence.pop() if len(evidence) == 1 else None

    corners, stated_sizes = dataset.objects.corners.copy(), dict(dataset.stated_sizes)
    issues, rows_by_image = list(result.issues), dataset.group_rows_by_image()
    for image, orientation in orientations.items():
        name, rows = dataset.names[image], rows_by_image[image]
        frame = frames_by_size[image] or _get_tool_frame(result, name) or common_frame
        if frame == LabelFrame.STORED:
            corners[rows] = _transform_corners(corners[rows], orientation, sizes[image])
            hbox_rows = rows[dataset.objects.annotation_type[rows] == AnnotationType.HBOX]
            corners[hbox_rows] = compute_hbox_corners(compute_hboxes(corners[hbox_rows]))
            if name in stated_sizes and _TRANSFORMS[orientation][0]:
                stated_sizes[name] = stated_sizes[name][::-1]
        elif frame is None and len(rows):
            message = (
                f"{dataset.paths[image]} has the EXIF orientation {orientation}, and it is unknown "
                "whether the labelling tool applied it. If the tool showed the image as a browser "
                "does, rotate its pixels (mogrify -auto-orient IMAGE). If not, remove the tag "
                "(exiftool -Orientation= IMAGE)."
            )
            issues.append(ValidationIssue(message, result.label_files[name]))
    objects = replace(dataset.objects, corners=corners)
    dataset = replace(dataset, objects=objects, stated_sizes=stated_sizes)
    return replace(result, dataset=dataset, issues=issues)


def _read_orientations(result: ParseResult) -> dict[int, int]:
    """Return the orientations other than 1, by image index, where labels may need a transform."""
    dataset, orientations = result.dataset, {}
    for image, (name, path) in enumerate(zip(dataset.names, dataset.paths, strict=True)):
        label_file = result.label_files.get(name)
        if path and (name in dataset.stated_sizes or label_file in result.frames):
            try:
                orientation = read_exif_orientation(path)
            except SpwoodError:  # reported by the command that needs the image
                continue
            if orientation != 1:
                orientations[image] = orientation
    return orientations


def _infer_frame(
    stated_size: tuple[int, int] | None, displayed_size: tuple[int, int], orientation: int
) -> LabelFrame | None:
    if not _TRANSFORMS[orientation][0] or displayed_size[0] == displayed_size[1]:
        return None
    if stated_size == displayed_size:
        return LabelFrame.DISPLAYED
    return LabelFrame.STORED if stated_size == displayed_size[::-1] else None


def _get_tool_frame(result: ParseResult, name: str) -> LabelFrame | None:
    path = result.label_files[name]
    frame = result.frames.get(path, LabelFrame.DISPLAYED)
    if frame != LabelFrame.UNKNOWN:
        return frame
    parents = path.absolute().parents[:_MAX_OUTPUT_DEPTH]
    return LabelFrame.DISPLAYED if any((p / MANIFEST_FILE).is_file() for p in parents) else None


def _transform_corners(
    corners: np.ndarray, orientation: int, displayed_size: tuple[int, int]
) -> np.ndarray:
    is_transposed, flips = _TRANSFORMS[orientation]
    corners = corners[..., ::-1] if is_transposed else corners
    corners = np.where(flips, displayed_size - corners, corners).round(9)
    is_mirrored = (is_transposed + sum(flips)) % 2
    return corners[:, [0, 3, 2, 1]] if is_mirrored else corners
