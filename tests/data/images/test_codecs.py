import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from spwood_data import SpwoodError
from spwood_data.images.reader import read_image, read_image_size


def test_read_image_converts_gray_and_rgba_to_rgb(tmp_path):
    cv2.imwrite(tmp_path / "gray.png", np.full((4, 5), 9, np.uint8))
    assert read_image(tmp_path / "gray.png")[3, 4].tolist() == [9, 9, 9]
    cv2.imwrite(tmp_path / "rgba.png", np.full((4, 5, 4), [30, 20, 10, 77], np.uint8))
    assert read_image(tmp_path / "rgba.png")[0, 0].tolist() == [10, 20, 30]


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    ("photometric", "extra"), [("rgb", "unspecified"), ("rgb", "unassalpha"), ("minisblack", None)]
)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_read_image_ignores_fourth_tiff_band(tmp_path, dtype, photometric, extra, planar):
    bands = np.full((6, 8, 4), [0, 51, 255, 77], dtype)
    stored = bands if planar == "contig" else bands.transpose(2, 0, 1)
    options = {
        "photometric": photometric,
        "planarconfig": planar,
        "extrasamples": extra and [extra],
    }
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), bands[..., :3])


def test_read_image_stretches_16_bit_values_to_bytes(tmp_path):
    cv2.imwrite(tmp_path / "deep.png", np.tile(np.array([300, 2000, 4095], np.uint16), (50, 1)))
    assert read_image(tmp_path / "deep.png")[0, :, 0].tolist() == [0, round(255 * 1700 / 3795), 255]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp"])
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_read_image_names_truncated_file(write_files, suffix, fraction):
    pixels = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    content = cv2.imencode(suffix, pixels)[1].tobytes()
    directory = write_files({f"a{suffix}": content[: int(len(content) * fraction)]})
    with pytest.raises(SpwoodError, match=rf"a\{suffix}: the file is truncated"):
        read_image(directory / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_image_size_matches_pixels_with_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / f"a{suffix}", exif=exif)
    assert (
        read_image_size(tmp_path / f"a{suffix}") == read_image(tmp_path / f"a{suffix}").shape[1::-1]
    )
