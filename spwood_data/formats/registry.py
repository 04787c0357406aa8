"""The one description of each format: its detection, reader, writers and capabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from spwood_data.formats import coco, dota, signatures, voc, yolo
from spwood_data.formats.builder import DatasetBuilder, ImageDirectories, Losses, Subsets
from spwood_data.formats.cvat import read_cvat
from spwood_data.formats.dota_results import write_submission
from spwood_data.formats.label_studio import read_label_studio
from spwood_data.formats.labelme import read_labelme
from spwood_data.formats.mmrotate import write_mmrotate_dataset
from spwood_data.formats.vector import write_layer_dataset, write_layer_detections
from spwood_data.structures.dataset import Dataset


def _raise_unsupported(*_: object) -> NoReturn:
    raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FormatSpec:
    """A label format.

    Attributes:
        name: The name that `labels` matches.
        suffix: The suffix of its label files, in lower case.
        matches: Tests a file with that suffix, once the earlier formats have rejected it.
        read: Adds label files, given by image name, to a builder.
        write_dataset: Writes the subsets' labels below a directory, and returns where their
            images belong.
        write_detections: Writes scored boxes into a directory.
        list_losses: Returns the information losses that are specific to the format.
        is_single_file: One file labels all images.
        is_tiled: `write_dataset` expects tiles.
        point_error: If set, a dataset with points is refused with this message.
        point_loss: The limitation of the points that it stores, if they have one.
        has_points: It stores points. Otherwise they are dropped.
        has_hboxes: It tells horizontal boxes from axis-aligned rotated ones.
        allows_spaces: A class name may contain spaces.
        needs_georeferencing: It stores map coordinates, and with them origins and areas.
        keeps_low_scores: It serves to compute AP, which needs every detection.
    """

    name: str
    suffix: str = ""
    matches: Callable[[signatures.FileHead], bool] = _raise_unsupported
    read: Callable[[Mapping[str, Path], DatasetBuilder], None] = _raise_unsupported
    write_dataset: Callable[[Subsets, Path], ImageDirectories] = _raise_unsupported
    write_detections: Callable[[Dataset, Path], None] = _raise_unsupported
    list_losses: Callable[[Dataset], Losses] = lambda _: {}
    is_single_file: bool = False
    is_tiled: bool = False
    point_error: str = ""
    point_loss: str = ""
    has_points: bool = True
    has_hboxes: bool = True
    allows_spaces: bool = True
    needs_georeferencing: bool = False
    keeps_low_scores: bool = False


DOTA = FormatSpec(
    "DOTA",
    ".txt",
    signatures.is_dota,
    dota.read_dota,
    write_dataset=dota.write_dota_dataset,
    write_detections=write_submission,
    point_loss="written as two coordinates, which other DOTA tools skip",
    has_hboxes=False,
    allows_spaces=False,
    keeps_low_scores=True,
)
YOLO = FormatSpec(
    "YOLO",
    ".txt",
    signatures.is_yolo,
    yolo.read_yolo,
    write_dataset=yolo.write_yolo_dataset,
    write_detections=yolo.write_yolo_detections,
    list_losses=yolo.list_losses,
    has_points=False,
    has_hboxes=False,
)
VOC = FormatSpec(
    "VOC",
    ".xml",
    partial(signatures.has_xml_root, ("annotation", "HRSC_Image")),
    voc.read_voc,
    write_dataset=voc.write_dior_dataset,
    list_losses=voc.list_losses,
    has_points=False,
)
COCO = FormatSpec(
    "COCO",
    ".json",
    partial(signatures.has_coco_images, b"["),
    coco.read_coco,
    write_dataset=coco.write_coco_dataset,
    write_detections=coco.write_coco_detections,
    list_losses=coco.list_losses,
    is_single_file=True,
)
SODA = FormatSpec("SODA-A", ".json", partial(signatures.has_coco_images, b"{"), coco.read_soda)
CVAT = FormatSpec(
    "CVAT",
    ".xml",
    partial(signatures.has_xml_root, ["annotations"]),
    read_cvat,
    is_single_file=True,
)
LABELME = FormatSpec("LabelMe", ".json", signatures.is_labelme, read_labelme)
LABEL_STUDIO = FormatSpec(
    "Label Studio", ".json", signatures.is_label_studio, read_label_studio, is_single_file=True
)
MMROTATE = FormatSpec(
    "mmrotate",
    write_dataset=write_mmrotate_dataset,
    is_tiled=True,
    point_error="The paper's code derives its points from boxes during training, and reads none. "
    "Convert the split that these were weakened from.",
    has_hboxes=False,
    allows_spaces=False,
)
GEOJSON, GEOPACKAGE, CSV = (
    FormatSpec(
        name,
        suffix,
        write_dataset=partial(write_layer_dataset, suffix),
        write_detections=partial(write_layer_detections, suffix),
        needs_georeferencing=suffix != ".csv",
    )
    for name, suffix in (("GeoJSON", ".geojson"), ("GeoPackage", ".gpkg"), ("CSV", ".csv"))
)
# Any GIS file as a label source. `pair_layers` reads it, since that needs the images' positions.
LAYER = FormatSpec("layer", is_single_file=True)

# In the order of detection: every YOLO row also passes DOTA's test.
LABEL_FORMATS = (YOLO, DOTA, VOC, CVAT, LABELME, LABEL_STUDIO, COCO, SODA)
# By the values of `convert`'s `to` and of `predict`'s `formats`.
DATASET_FORMATS = {"dota": DOTA, "dior": VOC, "yolo-obb": YOLO, "coco": COCO, "mmrotate": MMROTATE}
DATASET_FORMATS |= {"geojson": GEOJSON, "gpkg": GEOPACKAGE}
DETECTION_FORMATS = {"dota": DOTA, "geojson": GEOJSON, "coco": COCO, "yolo-obb": YOLO}
DETECTION_FORMATS |= {"gpkg": GEOPACKAGE, "csv": CSV}


def detect_format(path: Path) -> FormatSpec | None:
    """Detect the format of one file from its suffix and content.

    Returns:
        The format, also for a damaged label file, which its reader then reports. None for an empty
        file and for one that holds no labels, such as prose, a list of names or DOTA detections.
    """
    if not (candidates := [spec for spec in LABEL_FORMATS if spec.suffix == path.suffix.lower()]):
        return None
    head = signatures.read_head(path)
    return next((spec for spec in candidates if spec.matches(head)), None)
