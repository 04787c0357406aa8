"""Recognizing, opening and copying image files, with their mask files and VRT sources."""

import contextlib
import os
import shutil
import threading
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.images.codecs import GDAL_DRIVERS, create_decoding_error
from spwood_data.images.vrt import build_safe_vrt, is_vrt, iterate_vrt_sources, parse_vrt

IMAGE_SUFFIXES = frozenset(GDAL_DRIVERS)
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    """
    .3fr .arw .avif .bil .bip .bsq .cr2 .cr3 .dng .ecw .exr .fits .gif .gtif .gtiff .hdf .heic .heif
    .iiq .img .j2c .j2k .jpe .jpf .jpx .jxl .mpo .mrf .nef .nitf .nsif .ntf .orf .pbm .pgm .pix .pnm
    .ppm .psd .raf .raw .rw2 .sid .tga
    """.split()  # noqa: SIM905
)
_WINDOWED_SUFFIXES = (".tif", ".tiff", ".jp2", ".vrt")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WARNING_FILTER_LOCK = threading.Lock()


def is_gdal_raster(path: Path) -> bool:
    """Return whether GDAL reads this file, by window: TIFF, JPEG 2000 or VRT."""
    return path.suffix.lower() in _WINDOWED_SUFFIXES


@contextlib.contextmanager
def open_gdal_raster(path: Path) -> Generator[Any]:
    """Open a rasterio dataset. A GDAL error inside the block is raised as `SpwoodError`."""
    import rasterio

    driver = GDAL_DRIVERS[path.suffix.lower()]
    if driver == "VRT":
        # Sidecar files of the sources could name any driver, so GDAL is told that there are none.
        source, sidecars = build_safe_vrt(path, path.stat().st_mtime_ns), "EMPTY_DIR"
    else:
        _find_mask_file(path)
        source, sidecars = str(path.absolute()), "TRUE"  # probe by name, without a listing
    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=sidecars, GDAL_VRT_ENABLE_PYTHON="NO"):
            with ignore_georeferencing_warning():
                dataset = rasterio.DatasetReader(source, driver=driver)
            with dataset:
                yield dataset
    except rasterio.errors.RasterioError as error:
        raise create_decoding_error(path) from error


@contextlib.contextmanager
def ignore_georeferencing_warning() -> Generator[None]:
    """Silence rasterio's warning about a missing transform, and restore the filters afterwards."""
    from rasterio.errors import NotGeoreferencedWarning

    # Without the lock, overlapping blocks in two threads would restore each other's filters.
    with (
        _WARNING_FILTER_LOCK,
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
    ):
        yield


def list_vrt_sources(path: Path) -> list[Path]:
    """Return the resolved paths of all files that a VRT reads, also through nested VRTs.

    Returns an empty list for any other image. Raises `SpwoodError` for an unsupported VRT.
    """
    return list(dict.fromkeys(iterate_vrt_sources(path)))


def find_sidecar_files(path: Path) -> list[Path]:
    """Return an image's world file, `.aux.xml` file and `.prj` file, as far as they exist."""
    extension = path.suffix[1:].lower()
    suffixes = (f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld", ".prj")
    # Plain strings, because this runs for every image of a dataset.
    stem = str(path).removesuffix(path.suffix)
    candidates = [(stem + suffix, stem + suffix.upper()) for suffix in suffixes]
    files = (next(filter(os.path.isfile, c), None) for c in [*candidates, (f"{path}.aux.xml",)])
    return [Path(name) for name in files if name]


def copy_image(source: Path, target: Path, *, link: bool = False) -> None:
    """Copy an image, with its sidecar files, so that `target` has the same pixels and location.

    Args:
        source: The image. A VRT is rewritten to name its sources by absolute path.
        target: A path in an existing directory.
        link: Make a hard link instead where the file system allows it.
    """
    if is_vrt(source):
        from lxml import etree

        target.write_bytes(etree.tostring(parse_vrt(source), encoding="utf-8"))
        return
    if is_gdal_raster(source) and (mask := _find_mask_file(source)):
        shutil.copyfile(mask, f"{target}.msk")
    for sidecar in find_sidecar_files(source):
        shutil.copyfile(sidecar, target.with_name(target.stem + sidecar.name[len(source.stem) :]))
    if link:
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def _find_mask_file(path: Path) -> Path | None:
    """Return the `.msk` sidecar. GDAL would open it with any driver, so it must be a TIFF."""
    masks = [mask for suffix in (".msk", ".MSK") if (mask := Path(f"{path}{suffix}")).is_file()]
    for mask in masks:
        with mask.open("rb") as file:
            if file.read(4) not in _TIFF_SIGNATURES:
                raise SpwoodError(f"The mask file {mask} is not a TIFF. Replace it or remove it.")
    return masks[0] if masks else None
