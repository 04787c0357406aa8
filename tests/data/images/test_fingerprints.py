import hashlib

import cv2
import numpy as np
import pytest
import tifffile

from spwood_data import SpwoodError
from spwood_data.images.fingerprints import (
    compute_image_fingerprint,
    compute_pixel_digest,
    match_fingerprints,
)


def create_texture(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return cv2.resize(coarse, (320, 240), interpolation=cv2.INTER_CUBIC)


def save_image(path, pixels):
    cv2.imwrite(path, pixels)
    return path


def test_compute_pixel_digest_depends_on_pixels_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("spwood_data.images.fingerprints._MAX_STRIP_BYTES", 10_000)
    pixels = create_texture(0)
    tifffile.imwrite(tmp_path / "a.tif", pixels[..., ::-1], tile=(32, 32))
    expected = compute_pixel_digest(tmp_path / "a.tif")
    assert compute_pixel_digest(save_image(tmp_path / "a.png", pixels)) == expected
    pixels[-1, -1, 0] ^= 1
    assert compute_pixel_digest(save_image(tmp_path / "b.png", pixels)) != expected
    assert compute_pixel_digest(save_image(tmp_path / "c.png", pixels * 0 + 7)) is None
    (tmp_path / "truncated.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-5000])
    with pytest.raises(SpwoodError, match=r"truncated\.tif"):
        compute_pixel_digest(tmp_path / "truncated.tif")


def test_match_fingerprints_finds_lossless_and_jpeg_copies(tmp_path):
    references = [save_image(tmp_path / f"{seed}.png", create_texture(seed)) for seed in range(3)]
    queries = [
        save_image(tmp_path / name, create_texture(seed))
        for name, seed in (("a.bmp", 2), ("b.jpg", 1), ("c.png", 3))
    ]
    fingerprints = ([*map(compute_image_fingerprint, paths)] for paths in (queries, references))
    assert match_fingerprints(*fingerprints) == [2, 1, None]


@pytest.mark.parametrize("background", ["flat", "gradient", "border"])
def test_match_fingerprints_matches_featureless_images_only_exactly(tmp_path, background):
    y, x = np.mgrid[:240, :320]
    base = {"flat": 0 * x + 40, "gradient": 40 + x / 3, "border": 90 * (x > y)}[background]
    noise = np.random.default_rng(0).integers(4, size=(2, 240, 320))
    first, second = (
        compute_image_fingerprint(save_image(tmp_path / "a.png", pixels.astype(np.uint8)))
        for pixels in base + noise
    )
    assert match_fingerprints([first, second, ""], ["", first]) == [1, None, None]


def test_compute_pixel_digest_hashes_every_row_in_stored_layout(tmp_path):
    pixels = np.full((100, 9, 3), (1, 2, 3), np.uint8)
    assert compute_pixel_digest(save_image(tmp_path / "blank.png", pixels)) is None
    pixels[-1, -1] = 9
    expected = hashlib.sha1(b"(100, 9, 3)" + pixels[..., ::-1].tobytes()).digest()
    assert compute_pixel_digest(save_image(tmp_path / "a.png", pixels)) == expected
