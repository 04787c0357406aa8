from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.structures.instances import Instances
from spwood_train.inference.pyramid import fuse_levels

from train_helpers import BlobDetector, build_blob_predictor

HALF_WEIGHT_LENGTH = (32 * 80) ** 0.5 / 0.4  # on the coarse level; the fine level has full weight


class ShortBlobDetector(BlobDetector):
    """Like a trained network, it misses objects longer than those that it learned."""

    def __call__(self, pixels):
        predictions = super().__call__(pixels)
        predictions.logits[predictions.boxes[..., 2:4].amax(-1) > 200] = -9
        return predictions


def create_detections(*rows):
    """Return squares from rows of center x, side, score and class index."""
    x, side, score, class_index = np.reshape(rows, (-1, 4)).T
    corners = compute_corners(np.column_stack([x, 0 * x, side, side, 0 * x]))
    return Instances.from_arrays(
        np.zeros(len(x), int), class_index.astype(int), corners, score=score
    )


def detect_lengths(pixels, level_count, window_indices=None):
    predictor = replace(build_blob_predictor(), model=ShortBlobDetector())
    predictor = replace(predictor, config=replace(predictor.config, pyramid_levels=level_count))
    windows = list(predictor.iterate_windows(0, pixels, window_indices))
    lengths = compute_enclosing_boxes(predictor.detect_windows(windows).corners)[:, 2]
    return sorted(lengths), sum(window.pixels[..., 0].size for window in windows)


def test_detect_windows_finds_objects_of_6_to_1000_px_once_each():
    pixels = np.zeros((1000, 1200, 3), np.uint8)
    for top, length in [(20, 6), (100, 100), (300, 400), (700, 1000)]:
        pixels[top : top + max(4, length // 4), 100 : 100 + length] = 255
    assert detect_lengths(pixels, 1)[0] == pytest.approx([6, 100])
    assert detect_lengths(pixels, 3)[0] == pytest.approx([6, 100, 400, 1000], rel=0.03)


def test_iterate_windows_of_subset_costs_little_and_detects_only_inside_it():
    pixels = np.zeros((5000, 5000, 3), np.uint8)
    pixels[500:600, 900:1300] = 255  # centered in the first window, and truncated by it
    pixels[1300:1400, 100:400] = 255  # only in the margin of the coarser windows
    lengths, pixel_count = detect_lengths(pixels, 3, [0])
    assert lengths == pytest.approx([400], rel=0.03)
    assert pixel_count < 1.4 * detect_lengths(pixels, 1, [0])[1]


@pytest.mark.parametrize(
    ("fine", "coarse", "expected_scores"),
    [
        ([(0, 80, 0.8, 0)], [], [0.8]),  # 32 px on the coarse level, which has no weight
        ([(0, HALF_WEIGHT_LENGTH, 0.9, 0)], [(0, 120, 0.3, 0)], [0.7]),
        ([(0, HALF_WEIGHT_LENGTH, 0.9, 0)], [], [0.6]),
        ([(0, HALF_WEIGHT_LENGTH, 0.9, 0)], [(0, HALF_WEIGHT_LENGTH, 0.6, 1)], [0.6, 0.2]),
        ([(0, 400, 0.9, 0)], [(0, 400, 0.5, 0)], [0.5]),  # too long for the fine level
        ([], [(0, 40, 0.9, 0)], []),
        ([], [], []),
    ],
)
def test_fuse_levels_averages_scores_of_suitable_levels(fine, coarse, expected_scores):
    fused = fuse_levels({1: create_detections(*fine), 0.4: create_detections(*coarse)}, 0.3)
    assert fused.score.tolist() == pytest.approx(expected_scores)


def test_iterate_windows_blurs_only_coarser_levels():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    predictor = build_blob_predictor()

    def read_levels(sigma):
        config = replace(predictor.config, pyramid_levels=2, pyramid_blur=sigma)
        windows = replace(predictor, config=config).iterate_windows(0, pixels)
        return {window.level: window.pixels for window in windows}

    sharp, blurred = read_levels(0), read_levels(1)
    expected = gaussian_filter(sharp[1].astype(float), (1, 1, 0), mode="mirror")
    assert np.array_equal(blurred[0], pixels)
    assert np.abs(blurred[1] - expected).max() < 1.5
