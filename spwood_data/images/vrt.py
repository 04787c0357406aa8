"""Validating GDAL's virtual rasters, so that they read local image files only.

A VRT is XML that can name URLs, other drivers and Python code. GDAL never gets the user's file,
only a copy that passed an allowlist and in which each source is tied to one local file's driver.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.images.codecs import GDAL_DRIVERS, create_decoding_error

# GDAL ignores case in XML, and takes an attribute in place of an element.
_ALLOWED_NAMES = frozenset(
    """
    VRTDataset rasterXSize rasterYSize SRS dataAxisToSRSAxisMapping coordinateEpoch GeoTransform
    GCPList Projection GCP Id Info Pixel Line X Y Z GCPZ MaskBand VRTRasterBand dataType band
    blockXSize blockYSize Description ColorInterp NoDataValue HideNoDataValue Offset Scale UnitType
    ColorTable Entry c1 c2 c3 c4 SimpleSource ComplexSource AveragedSource name resampling
    SourceFilename relativeToVRT shared SourceBand SourceProperties SrcRect DstRect xOff yOff xSize
    ySize NODATA UseMaskBand ScaleOffset ScaleRatio LUT ColorTableComponent Exponent SrcMin SrcMax
    DstMin DstMax Clip
    """.lower().split()
)
_UNUSED_TAGS = "Metadata Histograms CategoryNames GDALRasterAttributeTable Overview OverviewList"
_MAX_DEPTH = 4


def is_vrt(path: Path) -> bool:
    return path.suffix.lower() == ".vrt"


def parse_vrt(path: Path, depth: int = 0) -> Any:
    """Return the validated root element, in which each source has its absolute path."""
    from lxml import etree

    def create_error(reason: str) -> SpwoodError:
        return SpwoodError(
            f"Cannot read {path}: {reason}. A VRT may only combine local image files. Correct it, "
            "or convert it to a TIFF with gdal_translate."
        )

    if depth > _MAX_DEPTH:
        raise create_error(f"VRTs refer to each other more than {_MAX_DEPTH} levels deep")
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(path.read_bytes(), parser)
    except etree.XMLSyntaxError as error:
        raise create_decoding_error(path) from error
    if root.tag != "VRTDataset":
        raise create_decoding_error(path)
    etree.strip_elements(root, *_UNUSED_TAGS.split())
    for element in root.iter():
        if element.get("subClass") == "VRTSourcedRasterBand":  # the default
            del element.attrib["subClass"]
        for name in (str(element.tag), *element.attrib):
            is_source = name.lower() == "sourcefilename"
            if name.lower() not in _ALLOWED_NAMES or (is_source and name != "SourceFilename"):
                raise create_error(f"'{element.get(name, name)}' is not supported")
        if "SourceFilename" in element.attrib:
            raise create_error("SourceFilename must be an element")
    for element in root.iter("SourceFilename"):
        # Without relativeToVRT, GDAL would resolve against a working directory that is unknown.
        name = element.text or ""
        source = path.resolve().parent / name
        if name.startswith(("/vsi", "//", "\\\\")) or not source.is_file():
            raise create_error(f"its source '{name}' is not a local file")
        if source.suffix.lower() not in GDAL_DRIVERS or {"?", "<"} & set(str(source)):
            raise create_error(f"the type or the name of its source '{name}' is not supported")
        element.clear(keep_tail=True)
        element.text = str(source.parent.resolve() / source.name)
        element.set("relativeToVRT", "0")
    return root


def iterate_vrt_sources(path: Path, depth: int = 0) -> Iterator[Path]:
    """Yield the resolved path of each source, recursively. Yield nothing for another format."""
    if is_vrt(path):
        names = dict.fromkeys(e.text for e in parse_vrt(path, depth).iter("SourceFilename"))
        for source in map(Path, names):
            yield source.resolve()
            yield from iterate_vrt_sources(source, depth + 1)


@functools.lru_cache(maxsize=16)
def build_safe_vrt(path: Path, modification_time: int, depth: int = 0) -> str:
    """Return the XML for GDAL to open. `modification_time` only invalidates the cache."""
    from lxml import etree

    root = parse_vrt(path, depth)
    for element in root.iter("SourceFilename"):
        source = Path(element.text)
        if is_vrt(source):
            element.text = build_safe_vrt(source, source.stat().st_mtime_ns, depth + 1)
        else:
            element.text = f"vrt://{source}?if={GDAL_DRIVERS[source.suffix.lower()]}&ovr=NONE"
    return str(etree.tostring(root, encoding="unicode"))
