"""Frozen DINOv2 features (Oquab et al., 2023) of small crops that are aligned with boxes."""

import itertools
from pathlib import Path

import numpy as np
import torch

from spwood_data.errors import SpwoodError
from spwood_data.images.normalization import IMAGENET_MEAN, IMAGENET_STD
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.transforms.affine import AffineTransform
from spwood_train.runtime.hub import fetch_snapshot
from spwood_train.runtime.torch_device import create_autocast

_REPOSITORY = "facebook/dinov2-small"
_CROP_SIZE, _PATCH_COUNT = 56, 4  # pixels and patches on a side
_BLOCK_COUNT = 6  # of 12; the later ones separate objects from clutter no better
_CONTEXT_FACTOR, _CONTEXT_PIXELS = 1.4, 8  # a crop's side, from its box's length
_BATCH_SIZE = 32


def fetch_crop_encoder() -> Path:
    """Return the model's directory in the Hugging Face cache, downloading it if it is not there."""
    try:
        return fetch_snapshot(_REPOSITORY, ["config.json", "model.safetensors"])
    except ConnectionError as error:
        raise SpwoodError(
            f"Cannot download {_REPOSITORY}, which verifies pseudo-labels ({error}). Connect to "
            "huggingface.co once."
        ) from error


class CropEncoder:
    """Maps boxes in the cached scenes to feature vectors."""

    def __init__(self, images: ImageCache, device: torch.device) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self.images, self.device = images, device
        model = transformers.Dinov2Model.from_pretrained(fetch_crop_encoder())
        del model.encoder.layer[_BLOCK_COUNT:]
        self.model = model.to(device)

    def __call__(self, image_indices: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """Return (N, D) features on the CPU, for N > 0 boxes of shape (N, 5) in resized pixels."""
        order = np.argsort(image_indices, kind="stable")  # so that each scene is opened once
        crops = (self._extract_crop(int(image_indices[row]), boxes[row]) for row in order)
        batches = itertools.batched(crops, _BATCH_SIZE, strict=False)
        features = torch.cat([self._encode_crops(np.stack(batch)) for batch in batches])
        return features[order.argsort()]

    def _extract_crop(self, image_index: int, box: np.ndarray) -> np.ndarray:
        scale = _CROP_SIZE / (_CONTEXT_FACTOR * box[2:4].max() + _CONTEXT_PIXELS)
        view = AffineTransform(box[:2], np.full(2, _CROP_SIZE / 2), -box[4], scale=scale)
        return view.warp_antialiased(self.images[image_index], _CROP_SIZE, _CROP_SIZE)[..., :3]

    @torch.no_grad()
    def _encode_crops(self, crops: np.ndarray) -> torch.Tensor:
        """Return the class token beside the mean of the central patch tokens."""
        pixels = torch.tensor((crops - np.array(IMAGENET_MEAN)) / IMAGENET_STD).float()
        with create_autocast(self.device):
            tokens = self.model(pixels.permute(0, 3, 1, 2).to(self.device)).last_hidden_state
        patches = tokens[:, 1:].unflatten(1, (_PATCH_COUNT, _PATCH_COUNT))[:, 1:-1, 1:-1]
        return torch.cat([tokens[:, 0], patches.mean((1, 2))], 1).float().cpu()
