"""Estimating a region, and so a size, for each point label.

The watershed and the segmenter each propose several candidates. A point takes the one that most
resembles an object centered on it, and whose size best agrees with the rest of its class.
"""

from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from spwood_data.concurrency import ProgressCallback
from spwood_data.images.raster import Raster
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType
from spwood_train.config.schema import DataConfig
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.transforms.affine import extract_patch
from spwood_train.preprocessing import watershed
from spwood_train.preprocessing.edge_fitting import fit_box_to_edges
from spwood_train.preprocessing.noise_estimation import estimate_denoising_sigma
from spwood_train.preprocessing.regions import REGION_DTYPE, penalize_outside_regions, score_regions
from spwood_train.preprocessing.segmenter import CANDIDATE_COUNT, PATCH_SIZE, Segmenter

REGION_METHOD_VERSION = 3  # part of the cache key: increment it whenever the regions change

_REFERENCE_POINT_COUNT = 48  # points of a class that try every watershed setting
_SIZING_POINT_COUNT = 8  # replaces it if the segmenter takes every point of the class
_SELECTED_SETTING_COUNT = 6  # settings that its other points try
_CALIBRATION_POINT_COUNT = 6  # points of a class that the segmenter tries at every patch size
_BATCH_SIZE = 16  # points
# A class's patch side is the larger of these multiples of its objects' length and of the square
# root of their area.
_LENGTH_RATIO, _ROOT_AREA_RATIO = 1.5, 2.4
_DEFAULT_PATCH_SIDE = 64.0  # in scene pixels, if the watershed finds no region
_PATCH_FACTORS = (1, 2, 0.5)  # of that side, tried in order until a mask has `_ACCEPTED_QUALITY`
_CALIBRATION_FACTORS = (*_PATCH_FACTORS, 4)  # the watershed often finds only a part
_ACCEPTED_QUALITY = 0.2
_AREA_EXPONENT = 0.35  # a part of an object also scores well, so larger masks get a bonus


@dataclass
class PointRegionEstimator:
    """Estimates the regions of a dataset's point labels. Labels are identified by their rows.

    Attributes:
        dataset: Its other labels only bound the Voronoi cells of the points.
        centers: (N, 2) for all labels, in the pixels of `images`.
        images: The dataset's images. They are denoised here if necessary.
        segmenter: Where it finds candidates, they replace the watershed's.
        on_progress: Receives the finished and the total number of points.
    """

    dataset: Dataset
    centers: np.ndarray
    images: ImageCache
    segmenter: Segmenter | None
    on_progress: ProgressCallback | None

    def __post_init__(self) -> None:
        self.objects, self.rows_by_image = self.dataset.objects, self.dataset.group_rows_by_image()
        self.rows = np.flatnonzero(self.objects.annotation_type == AnnotationType.POINT)
        image_indices, self.finished_count = self.objects.image_index[self.rows], 0
        sigma = estimate_denoising_sigma(self.images, image_indices, self.centers[self.rows])
        self.images = replace(self.images, blur_sigma=sigma)

    def estimate_regions(self, config: DataConfig) -> np.ndarray:
        """Return a `REGION_DTYPE` record for each point, of size zero if no region is found.

        `config.object_size` narrows the search. The segmenter is slow, so the classes share
        `config.segmented_points`.
        """
        settings = watershed.list_watershed_settings(config.object_size)
        regions, classes = np.zeros(len(self.centers), REGION_DTYPE), self.objects.class_index
        class_indices, counts = np.unique(classes[self.rows], return_counts=True)
        quota = compute_class_quota(counts, config.segmented_points)
        for class_index in class_indices:
            rows = self.rows[classes[self.rows] == class_index].tolist()
            needs_watershed = not self.segmenter or len(rows) > quota
            reference_count = _REFERENCE_POINT_COUNT if needs_watershed else _SIZING_POINT_COUNT
            reference_rows = subsample_rows(rows, reference_count)
            proposals = {row: self._run_watershed(row, settings) for row in reference_rows}
            references = np.stack(list(proposals.values()))
            selected = [settings[index] for index in _select_settings(references)]
            segmented, references = self._run_segmenter(subsample_rows(rows, quota), references)
            proposals |= segmented
            for row in rows:
                if (candidates := proposals.get(row)) is None:
                    candidates = self._run_watershed(row, selected)
                regions[row] = _select_best_region(candidates, references)
                scene, shapes = self._get_scene(row), regions["shape"]
                shapes[row] = fit_box_to_edges(scene, self.centers[row], shapes[row])
            self.finished_count += len(rows)
            self._report_progress()
        return regions[self.rows]

    def _run_watershed(self, row: int, settings: list[watershed.WatershedSetting]) -> np.ndarray:
        """Return one candidate per setting."""
        scene, point = self._get_scene(row), self.centers[row]
        # Only the same class bounds a point's Voronoi cell: a court may lie inside a stadium.
        rows, classes = self.rows_by_image[self.objects.image_index[row]], self.objects.class_index
        is_same_class = classes[rows] == classes[row]
        offsets = self.centers[rows[is_same_class]] - point
        regions = watershed.compute_watershed_regions(scene, point, offsets, settings)
        return penalize_outside_regions(regions, point, scene)

    def _run_segmenter(self, rows: list[int], references: np.ndarray) -> tuple[dict, np.ndarray]:
        """Return the candidates by row, for the rows that have any, and the updated references.

        A few calibration points go first, and correct the watershed's estimate of the patch side.
        """
        proposals: dict[int, np.ndarray] = {}
        if not self.segmenter or not rows:
            return proposals, references
        calibration_rows = subsample_rows(rows, _CALIBRATION_POINT_COUNT)
        other_rows = [row for row in rows if row not in calibration_rows]
        side = _estimate_patch_side(references)
        for group in (calibration_rows, *batched(other_rows, _BATCH_SIZE, strict=False)):
            is_calibration = group is calibration_rows
            candidates = self._segment_points(self.segmenter, np.array(group), side, is_calibration)
            proposals |= {
                r: c for r, c in zip(group, candidates, strict=True) if c["quality"].any()
            }
            if is_calibration and proposals:
                side = _estimate_patch_side(np.stack(list(proposals.values())))
            self._report_progress(len(proposals))
        if reference_rows := subsample_rows(list(proposals), _REFERENCE_POINT_COUNT):
            references = np.stack([proposals[row] for row in reference_rows])
        return proposals, references

    def _segment_points(
        self, segmenter: Segmenter, rows: np.ndarray, side: float, is_calibration: bool
    ) -> np.ndarray:
        """Return the (N, K) candidates of (N,) `rows`, from multiples of `side` scene pixels."""
        regions = np.zeros((len(rows), len(_CALIBRATION_FACTORS), CANDIDATE_COUNT), REGION_DTYPE)
        pending = np.arange(len(rows))
        for column, factor in enumerate(_CALIBRATION_FACTORS if is_calibration else _PATCH_FACTORS):
            pixel_size = factor * side / PATCH_SIZE
            patches = [
                extract_patch(self._get_scene(row), self.centers[row], pixel_size, PATCH_SIZE)
                for row in rows[pending]
            ]
            regions[pending, column] = segmenter.compute_regions(patches, pixel_size)
            for index, row in zip(pending, rows[pending], strict=True):
                scene = self._get_scene(row)
                penalize_outside_regions(regions[index, column], self.centers[row], scene)
            if not is_calibration:
                pending = pending[regions["quality"][pending, column].max(1) < _ACCEPTED_QUALITY]
                if not len(pending):
                    break
        regions["quality"] *= regions["shape"][..., :2].prod(-1) ** _AREA_EXPONENT
        return regions.reshape(len(rows), -1)

    def _get_scene(self, row: int) -> Raster:
        return self.images[self.objects.image_index[row]]

    def _report_progress(self, segmented_count: int = 0) -> None:
        if self.on_progress:
            self.on_progress(self.finished_count + segmented_count, len(self.rows))


def _select_best_region(regions: np.ndarray, references: np.ndarray) -> np.ndarray:
    return regions[score_regions(regions, references).argmax()]


def _select_settings(references: np.ndarray) -> list[int]:
    """Return the indices of the settings that score highest in (points, settings) regions."""
    scores = np.stack([score_regions(regions, references) for regions in references])
    totals = (scores / scores.max(1, keepdims=True).clip(1e-12)).sum(0)
    return sorted(totals.argsort()[-_SELECTED_SETTING_COUNT:])


def compute_class_quota(counts: np.ndarray, total: int) -> int:
    """Return the largest per-class limit under which `counts` sum to at most `total`."""
    limited = np.minimum.outer(counts, np.arange(1, total + 1))
    return int((limited.sum(0) <= total).sum())


def subsample_rows(rows: list[int], count: int) -> list[int]:
    """Return at most `count` evenly spaced rows."""
    return [rows[int(index)] for index in np.linspace(0, len(rows) - 1, min(count, len(rows)))]


def _estimate_patch_side(references: np.ndarray) -> float:
    """Return the median patch side for the best regions of `references`, in scene pixels."""
    lengths, widths, _ = np.array(
        [_select_best_region(r, references)["shape"] for r in references]
    ).T
    sides = np.maximum(_LENGTH_RATIO * lengths, _ROOT_AREA_RATIO * np.sqrt(lengths * widths))
    return float(np.median(sides[sides > 0])) if sides.any() else _DEFAULT_PATCH_SIDE
