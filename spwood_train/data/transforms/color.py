"""The student's strong augmentation: sampled in the loader, and mostly applied on the device."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
_BLUR_RADIUS = 5
MIN_BLUR_SIGMA = 0.01


def sample_color_matrix(strength: float, rng: np.random.Generator) -> np.ndarray:
    """Sample color jitter (80%) and grayscale conversion (20%), scaled by `strength` from 0 to 1.

    Returns:
        A (3, 4) matrix that applies to R, G, B and the tile's mean value.
    """
    magnitude = strength * (rng.random() < 0.8)
    brightness, contrast, saturation = 1 + magnitude * rng.uniform(-0.4, 0.4, 3)
    hue = magnitude * rng.uniform(-0.1, 0.1) * math.tau
    saturation *= rng.random() >= 0.2 * strength
    cos, sin = saturation * math.cos(hue), saturation * math.sin(hue)
    chroma = _YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _RGB_TO_YIQ
    return brightness * np.column_stack([contrast * chroma, np.full(3, 1 - contrast)])


def sample_blur_sigma(rng: np.random.Generator) -> float:
    """Sample a Gaussian sigma in pixels. `MIN_BLUR_SIGMA` leaves the image unchanged."""
    return rng.uniform(0.1, 2) if rng.random() < 0.5 else MIN_BLUR_SIGMA


def apply_color_matrices(tiles: Tensor, matrices: Tensor) -> Tensor:
    """Apply (B, 3, 4) `matrices` to (B, H, W, C) tiles, and return floats from 0 to 255.

    Channels after red, green and blue change only in brightness and contrast.
    """
    pixels = tiles.flatten(1, 2).float()
    offsets = pixels.mean((1, 2), keepdim=True) * matrices[..., 3:]
    # Long rows take half the time.
    planes = torch.baddbmm(offsets, matrices[..., :3], pixels[..., :3].mT)
    if tiles.shape[-1] > 3:
        gray_gains = matrices[:, :1, :3].sum(2, keepdim=True)
        planes = torch.cat([planes, offsets[:, :1] + gray_gains * pixels[..., 3:].mT], 1)
    return planes.clamp_(0, 255).mT.view(tiles.shape)


def apply_gaussian_blur(tiles: Tensor, sigmas: Tensor) -> Tensor:
    """Blur (B, H, W, C) tiles with (B,) `sigmas` in pixels, and return floats."""
    taps = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=tiles.device)
    kernels = (-((taps / sigmas[:, None]) ** 2) / 2).softmax(1)
    kernels = kernels.repeat_interleave(tiles.shape[-1], 0)
    planes = tiles.permute(0, 3, 1, 2).flatten(0, 1)[None].float()
    planes = functional.pad(planes, [_BLUR_RADIUS] * 4, mode="replicate")
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=len(kernels))
    return planes[0].unflatten(0, (-1, tiles.shape[-1])).permute(0, 2, 3, 1)
