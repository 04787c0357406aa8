"""A dataset's areas in a manifest: by image name, a list of kinds and WKT polygons in pixels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from spwood_data.errors import SpwoodError
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.structures.areas import Area, AreaKind, ImageAreas
from spwood_data.structures.dataset import Dataset


def encode_areas(dataset: Dataset) -> dict[str, Any]:
    """Return the manifest entry `areas` for the labeled images, or no entry if they have none."""
    record = {
        name: [[area.kind, area.polygon.wkt] for area in dataset.areas[name]]
        for name, is_labeled in zip(dataset.names, dataset.is_labeled, strict=True)
        if is_labeled and name in dataset.areas
    }
    return {"areas": record} if record else {}


def decode_areas(manifest: Mapping[str, Any], directory: Path) -> ImageAreas:
    """Invert `encode_areas` for the manifest of the output in `directory`."""
    if not (record := manifest.get("areas")):
        return {}
    import shapely

    def decode_area(kind: AreaKind, text: str) -> Area:
        polygon = shapely.from_wkt(text)
        if kind not in get_args(AreaKind) or not isinstance(polygon, shapely.Polygon):
            raise ValueError(kind)
        return Area(kind, polygon)

    try:
        return {name: tuple(decode_area(*row) for row in rows) for name, rows in record.items()}
    except ValueError, TypeError, AttributeError, shapely.errors.ShapelyError:
        message = f"{directory / MANIFEST_FILE}: the key 'areas' is damaged. Restore the file."
        raise SpwoodError(message) from None
