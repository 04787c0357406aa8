"""Test inputs and helper functions that several test files share. They need no torch."""

import json

import numpy as np
import rasterio

from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.codecs import encode_image

BOX_CORNERS = "10 20 50 22 49 42 9 40"
CLEAN_ROWS = f"{BOX_CORNERS} ship 0\n-5 10 35 10 35 30 -5 30 plane 0\n"

WIDE_PNG = encode_image(np.zeros((500, 1000, 3), np.uint8), ".png")

UTM_GEOREFERENCE = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000),
}

BLACK_PNG = encode_image(np.zeros((100, 200, 3), np.uint8), ".png")


def build_voc_xml(*objects):
    return "<annotation>" + "".join(f"<object>{o}</object>" for o in objects) + "</annotation>"


def build_xml_element(tag, **values):
    return f"<{tag}>" + "".join(f"<{k}>{v}</{k}>" for k, v in values.items()) + f"</{tag}>"


BNDBOX_XML = build_xml_element("bndbox", xmin=1, ymin=2, xmax=30, ymax=40)
ROBNDBOX_XML = build_xml_element(
    "robndbox",
    **{"x_left_top": 10, "y_left_top": 20, "x_right_top": 50, "y_right_top": 22},
    **{"x_right_bottom": 49, "y_right_bottom": 42, "x_left_bottom": 9, "y_left_bottom": 40},
)


def list_hboxes(dataset):
    return compute_hboxes(dataset.objects.corners).round(6).tolist()


def build_coco_json(*annotations, name="a.png"):
    numbered = [{"id": n, "image_id": 7, "category_id": 3, **a} for n, a in enumerate(annotations)]
    images = [{"id": 7, "file_name": name, "width": 1000, "height": 500}]
    return json.dumps(
        {"images": images, "categories": [{"id": 3, "name": "ship"}], "annotations": numbered}
    )


def write_geotiff(path, bands, **options):
    count, height, width = bands.shape
    shape = {"width": width, "height": height, "count": count, "dtype": bands.dtype}
    with rasterio.open(path, "w", driver="GTiff", **shape, **UTM_GEOREFERENCE | options) as file:
        file.write(bands)
    return path


def format_square_corners(x, side=20):
    return f"{x} 10 {x + side} 10 {x + side} {10 + side} {x} {10 + side}"


def format_dota_row(x, name, y=0):
    return f"{x} {y} {x + 8} {y + 6} {x + 5} {y + 10} {x - 3} {y + 4} {name} 0\n"


def format_box_corners(x, width=40):
    return f"{x} 0 {x + width} 0 {x + width} 10 {x} 10"
