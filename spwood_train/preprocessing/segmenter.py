"""SAM 2.1's tiny model (Ravi et al., 2024), prompted with the center of a small patch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from spwood_data.errors import SpwoodError
from spwood_data.images.normalization import IMAGENET_MEAN, IMAGENET_STD
from spwood_train.preprocessing.regions import (
    REGION_DTYPE,
    convert_mask_to_region,
    measure_symmetry,
)
from spwood_train.runtime.hub import fetch_snapshot
from spwood_train.runtime.torch_device import create_autocast

PATCH_SIZE = 96  # a multiple of 32, the encoder's largest stride
# Lower thresholds add faint parts, such as wings. They also dilate every mask, which must not win
# the bonus for area, so their quality is discounted.
_QUALITY_BY_THRESHOLD = {0: 1, -1.5: 0.96, -3: 0.92}
_MASK_COUNT = 3  # nested masks that the model predicts for one prompt
CANDIDATE_COUNT = _MASK_COUNT * len(_QUALITY_BY_THRESHOLD)  # per patch
_SYMMETRY_EXPONENT = 3
_REPOSITORY = "facebook/sam2.1-hiera-tiny"


def fetch_segmenter() -> Path:
    """Return the model's directory in the Hugging Face cache, downloading it if it is not there."""
    try:
        return fetch_snapshot(_REPOSITORY, ["config.json", "model.safetensors"])
    except ConnectionError as error:
        raise SpwoodError(
            f"Cannot download {_REPOSITORY}, the segmenter that estimates boxes from weak labels "
            f"({error}). Connect to huggingface.co once, or train without it, usually less "
            'accurately, with `settings=["data.segmented_points=0"]`.'
        ) from error


class Segmenter:
    """The model in a directory from `fetch_segmenter`, reconfigured for `PATCH_SIZE` inputs."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # the file has unused video-model weights
        transformers.logging.disable_progress_bar()
        config: Any = transformers.Sam2Config.from_pretrained(directory)
        fraction = PATCH_SIZE / config.prompt_encoder_config.image_size
        config.prompt_encoder_config.image_size = PATCH_SIZE
        vision = config.vision_config
        vision.backbone_feature_sizes = [[PATCH_SIZE // stride] * 2 for stride in (4, 8, 16)]
        # The last two stages would pad the patch to their larger attention windows.
        windows = vision.backbone_config.window_size_per_stage
        vision.backbone_config.window_size_per_stage = [
            min(size, PATCH_SIZE // stride)
            for size, stride in zip(windows, (4, 8, 16, 32), strict=True)
        ]
        model = transformers.Sam2Model.from_pretrained(directory, config=config)
        _crop_position_embeddings(model, fraction)
        self.model = model.to(device)

    def compute_regions(self, patches: Sequence[np.ndarray], pixel_size: float) -> np.ndarray:
        """Return (N, CANDIDATE_COUNT) `REGION_DTYPE` records, of which unused ones are zero.

        Their quality is the predicted IoU, lowered for asymmetry, and so from 0 to 1.

        Args:
            patches: One batch of N (PATCH_SIZE, PATCH_SIZE, 3) uint8 images, centered on points.
            pixel_size: Scene pixels per patch pixel.
        """
        logits, ious = self._predict_masks(np.stack(patches))
        regions = np.zeros((*ious.shape, len(_QUALITY_BY_THRESHOLD)), REGION_DTYPE)
        for index in np.ndindex(ious.shape):
            upsampled = cv2.resize(logits[index], (PATCH_SIZE, PATCH_SIZE))
            for column, (threshold, factor) in enumerate(_QUALITY_BY_THRESHOLD.items()):
                mask = _select_largest_component(upsampled > threshold)
                if 0 < mask.sum() == mask[1:-1, 1:-1].sum():  # otherwise the patch truncates it
                    # By its own pixels, an airplane is far less symmetric than its fuselage.
                    symmetry = measure_symmetry(_fill_convex_hull(mask))
                    quality = factor * float(ious[index]) * symmetry**_SYMMETRY_EXPONENT
                    regions[*index, column] = convert_mask_to_region(mask, quality, pixel_size)
        return regions.reshape(len(patches), CANDIDATE_COUNT)

    @torch.inference_mode()
    def _predict_masks(self, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, 3, H, W) mask logits at a quarter of the resolution, and (N, 3) IoUs."""
        device = self.model.device
        normalized = (patches - np.float32(IMAGENET_MEAN)) / np.float32(IMAGENET_STD)
        pixels = torch.from_numpy(normalized).to(device).permute(0, 3, 1, 2)
        points = torch.full((len(patches), 1, 1, 2), (PATCH_SIZE - 1) / 2, device=device)
        with create_autocast(device):
            output = self.model(pixels, input_points=points)
        logits, ious = output.pred_masks[:, 0], output.iou_scores[:, 0]
        return logits.float().cpu().numpy(), ious.float().cpu().numpy()


@torch.no_grad()
def _crop_position_embeddings(model: Any, fraction: float) -> None:
    """Position a patch as the central `fraction` of an image of the size used in training.

    By default the embeddings of a whole image are squeezed into any input. Adjacent tokens then
    seem far apart, and the masks of a patch this small are mostly noise.
    """
    backbone, size = model.vision_encoder.backbone, PATCH_SIZE // 4
    full_size = round(size / fraction)
    embedding = torch.nn.functional.interpolate(backbone.pos_embed, full_size, mode="bicubic")
    center = slice((full_size - size) // 2, (full_size + size) // 2)
    backbone.pos_embed = torch.nn.Parameter(embedding[..., center, center].clone())
    # These hold the frequencies of coordinates that run from -1 to 1 across the input.
    for encoder in (model.shared_image_embedding, model.prompt_encoder.shared_embedding):
        encoder.positional_embedding = encoder.positional_embedding * fraction


def _select_largest_component(mask: np.ndarray) -> np.ndarray:
    count, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return components == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax() if count > 2 else mask


def _fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    hull = cv2.convexHull(cv2.findNonZero(mask.view(np.uint8)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, 1).view(bool)
