"""Finding images of different subsets that show the same ground."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ValidationIssue
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, read_georeference
from spwood_data.loading.pairing import ImageEntry

_MARGIN = 2  # pixels of each image's edge that may overlap, as adjacent tiles do after warping


def find_ground_overlaps(groups: Sequence[Sequence[ImageEntry]]) -> Iterator[ValidationIssue]:
    """Yield an error for each image that overlaps, on the map, an image of another group."""
    ordered = sorted(filter(None, groups), key=len)
    earlier: dict[ImageEntry, Any] = {}
    for group in ordered:
        if not earlier and group is ordered[-1]:
            return  # without opening the files of the largest group
        footprints = {image: shape for image in group if (shape := _read_footprint(image))}
        if earlier and footprints:
            import shapely

            images, others = list(footprints), list(earlier)
            tree = shapely.STRtree(list(earlier.values()))
            pairs = tree.query(list(footprints.values()), "intersects")
            for row, other_row in dict(pairs.T.tolist()).items():
                image, other = images[row], others[other_row]
                if image is not other:
                    yield ValidationIssue(
                        f"'{image.stem}' of {image.subset} overlaps '{other.stem}' of "
                        f"{other.subset} on the ground, so a score would include objects that were "
                        "trained on. Put both in one subset, or crop one.",
                        image.path,
                    )
        earlier |= footprints


def _read_footprint(image: ImageEntry) -> Any:
    """Return the image's outline in longitude and latitude, less the margin, or None."""
    georeference = None
    with contextlib.suppress(SpwoodError, OSError):  # reported by the command that needs its pixels
        georeference = read_georeference(image.path) if image.path else None
    if georeference is None:
        return None
    import shapely

    width, height = georeference.size
    outline = shapely.box(_MARGIN, _MARGIN, width - _MARGIN, height - _MARGIN)
    points = shapely.get_coordinates(outline.segmentize(max(width, height) / 16))
    ring = georeference.to_map(points, LONGITUDE_LATITUDE)
    ring = ring[np.isfinite(ring).all(1)]
    if len(ring) < 4:
        return None
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    return shapely.make_valid(shapely.Polygon(ring))
