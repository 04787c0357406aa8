"""Running the detector in PyTorch, from windows of any size to the candidates for NMS.

`detect_candidates` is also what `export` traces, so no branch in it may depend on a size.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spwood_data.images.normalization import IMAGENET_MEAN
from spwood_data.tiling.windows import DEFAULT_TILE_SIZE
from spwood_train.inference.postprocessing import CANDIDATES_PER_LEVEL
from spwood_train.inference.raw_detections import Candidates
from spwood_train.modeling.box_coder import DensePredictions
from spwood_train.modeling.detector import Detector
from spwood_train.runtime.torch_device import get_cuda_memory_bytes

_MAX_TILE_COUNT = 16  # in a forward pass on a GPU
_CPU_PASS_PIXELS = 512**2  # the maximum of a forward pass that several images share
_MIN_CLASS_PROBABILITY = 0.05


@dataclass(frozen=True)
class TorchNetwork:
    """The PyTorch counterpart of `OnnxNetwork`, on the device of `model`."""

    model: Detector

    @property
    def batch_pixel_count(self) -> int:
        """The preferred size of a batch: one tile per GiB of CUDA memory, and at least one."""
        tile_count = min(_MAX_TILE_COUNT, get_cuda_memory_bytes(self.model.device) >> 30)
        return max(1, tile_count) * DEFAULT_TILE_SIZE**2

    def submit_batch(self, images: Sequence[np.ndarray]) -> Callable[[], list[Candidates]]:
        """Start on (H, W, C) bytes of any sizes, and return a function that awaits the result.

        Images with the same padded size share forward passes, each of which has a fixed overhead.
        It does not synchronize, so the next batch is prepared while a GPU works.
        """
        indices_by_size, outputs = defaultdict(list), []
        for index, image in enumerate(images):
            height, width = (_compute_padded_length(self.model, n) for n in image.shape[:2])
            indices_by_size[height, width].append(index)
        is_cpu = self.model.device.type == "cpu"
        max_pixel_count = _CPU_PASS_PIXELS if is_cpu else self.batch_pixel_count
        for (height, width), group in indices_by_size.items():
            pass_size = max(1, max_pixel_count // (height * width))
            for indices in itertools.batched(group, pass_size, strict=False):
                tensors = self._run_forward_pass([images[i] for i in indices], height, width)
                outputs.append((indices, tensors))

        def get_candidates() -> list[Candidates]:
            results = {}
            for indices, tensors in outputs:
                arrays = (tensor.cpu().numpy() for tensor in tensors)
                for index, boxes, scores in zip(indices, *arrays, strict=True):
                    results[index] = boxes, _mask_padding(boxes, scores, *images[index].shape[:2])
            return [results[index] for index in range(len(images))]

        return get_candidates

    @torch.no_grad()
    def _run_forward_pass(
        self, images: Sequence[np.ndarray], height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """Return the boxes and the scores of `images`, each padded to `height` and `width`."""
        device, channel_count = self.model.device, images[0].shape[2]
        is_pinned, color = device.type == "cuda", _get_padding_color(channel_count)
        shape = len(images), height, width, channel_count
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=is_pinned)
        for padded, image in zip(pixels.numpy(), images, strict=True):
            bottom, right = image.shape[:2]
            padded[:bottom, :right], padded[:bottom, right:], padded[bottom:] = image, color, color
        return detect_candidates(self.model, pixels.to(device, non_blocking=is_pinned))[:2]


def detect_candidates(model: Detector, pixels: Tensor) -> tuple[Tensor, Tensor, DensePredictions]:
    """Pad (B, H, W, C) bytes of any size, run `model`, and select its best locations.

    Returns:
        (B, K, 5) boxes in input pixels; (B, K, classes) scores, which are 0 for all but the
        candidates; and the predictions at every location. K depends only on the input's shape.
    """
    predictions = model(_pad_pixels(model, pixels))
    boxes, scores = select_top_locations(predictions, model.config.min_probability)
    return boxes, _mask_padding(boxes, scores, pixels.shape[1], pixels.shape[2]), predictions


def select_top_locations(
    predictions: DensePredictions, min_probability: float | None = None
) -> tuple[Tensor, Tensor]:
    """Select the highest-scoring pairs of location and class on each pyramid level.

    Returns:
        The (B, K, 5) boxes and the (B, K, classes) scores of locations that include all those
        pairs. The score of any other pair is 0.
    """
    is_probable = predictions.logits.sigmoid() > (min_probability or _MIN_CLASS_PROBABILITY)
    all_scores, level_sizes = predictions.scores * is_probable, predictions.grid.level_sizes
    all_indices, kept_scores, start = [], [], 0
    for size in level_sizes:
        # The best pairs are at the best locations, which are several times fewer to sort.
        level = all_scores.narrow(1, start, size)
        indices = level.amax(-1).topk(torch.sym_min(CANDIDATES_PER_LEVEL, size)).indices
        scores = _gather_rows(level, indices)
        pairs = scores.flatten(1)
        top_scores = pairs.topk(torch.sym_min(CANDIDATES_PER_LEVEL, pairs.shape[1])).values
        kept_scores.append(scores * (scores >= top_scores.amin(1)[:, None, None]))
        all_indices.append(start + indices)
        start = start + size
    return _gather_rows(predictions.boxes, torch.cat(all_indices, 1)), torch.cat(kept_scores, 1)


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, K, N) rows of (B, L, N) `values` at (B, K) `indices`."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def _mask_padding[Array: (Tensor, np.ndarray)](
    boxes: Array, scores: Array, height: int, width: int
) -> Array:
    """Return `scores`, with 0 for the `boxes` whose center is in the padding of an image."""
    return scores * ((boxes[..., :1] < width) & (boxes[..., 1:2] < height))


def _pad_pixels(model: Detector, pixels: Tensor) -> Tensor:
    """Extend (B, H, W, C) bytes down and right with the mean color, to a size for `model`."""
    color = torch.tensor(_get_padding_color(pixels.shape[3]), dtype=torch.uint8)
    color = color.to(pixels.device, non_blocking=True)
    for axis in (2, 1):
        shape: list[Any] = list(pixels.shape)
        shape[axis] = _compute_padded_length(model, shape[axis]) - shape[axis]
        pixels = torch.cat([pixels, color.expand(shape)], axis)
    return pixels


def _compute_padded_length(model: Detector, length: int) -> int:
    """Round a side in pixels up to one that `model` takes."""
    stride = model.strides[-1]
    cell_count: Any = (length + stride - 1) // stride
    # Group norm pools over the whole input, so it needs the size that it was trained on.
    if model.config.norm == "group":
        cell_count = torch.sym_max(cell_count, -(-DEFAULT_TILE_SIZE // stride))
    return cell_count * stride


def _get_padding_color(channel_count: int) -> list[int]:
    return np.resize(IMAGENET_MEAN, channel_count).astype(np.uint8).tolist()
