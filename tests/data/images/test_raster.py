import cv2
import numpy as np
import pytest

from spwood_data.images.raster import open_raster, read_overview, resample_raster
from spwood_data.images.reader import ImageReader, read_image
from spwood_data.images.resizing import resize_image

from data_helpers import write_geotiff


@pytest.mark.parametrize(("dtype", "band_count"), [("u1", 4), ("u2", 1), ("f4", 3)])
def test_open_raster_windows_match_read_image(tmp_path, monkeypatch, dtype, band_count):
    monkeypatch.setattr("spwood_data.images.raster._MAX_LOADED_PIXELS", 0)
    monkeypatch.setattr("spwood_data.images.raster._STRIP_PIXELS", 10_000)
    monkeypatch.setattr("spwood_data.images.reader._MAX_SAMPLES", 10_000)
    ramp = np.random.default_rng(0).uniform(0, 1, (band_count, 200, 300)) * np.arange(200)[:, None]
    path = write_geotiff(tmp_path / "a.tif", ramp.astype(dtype), tiled=True, nodata=7)
    scene, expected = open_raster(path), read_image(path)
    assert not isinstance(scene, np.ndarray)
    assert np.array_equal(scene[10:50, 250:300], expected[10:50, 250:300])
    assert np.array_equal(read_overview(scene, 0.25), resize_image(expected, 0.25))


@pytest.mark.parametrize("factors", [(0.37, 0.8), (1.7, 1.2), (1 / 3, 1 / 3)])
def test_resample_raster_matches_opencv_in_any_window(factors, monkeypatch):
    monkeypatch.setattr("spwood_data.images.raster._STRIP_PIXELS", 20_000)
    pixels = np.random.default_rng(0).integers(256, size=(150, 300, 3), dtype=np.uint8)
    method = cv2.INTER_AREA if factors[0] < 1 else cv2.INTER_LINEAR
    expected = cv2.resize(pixels, None, fx=factors[0], fy=factors[1], interpolation=method)
    resampled = resample_raster(pixels, factors)
    assert resampled.shape == expected.shape
    for window in (np.s_[:, :], np.s_[7:43, 33:999]):
        assert np.abs(resampled[window].astype(int) - expected[window]).max() <= 1


@pytest.mark.parametrize("bands", [(4, 3, 2), (5,), (6, 1, 1, 4, 2)])
def test_image_reader_reads_chosen_bands_in_order(tmp_path, bands):
    planes = np.random.default_rng(0).integers(256, size=(6, 20, 30), dtype=np.uint8)
    expected = np.resize(planes[np.subtract(bands, 1)], (max(3, len(bands)), 20, 30))
    for image in (write_geotiff(tmp_path / "a.tif", planes), planes.transpose(1, 2, 0)):
        assert np.array_equal(ImageReader(image, bands=bands)[:, :], expected.transpose(1, 2, 0))
