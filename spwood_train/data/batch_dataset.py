"""Random training batches. Each depends only on the seed and its index."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from spwood_data.errors import SpwoodError
from spwood_data.images.raster import Raster
from spwood_data.structures.instances import Origin
from spwood_train.config.schema import Config, DataConfig
from spwood_train.data.area_sampling import AreaSampler
from spwood_train.data.batch import Batch, Targets
from spwood_train.data.collate import CellContent, collate_targets
from spwood_train.data.hard_negatives import HardNegativeSampler
from spwood_train.data.tile_sampling import compute_tile_weights
from spwood_train.data.training_set import TrainingSet
from spwood_train.data.transforms import affine
from spwood_train.data.transforms.appearance import Tone, blur_shrunk_view, jitter_appearance
from spwood_train.data.transforms.color import sample_blur_sigma, sample_color_matrix
from spwood_train.data.transforms.mosaic import MIN_CELL_SIZE, Cell, pack_cells
from spwood_train.data.zoom_range import fit_zoom_range

_CONTEXT_RANGE = (16, 64)  # pixels that a mosaic cell adds to its object's length
# Replaces `data.background` for a label in an incomplete image, as complete images may be few.
_SPARSE_BACKGROUND_FRACTION = 0.2
_HARD_NEGATIVE_FRACTION = 0.25  # of labeled crops, once any are mined
_HARD_NEGATIVE_ZOOM = (0.7, 1.3)  # near the scale at which it was detected
# Of random crops. Otherwise a class with few scenes would be recognized by their background.
_SAME_SCENE_FRACTION = 0.4
_MAX_PSEUDO_LABEL_RATIO = 1.5  # crops of pseudo-labels per crop of a given label, in each class
_UNLABELED_CELL_SIZE = 128
# A class's labeled scenes, between which `data.crop_colour` fades out: they vary enough themselves.
_CROP_COLOR_SCENE_COUNTS = (20, 40)


class Crop(NamedTuple):
    """A crop that has no mosaic cell yet. Without a label or a hard negative, it is random."""

    image_index: int
    transform: affine.AffineTransform  # its anchor and position are not yet set
    size: int  # the minimum side of its cell
    label_row: int | None = None  # the label that it must contain
    hard_negative: np.ndarray | None = None  # the (x, y) that it must contain, in resized pixels
    color_strength: float = 0


class BatchDataset(torch.utils.data.Dataset):
    """An unbounded map-style dataset whose items are whole batches."""

    def __init__(self, training_set: TrainingSet, config: Config) -> None:
        self.training_set, self.config, self.seed = training_set, config.data, config.seed
        if config.data.fit_zoom:
            self.config = replace(config.data, zoom=fit_zoom_range(training_set, config.data.zoom))
        self.dataset, self.image_cache = training_set.dataset, training_set.image_cache
        self.tile_shape = (self.config.tile, self.config.tile, self.image_cache[0].shape[2])
        self.label_cdf = np.cumsum(_compute_label_probabilities(training_set, config.data))
        self.color_strengths = _compute_color_strengths(training_set, config.data)
        self.rows_by_image = self.dataset.group_rows_by_image()
        self.complete_images = np.flatnonzero(self.dataset.is_complete)
        self.areas = AreaSampler(self.dataset, self.image_cache.scale)
        self.hard_negatives = HardNegativeSampler(training_set.hard_negatives)
        # A sparsely labeled image has unlabeled objects to learn from too.
        self.incomplete_images = np.flatnonzero(~self.dataset.is_complete)
        # A scene's weight is its side, so that a large one does not displace all the others.
        shapes = (self.image_cache[index].shape for index in self.incomplete_images.tolist())
        sides = np.array([math.sqrt(shape[0] * shape[1]) for shape in shapes])
        self.scene_cdf = np.cumsum(sides / sides.sum())
        self.mask_stride, self.blur_sigma = config.model.strides[0], config.detection.pyramid_blur

    def __getitem__(self, index: int) -> Batch | SpwoodError:
        try:
            return self.build_batch(index)
        except SpwoodError as error:  # if raised in a worker, its message would gain a traceback
            return error

    def build_batch(self, index: int) -> Batch:
        rng = np.random.default_rng([self.seed, index])
        labeled, targets, incomplete_mask, labeled_sources = self._build_labeled_tiles(rng)
        unlabeled, unlabeled_sources = self._build_unlabeled_tiles(rng)
        strengths = [self.config.labelled_colour] * len(labeled) + [1.0] * len(unlabeled)
        color_matrices = np.array([sample_color_matrix(s, rng) for s in strengths], np.float32)
        return Batch(
            torch.from_numpy(labeled),
            targets,
            torch.from_numpy(incomplete_mask),
            torch.from_numpy(unlabeled),
            torch.from_numpy(color_matrices),
            torch.tensor([sample_blur_sigma(rng) for _ in unlabeled]),
            torch.tensor(labeled_sources + unlabeled_sources),
        )

    def _build_labeled_tiles(
        self, rng: np.random.Generator
    ) -> tuple[np.ndarray, Targets, np.ndarray, list[int]]:
        """Return the tiles, their targets, their incomplete mask and each cell's image index."""
        is_paired = self.config.two_views
        tile_count = self.config.labelled_tiles * (1 if is_paired else 2)
        layout = self._sample_layout(tile_count, rng)
        tiles = np.empty((1 + is_paired, tile_count, *self.tile_shape), np.uint8)
        is_incomplete, contents = np.empty(tiles.shape[:-1], bool), []
        for crop, cell in layout:
            scene = self.image_cache[crop.image_index]
            first = self._select_view(crop, scene, cell, rng)
            views = (first, affine.sample_paired_transform(first, rng)) if is_paired else (first,)
            for view_index, view in enumerate(views):
                pixels = self._warp_scene(scene, view, cell)
                pixels = blur_shrunk_view(pixels, view.scale, self.blur_sigma, rng)
                tiles[view_index, *cell.slices] = pixels
                is_complete = self.areas.compute_complete_mask(crop.image_index, view, cell)
                is_incomplete[view_index, *cell.slices] = ~is_complete
            contents.append(CellContent(cell, views, self.rows_by_image[crop.image_index]))
        _jitter_crops(tiles, [crop for crop, _ in layout], contents, rng)
        targets = collate_targets(self.training_set, contents, tile_count, self.config.min_visible)
        centers = slice(self.mask_stride // 2, None, self.mask_stride)
        incomplete_mask = np.concatenate(is_incomplete[..., centers, centers])
        image_indices = [crop.image_index for crop, _ in layout]
        return tiles.reshape(-1, *self.tile_shape), targets, incomplete_mask, image_indices

    def _build_unlabeled_tiles(self, rng: np.random.Generator) -> tuple[np.ndarray, list[int]]:
        """Return the tiles and each cell's image index."""
        tile_count = self.config.unlabelled_tiles if len(self.incomplete_images) else 0
        tile_size = self.config.tile
        size = min(_UNLABELED_CELL_SIZE, tile_size) if self.config.mosaic else tile_size
        crop_sizes = [size] * tile_count * (tile_size // size) ** 2
        cells, free_cells = pack_cells(crop_sizes, tile_count, tile_size)
        tiles, image_indices = np.empty((tile_count, *self.tile_shape), np.uint8), []
        for cell in [*cells.values(), *free_cells]:
            image_index = int(rng.choice(self.incomplete_images))
            crop = Crop(image_index, affine.sample_transform(self.config, rng), size)
            scene = self.image_cache[image_index]
            view = self._position_crop(crop, scene, cell, rng)
            tiles[cell.slices] = self._warp_scene(scene, view, cell)
            image_indices.append(image_index)
        return tiles, image_indices

    def _warp_scene(self, scene: Raster, view: affine.AffineTransform, cell: Cell) -> np.ndarray:
        warp = view.warp_antialiased if self.config.antialias else view.warp_image
        return warp(scene, cell.width, cell.height)

    def _sample_layout(self, tile_count: int, rng: np.random.Generator) -> list[tuple[Crop, Cell]]:
        """Sample labeled crops, and assign them cells that cover all the tiles."""
        crops: list[Crop] = []
        while sum(crop.size**2 for crop in crops) < tile_count * self.config.tile**2:
            crops.append(self._sample_crop(rng))
        cells, free_cells = pack_cells([crop.size for crop in crops], tile_count, self.config.tile)
        layout = [(crops[index], cell) for index, cell in cells.items()]
        for cell in free_cells:
            candidates = [self._sample_crop(rng) for _ in range(4)]
            layout.append((min(candidates, key=lambda crop: crop.size), cell))
        return layout

    def _sample_crop(self, rng: np.random.Generator) -> Crop:
        row = int(np.searchsorted(self.label_cdf[:-1], rng.random()))
        # Background takes the label's strength too, so that the colors do not reveal the content.
        return self._sample_content(row, rng)._replace(color_strength=self.color_strengths[row])

    def _sample_content(self, row: int, rng: np.random.Generator) -> Crop:
        """Return a crop of label `row`, or of a hard negative, an area or a random position."""
        length = self.training_set.boxes[row, 2:4].max()
        image_index = int(self.dataset.objects.image_index[row])
        is_complete = self.dataset.is_complete[image_index]
        # Only sparse labels lack small objects. Shrinking others would weaken size as a class cue.
        is_sparse = not is_complete and self.dataset.objects.origin[row] == Origin.GIVEN
        view = affine.sample_transform(self.config, rng, length, is_sparse)
        # Background crops take the label's cell size, so that the size does not reveal the content.
        size = self._sample_cell_size(length * view.scale, rng)
        if self.hard_negatives and rng.random() < _HARD_NEGATIVE_FRACTION:
            return self._sample_hard_negative(int(self.dataset.objects.class_index[row]), rng)
        if self.areas and rng.random() < self.areas.crop_fraction:
            image_index, center = self.areas.sample_point(rng)
            return Crop(image_index, view, size, hard_negative=center)
        background_fraction = self.config.background if is_complete else _SPARSE_BACKGROUND_FRACTION
        if len(self.complete_images) and rng.random() < background_fraction:
            return Crop(int(rng.choice(self.complete_images)), view, size)
        if self.config.random_crops and not is_complete and rng.random() < self.config.random_crops:
            if rng.random() < _SAME_SCENE_FRACTION:
                return Crop(image_index, view, size)
            index = np.searchsorted(self.scene_cdf[:-1], rng.random())
            return Crop(int(self.incomplete_images[index]), view, size)
        return Crop(image_index, view, size, label_row=row)

    def _sample_hard_negative(self, class_index: int, rng: np.random.Generator) -> Crop:
        image_index, box = self.hard_negatives.sample_box(class_index, rng)
        config, length = replace(self.config, zoom=_HARD_NEGATIVE_ZOOM), box[2:4].max()
        view = affine.sample_transform(config, rng, length)
        size = self._sample_cell_size(length * view.scale, rng)
        return Crop(image_index, view, size, hard_negative=box[:2])

    def _sample_cell_size(self, object_length: float, rng: np.random.Generator) -> int:
        """Return the minimum side of the cell for an object of `object_length` tile pixels."""
        if not self.config.mosaic:
            return self.config.tile
        padded_length = int(object_length + rng.uniform(*_CONTEXT_RANGE))
        return min(self.config.tile, max(MIN_CELL_SIZE, padded_length))

    def _select_view(
        self, crop: Crop, scene: Raster, cell: Cell, rng: np.random.Generator
    ) -> affine.AffineTransform:
        """Return `_position_crop`, or for a random crop the most textured of several results."""
        is_random = crop.label_row is None and crop.hard_negative is None
        count = self.config.crop_candidates if is_random else 1
        views = [self._position_crop(crop, scene, cell, rng) for _ in range(count)]
        if count == 1:
            return views[0]
        return max(views, key=lambda view: view.measure_texture(scene, cell.width, cell.height))

    def _position_crop(
        self, crop: Crop, scene: Raster, cell: Cell, rng: np.random.Generator
    ) -> affine.AffineTransform:
        """Return the crop's transform from `scene` to `cell`, with a random translation."""
        extent, scale = np.array([cell.width, cell.height]), crop.transform.scale
        if crop.hard_negative is not None:
            anchor, position = crop.hard_negative, extent * rng.uniform(0.3, 0.7, 2)
        elif crop.label_row is None:
            scene_size = np.array(scene.shape[1::-1])
            jitter = (scene_size - extent / scale).clip(0)
            anchor, position = scene_size / 2 + jitter * rng.uniform(-0.5, 0.5, 2), extent / 2
        else:
            box = self.training_set.boxes[crop.label_row]
            # If large objects were always centered, the network would learn their position.
            jitter = np.maximum(extent - box[2:4].max() * scale, extent / 2)
            anchor, position = box[:2], extent / 2 + 0.8 * jitter * rng.uniform(-0.5, 0.5, 2)
        return replace(crop.transform, anchor=anchor, position=position)


def _jitter_crops(
    tiles: np.ndarray, crops: list[Crop], contents: list[CellContent], rng: np.random.Generator
) -> None:
    """Jitter each cell of (views, tiles, H, W, C) `tiles` in place, with the labels' tones."""
    pairs = list(zip(crops, contents, strict=True))
    references = [
        Tone.from_pixels(tiles[0, *content.cell.slices])
        for crop, content in pairs
        if crop.label_row is not None
    ]
    for crop, (cell, views, _) in pairs:
        for pixels, view in zip(tiles[:, *cell.slices], views, strict=True):
            pixels[:] = jitter_appearance(pixels, view.scale, references, crop.color_strength, rng)


def _compute_color_strengths(training_set: TrainingSet, config: DataConfig) -> np.ndarray:
    """Return the (N,) strength of `jitter_appearance` for the crops sampled for each label."""
    counts = training_set.count_labeled_scenes()[training_set.dataset.objects.class_index]
    return np.interp(counts, _CROP_COLOR_SCENE_COUNTS, (config.crop_colour, 0))


def _compute_label_probabilities(training_set: TrainingSet, config: DataConfig) -> np.ndarray:
    """Return the (N,) probability that a crop is sampled around each label."""
    objects = training_set.dataset.objects
    weights = np.bincount(objects.class_index)[objects.class_index] ** -float(config.class_balance)
    weights *= objects.score**2
    if config.sampling == "tiles":
        weights *= compute_tile_weights(training_set, config.tile)
    if config.mosaic:  # a large object occupies the area of several small ones
        lengths = training_set.boxes[:, 2:4].max(1)
        weights /= np.minimum(lengths + np.mean(_CONTEXT_RANGE), config.tile) ** config.size_balance
    is_pseudo_label = objects.origin == Origin.MODEL_LABELED
    for class_index in np.unique(objects.class_index[is_pseudo_label]):
        is_in_class = objects.class_index == class_index
        total, pseudo_total = weights @ is_in_class, weights @ (is_in_class & is_pseudo_label)
        if (is_in_class & ~is_pseudo_label).any():  # given labels keep a minimum of the crops
            max_total = _MAX_PSEUDO_LABEL_RATIO * (total - pseudo_total)
            weights[is_in_class & is_pseudo_label] *= min(1, max_total / pseudo_total)
            weights[is_in_class] *= total / (weights @ is_in_class)
    return weights / weights.sum()
