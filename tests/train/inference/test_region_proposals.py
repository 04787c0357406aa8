from dataclasses import replace

import numpy as np
import pytest

from spwood_data import SpwoodError
from spwood_data.geometry.boxes import compute_hboxes
from spwood_train.inference import region_proposals
from spwood_train.inference.region_proposals import cover_with_rectangles

from train_helpers import BlobDetector, build_blob_predictor

THRESHOLDS = np.array([0.5])


class PixelCountingDetector(BlobDetector):
    pixel_count = 0

    def __call__(self, pixels):
        self.pixel_count += pixels[..., 0].numel()
        return super().__call__(pixels)


def build_predictor(scale=1):
    predictor = replace(build_blob_predictor(scale), model=PixelCountingDetector())
    return replace(predictor, config=replace(predictor.config, pyramid_levels=3))


def detect_hboxes(predictor, pixels, *arguments):
    detections = predictor.detect_windows(predictor.iterate_windows(0, pixels), *arguments)
    return np.array(sorted(compute_hboxes(detections.corners).tolist()))


@pytest.mark.parametrize("scale", [1, 2])
def test_skip_empty_regions_gives_the_same_boxes_from_fewer_pixels(scale):
    pixels = np.zeros((1500, 2300, 3), np.uint8)
    # In a corner, on a seam, at the far edge, and too long for the finest level.
    for x, y, width, height in [(0, 0, 20, 10), (1140, 745, 24, 12), (2280, 1490, 20, 10)]:
        pixels[y : y + height, x : x + width] = 255
    pixels[200:300, 1500:1900] = 255
    exhaustive, sparse = build_predictor(scale), build_predictor(scale)
    expected = detect_hboxes(exhaustive, pixels)
    assert len(expected) == 4
    assert detect_hboxes(sparse.skip_empty_regions(THRESHOLDS), pixels) == pytest.approx(expected)
    assert sparse.model.pixel_count < 0.3 * exhaustive.model.pixel_count


def test_skip_empty_regions_reports_progress_for_empty_windows():
    predictor, windows = build_predictor().skip_empty_regions(THRESHOLDS), []
    assert not len(detect_hboxes(predictor, np.zeros((1500, 2300, 3), np.uint8), windows.append))
    assert [window.window_index for window in windows] == [0, 1, 2, 3]


def test_skip_empty_regions_searches_all_of_a_window_with_too_many_candidates(monkeypatch):
    pixels = np.zeros((800, 800, 3), np.uint8)
    pixels[20:40, 20:40] = pixels[20:40, 80:100] = 255
    pixels[700, 700] = 255  # invisible on the coarser levels
    predictor = build_predictor().skip_empty_regions(THRESHOLDS)
    assert len(detect_hboxes(predictor, pixels)) == 2
    monkeypatch.setattr(region_proposals, "CANDIDATES_PER_LEVEL", 2)
    assert len(detect_hboxes(predictor, pixels)) == 3


def test_skip_empty_regions_searches_an_image_that_is_too_small_for_a_pyramid():
    pixels = np.zeros((40, 300, 3), np.uint8)
    pixels[10:14, 200:208] = 255
    predictor = build_predictor().skip_empty_regions(THRESHOLDS)
    assert detect_hboxes(predictor, pixels) == pytest.approx(np.array([[200, 10, 208, 14]]))


def test_skip_empty_regions_needs_a_pyramid():
    with pytest.raises(SpwoodError, match="pyramid_levels of at least 2, not 1"):
        build_blob_predictor().skip_empty_regions(THRESHOLDS)


@pytest.mark.parametrize("seed", range(20))
def test_cover_with_rectangles_is_disjoint_complete_and_tight(seed):
    rng = np.random.default_rng(seed)
    grid = rng.random(rng.integers(1, 30, 2)) < rng.uniform(0, 0.15)
    coverage = np.zeros(grid.shape, int)
    for left, top, right, bottom in cover_with_rectangles(grid):
        coverage[top:bottom, left:right] += 1
        assert all(grid[top:bottom, left:right].any(axis).all() for axis in (0, 1))
    assert coverage.max() <= 1
    assert coverage[grid].all()
