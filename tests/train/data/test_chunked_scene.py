"""A scene that is cached in chunks has the pixels of one that is decoded whole."""

import numpy as np
import pytest
import tifffile

from spwood_data import Instances
from spwood_data.visualization.drawing import draw_instance_crop
from spwood_train.data.chunked_scene import ChunkedScene
from spwood_train.data.image_cache import ImageCache
from spwood_train.data.transforms.affine import AffineTransform


@pytest.fixture
def load_scene_pair(tmp_path, monkeypatch):
    """Return a function that loads one scene whole, and again above a lowered size threshold."""

    def load_scenes(**options):
        values = np.random.default_rng(0).integers(4000, size=(203, 261), dtype="u2")
        for name in ("whole.tif", "chunked.tif"):
            tifffile.imwrite(tmp_path / name, values)
        unchunked = ImageCache([tmp_path / "whole.tif"], **options)[0]
        monkeypatch.setattr("spwood_train.data.image_cache._MAX_WHOLE_PIXELS", 10_000)
        monkeypatch.setattr("spwood_train.data.image_cache.CHUNK_SIZE", 64)
        return unchunked, ImageCache([tmp_path / "chunked.tif"], **options)[0]

    return load_scenes


@pytest.mark.parametrize(
    ("scale", "sigma", "tolerance"),
    [(1, 0, 0), (1, 2.5, 0), (0.5, 0, 1), (2**-0.5, 0, 1), (2**-2.5, 0, 1), (2**0.5, 0, 1)],
)
def test_image_cache_resizes_and_blurs_chunks_without_seams(
    load_scene_pair, scale, sigma, tolerance
):
    unchunked, chunked = load_scene_pair(scale=scale, blur_sigma=sigma)
    assert isinstance(chunked, ChunkedScene) == (scale >= 0.5)
    assert chunked.shape == unchunked.shape
    assert np.abs(chunked[:, :] - unchunked.astype(int)).max() <= tolerance
    assert (
        np.abs(chunked[13:150, 30:999] - unchunked[13:150, 30:999].astype(int)).max() <= tolerance
    )


def test_image_cache_reads_windows_without_writable_cache(
    load_scene_pair, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPWOOD_CACHE", str(tmp_path / "file"))
    unchunked, chunked = load_scene_pair()
    assert np.array_equal(chunked[50:140, 60:200], unchunked[50:140, 60:200])
    assert "SPWOOD_CACHE" in caplog.text


@pytest.mark.parametrize("anchor", [(130, 100), (2, 200), (-300, 50)])
def test_warp_image_and_draw_instance_crop_accept_chunked_scene(load_scene_pair, anchor):
    unchunked, chunked = load_scene_pair()
    transform = AffineTransform(np.array(anchor, float), np.array([5.0, 40.0]), 0.7, -1, 0.8)
    assert (
        np.abs(
            transform.warp_image(chunked, 64, 48)
            - transform.warp_image(unchunked, 64, 48).astype(int)
        ).max()
        <= 1
    )
    box = Instances.from_arrays(0, 0, [np.array([(0, 0), (20, 0), (20, 9), (0, 9)]) + anchor])
    assert np.array_equal(
        draw_instance_crop(chunked, box, 96), draw_instance_crop(unchunked, box, 96)
    )
