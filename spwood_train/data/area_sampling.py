"""Crops and loss masks for the areas in which everything without a label is background."""

import cv2
import numpy as np

from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin
from spwood_train.data.transforms.affine import AffineTransform
from spwood_train.data.transforms.mosaic import Cell

# An area counts as one unit for each square of this side, in resized pixels, and at least as one.
_UNIT_SIDE = 64
_UNITS_PER_LABEL, _MAX_CROP_FRACTION = 8, 0.2
_SUBPIXEL_BITS = 3


class AreaSampler:
    """A dataset's areas in resized pixels. It is false if there are none.

    Args:
        dataset: Its areas are in original pixels.
        scale: Resized pixels per original pixel.

    Attributes:
        crop_fraction: Of the labeled crops, to place in areas. It grows with their size, since
            oversampling a few rejected boxes lowers the scores of their class.
    """

    def __init__(self, dataset: Dataset, scale: float) -> None:
        self.is_complete = dataset.is_complete
        self.rings: dict[int, list[list[np.ndarray]]] = {}  # by image and area; the exterior first
        self.bounds: dict[int, np.ndarray] = {}  # by image: (N, 4) of each area
        self.triangles: list[tuple[int, np.ndarray]] = []  # image index and (3, 2) vertices
        weights: list[float] = []
        for image_index, name in enumerate(dataset.names):
            if name in dataset.areas:
                weights += self._add_image(image_index, dataset, scale)
        self.triangle_cdf = np.cumsum(weights) / (sum(weights) or 1)
        sizes = [
            area.polygon.area for name in dataset.names for area in dataset.areas.get(name, ())
        ]
        unit_count = sum(max(1, size * (scale / _UNIT_SIDE) ** 2) for size in sizes)
        label_count = max(1, int((dataset.objects.origin != Origin.MODEL_LABELED).sum()))
        self.crop_fraction = min(_MAX_CROP_FRACTION, unit_count / _UNITS_PER_LABEL / label_count)

    def __bool__(self) -> bool:
        return bool(self.triangles)

    def sample_point(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return an image index and an (x, y) that is uniform within a random area."""
        image_index, vertices = self.triangles[
            np.searchsorted(self.triangle_cdf[:-1], rng.random())
        ]
        return image_index, rng.dirichlet(np.ones(3)) @ vertices

    def compute_complete_mask(
        self, image_index: int, view: AffineTransform, cell: Cell
    ) -> np.ndarray:
        """Return which pixels of `cell` show completely labeled ground: (H, W), or one value."""
        if self.is_complete[image_index] or image_index not in self.rings:
            return self.is_complete[image_index]
        mask = np.zeros((cell.height, cell.width), np.uint8)
        radius, bounds = np.hypot(cell.width, cell.height) / view.scale, self.bounds[image_index]
        is_near = ((bounds - np.tile(view.anchor, 2)) * (1, 1, -1, -1)).max(1) < radius
        for index in is_near.nonzero()[0].tolist():
            rings = self.rings[image_index][index]
            contours = [_transform_to_fixed_point(ring, view) for ring in rings]
            cv2.fillPoly(mask, contours, 1, shift=_SUBPIXEL_BITS)
        return mask.view(bool)

    def _add_image(self, image_index: int, dataset: Dataset, scale: float) -> list[float]:
        """Add an image's areas, and return the sampling weights of their triangles."""
        import shapely

        originals = [area.polygon for area in dataset.areas[dataset.names[image_index]]]
        polygons = shapely.transform(originals, lambda points: points * scale)
        self.bounds[image_index] = shapely.bounds(polygons)
        self.rings[image_index] = [
            [*map(shapely.get_coordinates, shapely.get_rings(polygon))] for polygon in polygons
        ]
        meshes = shapely.constrained_delaunay_triangles(shapely.make_valid(polygons))
        triangles, indices = shapely.get_parts(meshes, return_index=True)
        vertices = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
        self.triangles += [(image_index, triangle) for triangle in vertices]
        # An area's weight is its side, so that a large one does not displace all rejections.
        return (shapely.area(triangles) / np.sqrt(shapely.area(polygons))[indices]).tolist()


def _transform_to_fixed_point(points: np.ndarray, view: AffineTransform) -> np.ndarray:
    """Return (N, 2) scene `points` in the view, as OpenCV's drawing functions take them."""
    scaled = (points @ view.matrix.T + view.translation - 0.5) * 2**_SUBPIXEL_BITS
    return scaled.astype(np.int32)
