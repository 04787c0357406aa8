import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from spwood_train.data.transforms.affine import AffineTransform, sample_transform
from spwood_train.data.transforms.color import (
    MIN_BLUR_SIGMA,
    apply_color_matrices,
    apply_gaussian_blur,
    sample_color_matrix,
)
from spwood_train.data.transforms.mosaic import pack_cells

from train_helpers import SMALL_CONFIG


@pytest.mark.parametrize("seed", range(20))
def test_pack_cells_covers_tiles_exactly_once(seed):
    sizes = np.random.default_rng(seed).integers(48, 200, 12).tolist()
    cells, free_cells = pack_cells(sizes, 2, 256)
    coverage = np.zeros((2, 256, 256), int)
    for cell in [*cells.values(), *free_cells]:
        coverage[cell.slices] += 1
    assert (coverage == 1).all()
    assert all(min(cell.width, cell.height) >= sizes[index] for index, cell in cells.items())


def test_warp_image_accepts_scene_above_opencv_size_limit():
    scene = np.zeros((40, 40_000, 3), np.uint8)
    scene[20, 39_000] = 255
    transform = AffineTransform(
        np.array([39_000.5, 20.5]), np.array([8.5, 8.5]), rotation=math.pi / 2
    )
    assert transform.warp_image(scene, 16, 16)[8, 8, 0] == 255


@pytest.mark.parametrize(("length", "min_scale"), [(0, 0.75), (30, 0.75), (80, 0.5), (400, 0.375)])
def test_sample_transform_extends_scale_range_for_long_objects(length, min_scale):
    rng = np.random.default_rng(0)
    config = replace(SMALL_CONFIG.data, zoom=(0.75, 1.33), zoomed_length=None, shrunk_to=40)
    scales = [sample_transform(config, rng, length, is_sparse=True).scale for _ in range(500)]
    assert (min(scales), max(scales)) == pytest.approx((min_scale, 1.33), rel=0.02)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_apply_gaussian_blur_matches_scipy(channel_count):
    tiles = torch.rand(2, 30, 30, channel_count, generator=torch.Generator().manual_seed(0)) * 255
    blurred = apply_gaussian_blur(tiles, torch.tensor([1.2, MIN_BLUR_SIGMA]))
    expected = gaussian_filter(tiles[0].numpy(), (1.2, 1.2, 0), mode="nearest")
    assert blurred[0].numpy() == pytest.approx(expected, abs=0.01)
    assert torch.allclose(blurred[1], tiles[1])


def test_sample_color_matrix_is_identity_at_zero_strength():
    tiles = torch.rand(2, 30, 30, 3, generator=torch.Generator().manual_seed(0)) * 255
    matrices = (
        torch.tensor(sample_color_matrix(0, np.random.default_rng(0))).float().expand(2, 3, 4)
    )
    assert torch.allclose(apply_color_matrices(tiles, matrices), tiles, atol=1e-3)


@pytest.mark.parametrize(
    ("length", "expected_range"),
    [(6, (1.7, 1.7)), (20, (0.6, 1.7)), (100, (0.3, 1.6)), (800, (0.06, 0.2))],
)
def test_sample_transform_limits_the_zoomed_length(length, expected_range):
    config = replace(SMALL_CONFIG.data, zoom=(0.3, 1.7), zoomed_length=(12, 160))
    rng = np.random.default_rng(0)
    scales = [sample_transform(config, rng, length).scale for _ in range(500)]
    assert (min(scales), max(scales)) == pytest.approx(expected_range, rel=0.03)


def test_warp_antialiased_keeps_thin_lines_at_any_offset():
    scene = np.zeros((200, 200, 3), np.uint8)
    scene[:, 100] = 240
    for offset in np.linspace(0, 1, 7):
        view = AffineTransform(np.array([100.0, 100]), np.array([10 + offset, 10]), scale=0.5)
        assert view.warp_antialiased(scene, 20, 20)[10, :, 0].sum() == pytest.approx(120, abs=2)
        view = replace(view, scale=0.34)
        assert view.warp_antialiased(scene, 20, 20)[10, :, 0].sum() > 25


@pytest.mark.parametrize("channel_count", [3, 13])
def test_measure_texture_ranks_noise_above_one_edge_above_constant(channel_count):
    noise = np.random.default_rng(0).integers(90, 110, (200, 200, channel_count), np.uint8)
    constant, edge = np.full_like(noise, 255), np.full_like(noise, 255)
    edge[:100] = 0
    view = AffineTransform(np.full(2, 100), np.full(2, 48))
    textures = [view.measure_texture(scene, 96, 96) for scene in (constant, edge, noise)]
    assert 0 == textures[0] < textures[1] < textures[2]
