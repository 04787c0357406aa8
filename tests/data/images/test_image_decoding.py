"""Band order, missing data and file formats, in `read_image` and through `tile`."""

import json
import subprocess
import sys
import warnings

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.enums import ColorInterp

from spwood_data import Dataset, Instances, SpwoodError, tile
from spwood_data.formats.registry import GEOJSON
from spwood_data.images.georeferencing import read_georeference
from spwood_data.images.image_files import copy_image, list_vrt_sources
from spwood_data.images.reader import ImageReader, is_8_bit, read_image, read_image_size

RAMP = np.tile(np.arange(1000, 1960, 10), (64, 1))  # 96 x 64 px
VRT = """<VRTDataset rasterXSize="96" rasterYSize="64">
<Metadata><MDI key="note">ignored</MDI></Metadata>
<VRTRasterBand dataType="UInt16" band="1" {attributes}><SimpleSource>
<SourceFilename relativeToVRT="1">{source}</SourceFilename><SourceBand>1</SourceBand>
</SimpleSource></VRTRasterBand></VRTDataset>"""


def write_raster(path, planes, colors=None, mask=None, **options):
    path.parent.mkdir(exist_ok=True)
    count, height, width = planes.shape
    profile = {"count": count, "height": height, "width": width, "dtype": planes.dtype}
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", **{"driver": "GTiff"} | profile | options) as dataset,
    ):
        if colors:
            dataset.colorinterp = [ColorInterp[color] for color in colors]
        dataset.write(planes)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def write_vrt(path, source, attributes=""):
    path.write_text(VRT.format(source=source, attributes=attributes))
    return path


def write_single_tile(path):
    output_directory = path.parent.parent / "tiles"
    tile(path.parent, size=128, gap=0, out=output_directory)
    (tile_path,) = (output_directory / "images").iterdir()
    return tile_path


@pytest.mark.parametrize("extra", [[], ["undefined"]])
def test_read_image_orders_bands_by_color_tag(tmp_path, extra):
    planes = np.array([10, 40, 250, 99], "u1")[: 3 + len(extra), None, None] * np.ones((8, 8), "u1")
    colors = ["blue", "green", "red", *extra]
    path = write_raster(tmp_path / "in/a.tif", planes, colors, photometric="minisblack")
    assert read_image(path)[3, 3].tolist() == [250, 40, 10]
    assert read_image(write_single_tile(path))[3, 3].tolist() == [250, 40, 10]
    assert read_image(path, "legacy")[3, 3].tolist() == [10, 40, 250]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["complex64", "complex_int16"])
def test_read_image_returns_amplitude_of_complex_samples(tmp_path, dtype):
    phase = 1j ** np.random.default_rng(0).integers(4, size=RAMP.shape)
    path = write_raster(tmp_path / "in/a.tif", (RAMP * phase)[None].astype("c8"), dtype=dtype)
    expected = read_image(write_raster(tmp_path / "b.tif", RAMP[None].astype("f4")))
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(write_single_tile(path), (1000, 1950))[:64, :96], expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("f4", fill) for fill in (-9999, -3.4028235e38, 9.96921e36, np.nan, -np.inf)],
        ("f8", -1.7e308),
        ("i2", -32768),
        ("u2", 65535),
    ],
)
def test_read_image_keeps_contrast_beside_untagged_fill(tmp_path, dtype, fill):
    values = RAMP.astype(dtype)
    values[:3] = fill
    pixels = read_image(write_raster(tmp_path / "a.tif", values[None]))
    assert pixels[10, [0, 19, 95], 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("marker", ["mask", "external mask", "alpha"])
@pytest.mark.parametrize("color_count", [1, 3, 4])
def test_read_image_excludes_masked_pixels_also_after_tile(tmp_path, marker, color_count):
    is_valid = np.arange(64)[:, None] >= np.full(96, 20)
    planes = [np.where(is_valid, RAMP, 60000)] * color_count
    path = tmp_path / "in/a.tif"
    if marker == "alpha":
        colors = ["gray", *["undefined"] * (color_count - 1), "alpha"]
        write_raster(path, np.array([*planes, is_valid * 65535], "u2"), colors)
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=marker == "mask"):
            write_raster(path, np.array(planes, "u2"), mask=is_valid)
    pixels = read_image(path)
    assert pixels[30, [0, 19, 95]].tolist() == [[0] * 3, [51] * 3, [255] * 3]
    assert not pixels[:20].any()
    copy_image(path, tmp_path / "copy.tif", link=True)
    assert np.array_equal(read_image(tmp_path / "copy.tif"), pixels)
    assert np.array_equal(read_image(write_single_tile(path))[:64, :96], pixels)


def test_read_image_excludes_transparent_pixels_of_16_bit_png(tmp_path):
    values = np.dstack([RAMP, RAMP, RAMP, RAMP]).astype("u2")
    values[:20] = 60000, 60000, 60000, 0
    cv2.imwrite(tmp_path / "a.png", values)
    assert read_image(tmp_path / "a.png")[30, [0, 19, 95], 0].tolist() == [0, 51, 255]
    assert not is_8_bit(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("second", "expected"), [("undefined", [200, 100, 150]), ("alpha", [200, 200, 200])]
)
def test_read_image_uses_second_band_unless_it_is_alpha(tmp_path, second, expected):
    planes = np.array([200, 100], "u1")[:, None, None] * np.ones((8, 8), "u1")
    path = write_raster(tmp_path / "in/a.tif", planes, ["gray", second])
    assert read_image(path)[0, 0].tolist() == expected
    assert read_image(write_single_tile(path))[0, 0].tolist() == expected
    assert read_image(path, "legacy")[0, 0].tolist() == [200, 200, 200]


def test_read_image_reads_jp2_vrt_and_jfif(tmp_path):
    planes = RAMP[None].astype("u2")
    expected = read_image(write_raster(tmp_path / "source/a b.tif", planes))
    write_raster(tmp_path / "b.jp2", planes, driver="JP2OpenJPEG", quality=100, reversible="YES")
    write_vrt(tmp_path / "c.vrt", "source/a b.tif")
    write_vrt(tmp_path / "d.vrt", "c.vrt")
    write_vrt(tmp_path / "e.vrt", "b.jp2")
    copy_image(tmp_path / "d.vrt", tmp_path / "source/copy.vrt")
    for name in ("b.jp2", "c.vrt", "d.vrt", "e.vrt", "source/copy.vrt"):
        assert read_image_size(tmp_path / name) == (96, 64)
        assert np.array_equal(read_image(tmp_path / name), expected)
    assert list_vrt_sources(tmp_path / "d.vrt") == [tmp_path / "c.vrt", tmp_path / "source/a b.tif"]
    (tmp_path / "f.jfif").write_bytes(cv2.imencode(".jpg", expected)[1].tobytes())
    assert np.abs(read_image(tmp_path / "f.jfif") - expected.astype(int)).max() < 4


@pytest.mark.parametrize(
    ("source", "attributes", "message"),
    [
        ("missing.tif", "", "'missing.tif' is not a local file"),
        ("/vsimem/a.tif", "", "is not a local file"),
        ("a.tif", 'subClass="VRTDerivedRasterBand"', "'VRTDerivedRasterBand' is not supported"),
        ("a.tif", 'sourcefilename="a.tif"', "is not supported"),
        ("disguised.tif", "", "its format is unsupported"),
        ("a.vrt", "", "levels deep"),
    ],
)
def test_read_image_refuses_vrt_unless_it_combines_local_images(
    tmp_path, source, attributes, message
):
    write_raster(tmp_path / "a.tif", RAMP[None].astype("u2"))
    write_vrt(tmp_path / "disguised.tif", "a.tif")
    with pytest.raises(SpwoodError, match=message):
        read_image(write_vrt(tmp_path / "a.vrt", source, attributes))


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 3}])
def test_image_reader_and_tile_are_independent_of_read_size(tmp_path, monkeypatch, layout):
    values = np.random.default_rng(0).integers(4000, size=(150, 210, 4), dtype="u2")
    path = tmp_path / "in/a.tif"
    path.parent.mkdir()
    tifffile.imwrite(path, values, photometric="rgb", extrasamples=["unspecified"], **layout)
    monkeypatch.setattr("spwood_data.images.reader._MAX_SAMPLES", 4000)
    expected = read_image(path)
    monkeypatch.setattr("spwood_data.images.reader._MAX_READ_BYTES", 20_000)
    monkeypatch.setattr("spwood_data.tiling.tile_writer._MAX_REGION_BYTES", 70_000)
    assert np.array_equal(ImageReader(path)[37:, 5:190], expected[37:, 5:190])
    tile(path.parent, size=64, gap=16, out=tmp_path / "out")
    tile_paths = list((tmp_path / "out/images").iterdir())
    assert len(tile_paths) == 15
    for tile_path in tile_paths:
        x, y = map(int, tile_path.stem.removeprefix("a__64__").split("___"))
        assert np.array_equal(
            ImageReader(tile_path).read_bands().values, values[y : y + 64, x : x + 64]
        )


def test_read_image_leaves_process_settings_unchanged(tmp_path):
    write_raster(tmp_path / "a.tif", RAMP[None].astype("u2"))
    cv2.imwrite(tmp_path / "a.png", RAMP.astype("u1"))
    script = """
import pathlib, warnings, cv2, rasterio, PIL.Image
from spwood_data.images.reader import read_image
from spwood_data.concurrency import map_in_threads
PIL.Image.MAX_IMAGE_PIXELS = 10
get_settings = lambda: (PIL.Image.MAX_IMAGE_PIXELS, cv2.utils.logging.getLogLevel(), *warnings.filters)
expected = get_settings()
map_in_threads(read_image, list(pathlib.Path().glob("a.*")) * 20)
assert get_settings() == expected
"""  # noqa: E501
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_read_georeference_returns_none_without_transform(tmp_path):
    path = write_raster(tmp_path / "a.tif", RAMP[None].astype("u2"), crs="EPSG:32633")
    assert read_georeference(path) is None


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("+proj=ortho +lat_0=0 +lon_0=0", rasterio.Affine(1e5, 0, -8e6, 0, -1e5, 8e6)),
        ("EPSG:4326", rasterio.Affine(1, 0, 0, 0, -1, 100)),
    ],
)
def test_write_geojson_gives_null_geometry_outside_projection(tmp_path, crs, transform):
    path = write_raster(tmp_path / "a.tif", RAMP[None].astype("u2"), crs=crs, transform=transform)
    square = np.array([(0, 0), (4, 0), (4, 4), (0, 4)])
    detections = Dataset.from_instances(
        ["a"], ["ship"], Instances.from_arrays([0, 0], 0, [square, square + 60])
    )
    GEOJSON.write_detections(Dataset(**vars(detections) | {"paths": (path,)}), tmp_path)
    outside, inside = json.loads((tmp_path / "detections.geojson").read_text())["features"]
    assert outside["geometry"] is None
    assert np.isfinite(inside["geometry"]["coordinates"]).all()
