import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint

from spwood_data import SpwoodError
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.georeferencing import read_georeference
from spwood_data.images.image_files import copy_image
from spwood_data.images.reader import read_image

from data_helpers import write_geotiff

PIXELS = np.zeros((1, 60, 80), "u1")
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n3999999.75\n"  # names the center of the first pixel
UTM = rasterio.CRS.from_epsg(32633)


def create_georeference(tmp_path, crs, transform):
    path = write_geotiff(tmp_path / "a.tif", PIXELS, crs=crs, transform=transform)
    return read_georeference(path)


@pytest.mark.parametrize(
    ("crs", "transform", "expected"),
    [
        # A degree at 60 degrees north is 55,800 m of longitude and 111,412 m of latitude.
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), (0.55800, 1.11412)),
        ("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738), (0.50126, 0.50042)),
        ("EPSG:2263", Affine(1, 0, 984_250, 0, -1, 200_000), (0.3048, 0.3048)),  # feet
        ("EPSG:32660", Affine(2, 0, 833_899, 0, -1, 100), (1.998, 0.999)),  # the antimeridian
    ],
)
def test_resolution_is_in_metres_on_the_ground(tmp_path, crs, transform, expected):
    resolution = create_georeference(tmp_path, crs, transform).resolution
    assert resolution == pytest.approx(expected, rel=1e-4)


def test_to_pixels_inverts_to_map(tmp_path):
    affine = create_georeference(tmp_path, UTM, Affine(0.3, 0.1, 5e5, 0.1, -0.3, 4e6))
    points = [GroundControlPoint(y, x, 5e5 + x, 4e6 - y) for x, y in [(0, 0), (80, 0), (0, 60)]]
    path = write_geotiff(tmp_path / "b.tif", PIXELS, crs=UTM, transform=None, gcps=points)
    pixels = np.random.default_rng(0).uniform(0, 60, (3, 4, 2))
    for georeference in (affine, read_georeference(path)):
        degrees = georeference.to_map(pixels, "EPSG:4326")
        assert np.allclose(degrees, (15, 36.1447), atol=2e-3)
        assert np.allclose(georeference.to_pixels(degrees, "EPSG:4326"), pixels, atol=1e-4)
        assert georeference.to_pixels(np.zeros((0, 4, 2)), "EPSG:4326").shape == (0, 4, 2)
        assert georeference.rectify_corners(np.zeros((0, 4, 2))).shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("image", "world_file"), [("a.png", "a.pgw"), ("a.jpg", "a.jgw"), ("a.tif", "a.wld")]
)
def test_read_georeference_reads_world_file(tmp_path, image, world_file):
    path = tmp_path / image
    Image.fromarray(PIXELS[0]).save(path)
    (tmp_path / world_file).write_text(WORLD_FILE)
    assert read_georeference(path) is None
    assert read_georeference(path, "EPSG:32633").crs == UTM
    (tmp_path / "a.prj").write_text("UTM 33")
    with pytest.raises(SpwoodError, match=r"a\.prj"):
        read_georeference(path)
    (tmp_path / "a.prj").write_text(UTM.to_wkt(version="WKT1_ESRI"))
    copy_image(path, path.with_stem("b"))
    footprint = read_georeference(path.with_stem("b")).compute_footprint("EPSG:32633")
    bounds = [*footprint.min(0), *footprint.max(0)]
    assert bounds == pytest.approx([500_000, 3_999_970, 500_040, 4_000_000], abs=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_georeference_follows_exif_orientation(tmp_path, orientation):
    stored, exif = PIXELS[0].copy(), Image.Exif()
    stored[10, 30], exif[0x0112] = 255, orientation
    path = tmp_path / "a.jpg"
    Image.fromarray(stored).save(path, exif=exif, quality=100)
    (tmp_path / "a.jgw").write_text(WORLD_FILE)
    (tmp_path / "a.jpg.aux.xml").write_text(f"<PAMDataset><SRS>{UTM.to_wkt()}</SRS></PAMDataset>")
    center = np.argwhere(read_image(path)[..., 0] > 128)[0, ::-1] + 0.5
    assert read_georeference(path).to_map(center).tolist() == [500_015.25, 3_999_994.75]


def test_rectify_corners_gives_right_angles_on_the_ground(tmp_path):
    georeference = create_georeference(tmp_path, "EPSG:4326", Affine(1e-5, 0, 15, 0, -1e-5, 60))
    corners = compute_corners(np.array([[40, 30, 30, 8, angle] for angle in (0, 0.7, 2)]))
    rectified = georeference.rectify_corners(corners)
    degrees = georeference.to_map(rectified).reshape(-1, 2)
    metres = np.column_stack(warp.transform("EPSG:4326", UTM, *degrees.T)).reshape(-1, 4, 2)
    sides = (np.roll(metres, -1, 1) - metres) / 0.9996
    assert np.abs((sides * np.roll(sides, 1, 1)).sum(2)).max() < 1e-2
    assert np.allclose(georeference.rectify_corners(rectified), rectified, atol=1e-4)
    expected = np.linalg.norm(sides[:, :2], axis=2)
    bearings = np.degrees(np.arctan2(*sides[:, 0].T)) % 180
    boxes = georeference.compute_ground_boxes(corners)
    assert np.allclose(boxes, np.column_stack([expected, bearings]), atol=1e-2)
