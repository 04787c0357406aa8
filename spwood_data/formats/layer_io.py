"""Reading and writing GIS layers: GeoJSON, GeoPackage and Shapefile through pyogrio, and CSV."""

import contextlib
import csv
import io
import itertools
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.signatures import read_head
from spwood_data.images.georeferencing import LONGITUDE_LATITUDE, parse_crs
from spwood_data.storage.files import read_text, write_csv_table
from spwood_data.storage.parsers import read_json

DEGREE_DIGITS = 9  # a tenth of a millimetre
LAYER_SUFFIXES = (".geojson", ".gpkg", ".shp")

_MAGIC_BYTES = {".gpkg": b"SQLite format 3", ".shp": b"\x00\x00\x27\x0a"}
_WKT_COLUMN = re.compile(r"wkt(_geom)?|(the_)?geom(etry)?")
_DEGREE_COLUMNS = re.compile(r"lon(g|gitude)?|lng"), re.compile(r"lat(itude)?")
_XY_COLUMNS = (
    re.compile(r"x(_?coord)?|point_x|easting"),
    re.compile(r"y(_?coord)?|point_y|northing"),
)
_MAX_CSV_FIELD_LENGTH = 1 << 30
_MAX_TITLE_LINES = 10  # above the header of a CSV table


@dataclass(frozen=True)
class Layer:
    """A table of features. Coordinates are x then y: easting or longitude first."""

    path: Path
    name: str
    crs: str | None
    geometries: np.ndarray  # (N,) shapely geometries; None for a feature without one
    fields: dict[str, np.ndarray]
    feature_ids: np.ndarray  # (N,) as a GIS shows them; line numbers in a CSV table

    def __str__(self) -> str:
        return str(self.path) + ("" if self.name == self.path.stem else f" (layer {self.name})")

    def describe_feature(self, row: int) -> str:
        """Return a feature's location for a message, such as "layer ships, feature 3"."""
        unit = "line" if self.path.suffix.lower() == ".csv" else "feature"
        prefix = "" if self.name == self.path.stem else f"layer {self.name}, "
        return f"{prefix}{unit} {self.feature_ids[row]}"

    def find_field(self, name: str) -> str | None:
        """Return the spelling of the field `name`, which is matched in any letter case."""
        matches = (field for field in self.fields if field.casefold() == name.casefold())
        return name if name in self.fields else next(matches, None)

    def get_text(self, name: str) -> np.ndarray:
        """Return a field as (N,) strings: "" for null or a missing field, and "3" for 3.0."""
        if (field := self.find_field(name)) is None:
            return np.full(len(self.geometries), "", object)
        return np.array([_format_value(value) for value in self.fields[field].tolist()], object)


def read_layers(path: Path, crs: str | None = None, names: Sequence[str] = ()) -> list[Layer]:
    """Read the layers of a file, without its tables that have no geometry.

    Args:
        path: A GeoJSON, GeoPackage, Shapefile or CSV file.
        crs: The CRS of a layer that states none.
        names: The layers to read; by default all.
    """
    import shapely

    if not path.is_file():
        raise SpwoodError(f"{path} is not a file. Name a GeoPackage, GeoJSON or Shapefile.")
    if path.suffix.lower() == ".csv":
        return [_read_table(path, crs)]
    layers = []
    is_json = path.suffix.lower() not in _MAGIC_BYTES
    geometry_count = _count_geojson_geometries(path) if is_json else 0
    for layer in _read_with_gdal(path, names):
        # GDAL skips a malformed feature or geometry without an error.
        if (lost_count := geometry_count - shapely.is_geometry(layer.geometries).sum()) > 0:
            raise SpwoodError(
                f"{path}: {lost_count:,} of {geometry_count:,} features have an invalid 'type' or "
                "invalid 'coordinates'. Correct them, or export the layer again."
            )
        stated = parse_crs(layer.crs) if layer.crs else None
        is_known = bool(stated and (stated.is_geographic or stated.is_projected))
        is_known &= "Undefined geographic" not in str(layer.crs)  # GeoPackage's placeholder
        if crs and is_json and layer.crs == "EPSG:4326":
            # GDAL assumes degrees for GeoJSON that names no CRS.
            is_known = not (np.abs(shapely.get_coordinates(layer.geometries)) > 360).any()
        layers.append(layer if is_known else replace(layer, crs=crs))
    return layers


def write_layers(layers: Sequence[Layer]) -> None:
    """Write `layers` to their common path. Only a GeoPackage holds more than one."""
    import pyogrio.raw
    import shapely

    path = layers[0].path
    if path.suffix == ".csv":
        _write_table(layers[0])
        return
    # RFC 7946 has no member for the CRS or the name. GDAL's option for it would also cut boxes.
    is_geojson, options = path.suffix == ".geojson", {"WRITE_NAME": "NO", "SIGNIFICANT_FIGURES": 13}
    # The file is written elsewhere first, since pyogrio would parse `path` as a URI.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        temporary_path = Path(directory, f"layer{path.suffix}")
        for layer in layers:
            types = {geometry.geom_type for geometry in layer.geometries if geometry} or {"Polygon"}
            pyogrio.raw.write(
                temporary_path,
                shapely.to_wkb(layer.geometries),
                list(layer.fields.values()),
                list(layer.fields),
                layer=layer.name,
                crs=None if is_geojson else layer.crs,
                geometry_type="Unknown" if len(types) > 1 else types.pop(),
                layer_options=options if is_geojson else None,
                # GDAL before 3.7 warns about later versions.
                dataset_options=None if is_geojson else {"VERSION": "1.2"},
            )
        shutil.copyfile(temporary_path, path)


def has_geojson_header(path: Path) -> bool:
    """Return whether a `.json` file is GeoJSON."""
    return bool(re.search(r'"type"\s*:\s*"Feature(Collection)?"', read_head(path).text))


def read_table_header(path: Path) -> list[str]:
    """Return the column names of a CSV table that has coordinates, and else an empty list."""
    with contextlib.suppress(csv.Error):
        return next(_iterate_rows(read_head(path).text), (0, []))[1]
    return []


def _count_geojson_geometries(path: Path) -> int:
    """Return how many features have a geometry. A CRS that GDAL would download is refused."""

    def get_member(value: object, name: str) -> Any:  # GDAL ignores the letter case of names
        members = value.items() if isinstance(value, dict) else ()
        return next((member for key, member in members if key.lower() == name), None)

    content = read_json(path)
    features = get_member(content, "features")
    features = features if isinstance(features, list) else [content]
    geometries = [value for feature in features if (value := get_member(feature, "geometry"))]
    for crs in filter(None, (get_member(value, "crs") for value in (content, *geometries))):
        if str(get_member(crs, "type")).lower().startswith(("link", "url")):
            raise SpwoodError(f"{path} links to its CRS. Export it again, with an EPSG code.")
    return sum(get_member(geometry, "coordinates") != [] for geometry in geometries)


def _read_with_gdal(path: Path, names: Sequence[str]) -> Iterator[Layer]:
    import pyogrio.raw
    import shapely
    from pyogrio.errors import DataLayerError, DataSourceError

    with warnings.catch_warnings(), _open_source(path) as source:
        warnings.simplefilter("ignore")  # about repeated ids and unclosed rings, for example
        try:
            available = [name for name, geometry in pyogrio.list_layers(source) if geometry]
            if missing := [name for name in names if name not in available]:
                raise SpwoodError(
                    f"{path} has no layer '{missing[0]}'. It has: {', '.join(available)}."
                )
            for name in names or available:
                metadata, feature_ids, wkb, columns = pyogrio.raw.read(
                    source, layer=name, force_2d=True, return_fids=True, datetime_as_string=True
                )
                fields = dict(zip(metadata["fields"], columns, strict=True))
                geometries = shapely.from_wkb(wkb, on_invalid="fix")
                name = name if path.suffix.lower() == ".gpkg" else path.stem
                yield Layer(path, name, metadata["crs"], geometries, fields, feature_ids)
        except (DataSourceError, DataLayerError, ValueError, shapely.errors.GEOSException) as error:
            cause = str(error).replace(source, path.name).partition(";")[0].rstrip(".")
            raise SpwoodError(f"Cannot read {path}: {cause}. Export the layer again.") from None


@contextlib.contextmanager
def _open_source(path: Path) -> Generator[str]:
    """Yield a name under which GDAL reads `path` with the driver for its suffix."""
    from pyogrio.util import vsi_path

    suffix, name = path.suffix.lower(), str(path.absolute())
    if suffix not in _MAGIC_BYTES:
        yield f"GeoJSON:{name}"
        return
    with path.open("rb") as file:
        if not file.read(16).startswith(_MAGIC_BYTES[suffix]):
            raise SpwoodError(f"{path} is empty or is not a {suffix} file. Export the layer again.")
    if vsi_path(name) == name:
        yield name
        return
    with tempfile.TemporaryDirectory() as directory:  # pyogrio misreads ! and ; in a path
        for sibling in path.parent.iterdir():
            if sibling.stem == path.stem and sibling.is_file():
                Path(directory, f"layer{sibling.suffix}").symlink_to(sibling.absolute())
        yield str(Path(directory, f"layer{path.suffix}"))


def _read_table(path: Path, crs: str | None) -> Layer:
    import shapely

    previous_limit = csv.field_size_limit(_MAX_CSV_FIELD_LENGTH)  # for the WKT of large polygons
    try:
        (_, header), *rows = [*_iterate_rows(read_text(path))] or [(0, [])]
    except csv.Error as error:
        raise SpwoodError(f"Cannot read {path}: {error}. Export the table again.") from None
    finally:
        csv.field_size_limit(previous_limit)
    if not (columns := _find_geometry_columns(header)):
        raise SpwoodError(f"{path} needs the columns x and y, lon and lat, or wkt.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise SpwoodError(f"{path} has several columns named '{repeated[0]}'. Rename one.")
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise SpwoodError(
                f"{path}, line {line_number}: {len(row)} values for {len(header)} columns. Put "
                "quotes around a value that contains the separator."
            )
    cells = np.array([(row + [""] * len(header))[: len(header)] for _, row in rows], object)
    fields = dict(zip(header, cells.reshape(-1, len(header)).T, strict=True))
    texts = fields[columns[0]]
    if columns[1:]:
        pairs = zip(texts, fields[columns[1]], strict=True)
        points = [f"POINT ({x} {y})".replace(",", ".") if x or y else "" for x, y in pairs]
        texts = np.array(points, object)
    with np.errstate(all="ignore"):
        geometries = shapely.force_2d(shapely.from_wkt(texts, on_invalid="ignore"))
    for index in np.flatnonzero(shapely.is_missing(geometries) & (texts != ""))[:1]:
        values = " and ".join(f"{name} is '{fields[name][index][:40]}'" for name in columns)
        expected = "two numbers" if columns[1:] else "WKT, such as POINT (10.5 53.2)"
        raise SpwoodError(f"{path}, line {rows[index][0]}: {values}; expected {expected}.")
    if degree_columns := _match_columns(header, _DEGREE_COLUMNS):
        coordinates = shapely.get_coordinates(geometries)
        is_in_degrees = degree_columns == columns or columns[0] == "wkt"
        is_overridden = crs and (parse_crs(crs).is_geographic or (np.abs(coordinates) > 360).any())
        crs = LONGITUDE_LATITUDE if is_in_degrees and not is_overridden else crs
    attributes = {name: values for name, values in fields.items() if name not in columns}
    line_numbers = np.array([line_number for line_number, _ in rows], int)
    return Layer(path, path.stem, crs, geometries, attributes, line_numbers)


def _iterate_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the header, which names coordinates, and each later row, with its line number."""
    file = io.StringIO(text, newline=None)
    for title_count, line in enumerate(itertools.islice(file, _MAX_TITLE_LINES)):
        separator = max(",;\t|", key=line.count)
        if _find_geometry_columns([name.strip('" \n') for name in line.split(separator)]):
            lines = itertools.chain([line], file)
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            yield from (
                (title_count + reader.line_num, cells)
                for row in reader
                if any(cells := _clean_cells(row))
            )
            return


def _clean_cells(row: list[str]) -> list[str]:
    """Strip spaces, and the apostrophe that `write_csv_table` puts before a formula."""
    return [cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") else cell.strip() for cell in row]


def _find_geometry_columns(header: Sequence[str]) -> list[str]:
    """Return the WKT column, else longitude and latitude, else x and y, else nothing."""
    choices = (_WKT_COLUMN,), _DEGREE_COLUMNS, _XY_COLUMNS
    return next(filter(None, (_match_columns(header, patterns) for patterns in choices)), [])


def _match_columns(header: Sequence[str], patterns: Iterable[re.Pattern[str]]) -> list[str]:
    names = [next((n for n in header if p.fullmatch(n.lower())), "") for p in patterns]
    return names if all(names) else []


def _write_table(layer: Layer) -> None:
    import shapely

    texts = shapely.to_wkt(layer.geometries, rounding_precision=DEGREE_DIGITS)
    centers = shapely.centroid(layer.geometries)
    columns = layer.fields | {
        "longitude": shapely.get_x(centers).round(DEGREE_DIGITS),
        "latitude": shapely.get_y(centers).round(DEGREE_DIGITS),
        "wkt": texts,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    cells = ([None if isinstance(v, float) and math.isnan(v) else v for v in row] for row in rows)
    write_csv_table(layer.path, list(columns), cells)


def _format_value(value: object) -> str:
    if isinstance(value, float):  # pyogrio reads integers as floats if any is null
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()
