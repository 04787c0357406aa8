"""The predictor: batched sliding-window detection in one process."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from spwood_data.concurrency import ProgressCallback, map_in_background, prefetch_items
from spwood_data.errors import SpwoodError
from spwood_data.images.georeferencing import Georeference, read_georeference
from spwood_data.images.normalization import (
    ValueRange,
    ValueStatistics,
    log_range_mismatches,
)
from spwood_data.images.raster import Raster, load_if_small, resample_raster
from spwood_data.images.reader import Block, ImageReader
from spwood_data.images.resolution import (
    NO_RESAMPLING,
    Factors,
    Resolution,
    compute_factors,
    compute_resampling_factors,
    log_resampling,
)
from spwood_data.structures.blocks import intersects_blocks, invert_blocks
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_data.structures.instances import Instances
from spwood_train.checkpoint.run_directory import STORED_CONFIG_DEFAULTS, WEIGHTS_FILE, Run
from spwood_train.checkpoint.tensor_io import read_tensor_metadata
from spwood_train.config.loader import apply_overrides
from spwood_train.config.schema import Config, DetectionConfig
from spwood_train.inference.arrays import Detections, validate_image_array
from spwood_train.inference.missing_data import find_boxes_on_missing_data
from spwood_train.inference.model_loading import load_model
from spwood_train.inference.onnx_network import OnnxNetwork
from spwood_train.inference.postprocessing import fuse_detections
from spwood_train.inference.pyramid import merge_pyramid_detections, read_pyramid_windows
from spwood_train.inference.raw_detections import BatchOutput, RawDetections
from spwood_train.inference.region_proposals import PROPOSAL_LEVEL, run_proposed_regions
from spwood_train.inference.score_thresholds import (
    load_score_thresholds,
    select_reliable_detections,
)
from spwood_train.inference.sliding_window import WINDOW_LAYOUTS, Window, batch_windows
from spwood_train.inference.tta import TTA_TRANSFORMS, TtaTransform

if TYPE_CHECKING:
    import torch

    from spwood_train.inference.torch_network import TorchNetwork
    from spwood_train.modeling.detector import Detector

_MAX_DETECTIONS_PER_WINDOW = 2000


class _SceneInfo(NamedTuple):
    """What is needed of an image after its pixels have been released."""

    path: Path
    statistics: ValueStatistics | None
    may_lack_data: bool
    georeference: Georeference | None
    factors: Factors


# Maps an image index and its (N, 4) windows, in the file's pixels, to ascending window indices.
type WindowSelector = Callable[[int, np.ndarray], Iterable[int]]


@dataclass(frozen=True)
class Predictor:
    """A model with its pre- and postprocessing. Detections are in the input's own pixels."""

    model: Detector | OnnxNetwork
    classes: tuple[str, ...]
    is_round: np.ndarray  # for each class; the angle of its boxes is set to 0
    scale: float  # network pixels per image pixel, at `resolution`
    config: DetectionConfig
    transforms: Sequence[TtaTransform] = TTA_TRANSFORMS[:1]
    value_range: ValueRange = None
    bands: tuple[int, ...] | None = None  # numbered from 1; None for red, green and blue
    resolution: Resolution = None  # to which georeferenced images are resampled, before `scale`
    score_thresholds: np.ndarray | None = None  # for each class; the default of `predict_image`
    logs_inputs: bool = True  # report resampling, and values that do not suit `value_range`
    proposal_thresholds: np.ndarray | None = None  # set by `skip_empty_regions`

    @classmethod
    def from_run(
        cls, run: Path | str, *, device: torch.device | str | None = None, tta: bool = False
    ) -> Predictor:
        """Load a finished run, for `predict_image`.

        Args:
            run: The run's directory.
            device: By default the best available.
            tta: Fuse the detections of four flipped and resized test-time augmentations.
        """
        trained_run = Run.open(run)
        predictor = load_predictor(trained_run, device)
        thresholds = load_score_thresholds(trained_run, predictor)
        transforms = TTA_TRANSFORMS if tta else TTA_TRANSFORMS[:1]
        return replace(predictor, transforms=transforms, score_thresholds=thresholds)

    @classmethod
    def from_onnx(cls, path: Path | str, *, tta: bool = False) -> Self:
        """Load a file that `export` wrote, for `predict_image` on the CPU.

        Args:
            path: The ONNX file.
            tta: Fuse the detections of four flipped and resized test-time augmentations.
        """
        network = OnnxNetwork.from_file(Path(path))
        metadata = network.metadata
        if not {"classes", "config", "score_thresholds"} <= metadata.keys():
            raise SpwoodError(f"{path} has lost its metadata. Export the run again.")
        return replace(
            cls.from_metadata(network, metadata),
            transforms=TTA_TRANSFORMS if tta else TTA_TRANSFORMS[:1],
            score_thresholds=np.array(metadata["score_thresholds"], float),
        )

    @classmethod
    def from_metadata(cls, model: Detector | OnnxNetwork, metadata: Mapping[str, Any]) -> Self:
        """Build from the `classes` and the `config` that are stored with a model's weights."""
        config = apply_overrides(STORED_CONFIG_DEFAULTS, metadata["config"])
        return cls.from_config(model, metadata["classes"], config)

    @classmethod
    def from_config(
        cls, model: Detector | OnnxNetwork, classes: Sequence[str], config: Config
    ) -> Self:
        """Build from a config that holds the settings that training inferred."""
        data, names = config.data, tuple(classes)
        is_round = np.array([name in (data.round_classes or ()) for name in names])
        predictor = cls(model, names, is_round, data.scale or 1, config.detection)
        return replace(
            predictor, value_range=data.value_range, bands=data.bands, resolution=data.resolution
        )

    def skip_empty_regions(self, score_thresholds: np.ndarray | None = None) -> Self:
        """Return a faster predictor, which misses some faint objects that lie far from any other.

        It searches at full scale only near what a coarser level of the pyramid detects.

        Args:
            score_thresholds: For each class, the lowest score of interest. By default the run's.
        """
        if self.config.pyramid_levels <= PROPOSAL_LEVEL:
            raise SpwoodError(
                "`skip_empty=True` needs a run with a detection.pyramid_levels of at least "
                f"{PROPOSAL_LEVEL + 1}, not {self.config.pyramid_levels}. Omit it."
            )
        thresholds = self.score_thresholds if score_thresholds is None else score_thresholds
        return replace(self, proposal_thresholds=thresholds)

    def predict_image(
        self, image: ArrayLike, *, score: float | None = None, resolution: float | None = None
    ) -> Detections:
        """Detect the objects in an image of any size, as `predict` does for a file of its pixels.

        Args:
            image: (H, W) or (H, W, C) integers or floats. The channels are red, green and blue,
                or all the bands of the file if the run chose `bands`. NaN and the masked pixels
                of a NumPy masked array are missing data.
            score: The minimum score. By default, the run's threshold for each class.
            resolution: The image's metres per pixel, from which it is resampled to the run's. By
                default it is not resampled.

        Raises:
            SpwoodError: `image` has its channels first, is not numeric, or lacks a band.
        """
        reader = ImageReader(validate_image_array(image), self.value_range, self.bands)
        info = self._describe_scene(reader, None)
        if resolution is not None:
            if not isinstance(self.resolution, float | int) or not resolution > 0:
                raise SpwoodError(
                    f"`resolution={resolution}` must be above 0, and needs a run that was trained "
                    "on georeferenced images. Omit it."
                )
            factors = compute_factors(reader.path, (resolution, resolution), self.resolution)
            info = info._replace(factors=factors)
        scene = load_if_small(reader)
        detections = self.detect_windows(self._iterate_scene_windows(0, scene, info))
        detections = self._map_to_sources(detections, {0: info}, lambda _: reader)
        if score is None and self.score_thresholds is not None:
            kept = select_reliable_detections(detections, self.score_thresholds)
        else:
            kept = detections[detections.score >= (score or 0)]
        return Detections.from_instances(kept, self.classes)

    def detect_dataset(
        self,
        dataset: Dataset,
        on_progress: ProgressCallback | None = None,
        on_unreadable: Callable[[int, SpwoodError], None] | None = None,
        image_indices: Sequence[int] | None = None,
        select_windows: WindowSelector | None = None,
    ) -> Dataset:
        """Return the dataset with detections in place of its labels.

        They are in the pixels of the files, and none is on missing data or in an excluded block.
        Where pixels are not square on the ground, a box is a rectangle only on the ground.

        Args:
            dataset: The images. Its labels are not read.
            on_progress: Receives the fractional number of finished images, and the image count.
            on_unreadable: Receives the index and the error of an unreadable image, which then has
                no detections. Without it, the error is raised.
            image_indices: The images to process; all by default.
            select_windows: Chooses the windows to process; all by default.
        """
        paths, scenes = require_image_paths(dataset), dict[int, _SceneInfo]()

        def open_image(image_index: int) -> ImageReader:
            return ImageReader(paths[image_index], self.value_range, self.bands)

        def iterate_all_windows() -> Iterator[Window]:
            for index in range(len(paths)) if image_indices is None else image_indices:
                try:
                    reader = open_image(index)
                    scene = load_if_small(reader)
                    info = self._describe_scene(reader, self._read_georeference(paths[index]))
                    del reader  # it holds the decoded bands
                    excluded = dataset.excluded_blocks.get(dataset.names[index], ())
                    yield from self._iterate_scene_windows(
                        index, scene, info, excluded, select_windows
                    )
                    scenes[index] = info
                except SpwoodError as error:
                    if not on_unreadable:
                        raise
                    on_unreadable(index, error)

        def report_progress(window: Window) -> None:
            if on_progress:
                fraction = (window.window_index + 1) / len(window.scene_windows)
                on_progress(window.image_index + fraction, len(paths))

        detections = self.detect_windows(prefetch_items(iterate_all_windows()), report_progress)
        detections = detections[np.isin(detections.image_index, list(scenes))]
        detections = self._map_to_sources(detections, scenes, open_image)
        detections = detections[~dataset.is_excluded(detections)]
        return replace(dataset, classes=self.classes, objects=detections)

    def iterate_windows(
        self, image_index: int, scene: Raster, window_indices: Iterable[int] | None = None
    ) -> Iterator[Window]:
        """Yield the windows of `scene` at `window_indices`, by default all, on each level."""
        config, layout = self.config, WINDOW_LAYOUTS[self.config.windows]
        return read_pyramid_windows(image_index, scene, self.scale, layout, config, window_indices)

    def detect_windows(
        self, windows: Iterable[Window], on_window: Callable[[Window], None] = lambda window: None
    ) -> Instances:
        """Return the detections, merged per scene, in scene pixels and in the order of `windows`.

        Args:
            windows: The windows of each scene must be consecutive.
            on_window: Called after each window of the finest level is processed.
        """
        if (thresholds := self.proposal_thresholds) is None:
            outputs = self._run_batches(windows)
        else:
            outputs = run_proposed_regions(windows, self._run_batches, thresholds, self.scale)

        def iterate_results() -> Iterator[tuple[Window, Instances]]:
            for batch in map_in_background(self._postprocess_batch, outputs):
                for window, detections in batch:
                    if not window.level:
                        on_window(window)
                    yield window, detections

        scenes = itertools.groupby(iterate_results(), lambda result: result[0].image_index)
        return Instances.concatenate(
            [merge_pyramid_detections(results, self.config.nms_iou) for _, results in scenes]
        )

    def _read_georeference(self, path: Path) -> Georeference | None:
        return None if self.resolution == "native" else read_georeference(path)

    def _describe_scene(self, reader: ImageReader, georeference: Georeference | None) -> _SceneInfo:
        factors = compute_resampling_factors(reader.path, georeference, self.resolution)
        return _SceneInfo(
            reader.path, reader.statistics, reader.may_lack_data, georeference, factors
        )

    def _iterate_scene_windows(
        self,
        image_index: int,
        scene: Raster,
        info: _SceneInfo,
        excluded: Sequence[Block] = (),
        select_windows: WindowSelector | None = None,
    ) -> Iterator[Window]:
        """Yield the windows of the resampled `scene`, but those without data or wholly excluded."""
        scene = resample_raster(scene, info.factors)
        layout = WINDOW_LAYOUTS[self.config.windows]
        bounds = layout.compute_windows(scene, self.scale) / np.tile(info.factors, 2)
        is_needed = intersects_blocks(invert_blocks(excluded), bounds)
        selected = select_windows(image_index, bounds) if select_windows else range(len(bounds))
        indices = [index for index in selected if is_needed[index]]
        for window in self.iterate_windows(image_index, scene, indices):
            if not info.may_lack_data or window.pixels.min() < window.pixels.max():
                yield window

    def _map_to_sources(
        self,
        detections: Instances,
        scenes: Mapping[int, _SceneInfo],
        open_image: Callable[[int], ImageReader],
    ) -> Instances:
        """Undo the resampling of each scene, drop the boxes on missing data, and log mismatches."""
        if self.logs_inputs:
            log_range_mismatches({s.path: s.statistics for s in scenes.values()}, self.value_range)
            log_resampling({s.path: s.factors for s in scenes.values()}, self.resolution)
        corners = detections.corners.copy()
        for index, scene in scenes.items():
            if scene.georeference or scene.factors != NO_RESAMPLING:
                rows = np.flatnonzero(detections.image_index == index)
                corners[rows] /= scene.factors
                if scene.georeference and not scene.georeference.has_square_pixels:
                    corners[rows] = scene.georeference.rectify_corners(corners[rows])
        detections = replace(detections, corners=corners)
        is_missing = find_boxes_on_missing_data(
            detections, lambda index: open_image(index) if scenes[index].may_lack_data else None
        )
        return detections[~is_missing]

    def _run_batches(self, windows: Iterable[Window]) -> Iterator[BatchOutput]:
        """Yield each batch of consecutive windows, with its output for each TTA transform."""
        for batch in batch_windows(windows, self._get_network().batch_pixel_count):
            yield batch, [self._run_model(batch, transform) for transform in self.transforms]

    def _get_network(self) -> OnnxNetwork | TorchNetwork:
        if isinstance(self.model, OnnxNetwork):
            return self.model
        from spwood_train.inference.torch_network import TorchNetwork

        return TorchNetwork(self.model)

    def _run_model(self, batch: Sequence[Window], transform: TtaTransform) -> RawDetections:
        images = [transform.transform_image(window.pixels) for window in batch]
        sizes = np.array([image.shape[1::-1] for image in images])
        get_candidates = self._get_network().submit_batch(images)
        return RawDetections(transform, sizes, self.is_round, get_candidates)

    def _postprocess_batch(self, result: BatchOutput) -> list[tuple[Window, Instances]]:
        """Return each window with its detections, in scene pixels from the window's corner."""
        batch, outputs = result
        candidates = [output.decode_candidates() for output in outputs]
        fused = fuse_detections(candidates, self.config.nms_iou, box_voting=self.config.voting)
        scales = np.array([window.scale for window in batch])[fused.image_index, None, None]
        offsets = np.array([window.offset for window in batch])[fused.image_index, None]
        fused = replace(fused, corners=(fused.corners + offsets) / scales)
        by_window = (fused[fused.image_index == index] for index in range(len(batch)))
        return [(w, d[:_MAX_DETECTIONS_PER_WINDOW]) for w, d in zip(batch, by_window, strict=True)]


def load_predictor(run: Run, device: torch.device | str | None = None) -> Predictor:
    """Load the teacher of a finished run onto `device`, by default the best available."""
    model = load_model(run, device)
    return Predictor.from_metadata(model, read_tensor_metadata(run.file_directory / WEIGHTS_FILE))
