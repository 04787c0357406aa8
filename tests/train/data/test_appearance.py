import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from spwood_data.images.resizing import blur_image
from spwood_train.data.transforms.appearance import (
    Tone,
    jitter_appearance,
    jitter_tone_curves,
    transfer_tone,
)


def create_noise(mean, std, channel_count=3):
    values = np.random.default_rng(0).normal(mean, std, (96, 96, channel_count))
    return values.round().clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("channel_count", [3, 5])
def test_jitter_tone_curves_keeps_order_of_values_in_each_channel(channel_count):
    ramp = np.arange(256, dtype=np.uint8)[None, :, None].repeat(channel_count, 2)
    rng = np.random.default_rng(0)
    results = np.array([jitter_tone_curves(ramp, 1, rng)[0] for _ in range(200)], int)
    assert (np.diff(results, axis=1) >= 0).all()
    assert (results != ramp).any((1, 2)).mean() == pytest.approx(0.8, abs=0.1)


# With the offset of 10, the full gain is (30 + 10) / (10 + 10).
@pytest.mark.parametrize(
    ("fraction", "mean", "std"), [(0, 200, 10), (0.5, 150, 14.1), (1, 100, 20)]
)
def test_transfer_tone_interpolates_mean_and_contrast(fraction, mean, std):
    result = transfer_tone(create_noise(200, 10), Tone(100, 30), fraction)
    assert (result.mean(), result.std()) == pytest.approx((mean, std), abs=0.4)


def test_transfer_tone_keeps_constant_crop_constant():
    assert np.unique(transfer_tone(create_noise(0, 0), Tone(120, 60), 1)).tolist() == [120]


@pytest.mark.parametrize("channel_count", [3, 7])
def test_jitter_appearance_spans_own_and_reference_tones(channel_count):
    pixels, rng = create_noise(210, 5, channel_count), np.random.default_rng(0)
    results = np.array([jitter_appearance(pixels, 1, [Tone(70, 40)], 0.7, rng) for _ in range(60)])
    low, high = np.percentile(results.mean((1, 2, 3)), [15, 85])
    assert (results.shape[1:], results.dtype) == (pixels.shape, np.uint8)
    assert low < 90 and high > 190
    assert jitter_appearance(pixels, 1, [Tone(70, 40)], 0, rng) is pixels


@pytest.mark.parametrize("channel_count", [3, 4, 7])
@pytest.mark.parametrize("sigma", [0, 0.6, 1.5])
def test_blur_image_agrees_with_scipy(channel_count, sigma):
    pixels = create_noise(128, 30, channel_count)
    expected = gaussian_filter(pixels.astype(float), (sigma, sigma, 0), mode="mirror")
    assert np.abs(blur_image(pixels, sigma) - expected).max() < 1.5
