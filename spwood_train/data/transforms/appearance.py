"""Augmentations of each crop's tone and sharpness, which a few scenes would tie to its class."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from spwood_data.images.resizing import blur_image

_MIDTONE = 0.45
_CONTRAST_OFFSET = 10  # added to each standard deviation, so that a flat crop has a bounded gain
_MAX_SHRUNK_SCALE = 0.6  # a view below this scale is sharper than its scene
_BLUR_PROBABILITY, _BLUR_FACTORS = 0.8, (0.7, 1.5)
_SHARPENING_PROBABILITY, _SHARPENING_AMOUNTS = 0.55, (0.5, 2.5)


class Tone(NamedTuple):
    """The mean and the standard deviation of a crop's values, over all channels."""

    mean: float
    std: float

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        mean, std = cv2.meanStdDev(pixels[::2, ::2].ravel())
        return cls(mean.item(), std.item())


def jitter_appearance(
    pixels: np.ndarray,
    scale: float,
    references: Sequence[Tone],
    strength: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (H, W, C) bytes with a random tone transfer, unsharp mask and tone curve.

    Args:
        pixels: The crop.
        scale: Its pixels per scene pixel, which is the sigma of the unsharp mask.
        references: The tones that it may be given.
        strength: From 0, which leaves `pixels` unchanged, to 1.
        rng: The random generator.
    """
    if not strength:
        return pixels
    if references and rng.random() < strength:
        reference = references[rng.integers(len(references))]
        pixels = transfer_tone(pixels, reference, min(1, rng.uniform(0, 1.5)))
    if scale >= _MAX_SHRUNK_SCALE and rng.random() < _SHARPENING_PROBABILITY * strength:
        amount = rng.uniform(*_SHARPENING_AMOUNTS)
        pixels = cv2.addWeighted(pixels, 1 + amount, blur_image(pixels, scale), -amount, 0)
    return jitter_tone_curves(pixels, strength, rng)


def transfer_tone(pixels: np.ndarray, reference: Tone, fraction: float) -> np.ndarray:
    """Return (H, W, C) bytes whose tone has moved by `fraction` toward `reference`."""
    mean, std = Tone.from_pixels(pixels)
    gain = ((reference.std + _CONTRAST_OFFSET) / (std + _CONTRAST_OFFSET)) ** fraction
    curve = (np.arange(256) - mean) * gain + mean + fraction * (reference.mean - mean)
    return cv2.LUT(pixels, curve.round().clip(0, 255).astype(np.uint8))


def jitter_tone_curves(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return (H, W, C) bytes with a random gamma, contrast and brightness (80%)."""
    if rng.random() >= 0.8:
        return pixels
    gamma, contrast, brightness = strength * rng.normal(0, (0.3, 0.25, 0.05))
    gammas = np.exp(gamma + strength * rng.normal(0, 0.07, pixels.shape[2]))
    curves = np.linspace(0, 1, 256)[:, None] ** gammas
    curves = (curves - _MIDTONE) * math.exp(contrast) + _MIDTONE + brightness
    return cv2.LUT(pixels, (255 * curves).round().clip(0, 255).astype(np.uint8)[None])


def blur_shrunk_view(
    pixels: np.ndarray, scale: float, sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """Usually blur a view of a small `scale` by about `sigma`, as a coarse pyramid level is."""
    if sigma and scale < _MAX_SHRUNK_SCALE and rng.random() < _BLUR_PROBABILITY:
        return blur_image(pixels, sigma * rng.uniform(*_BLUR_FACTORS))
    return pixels
