"""Encoding and decoding images in memory. TIFF, JPEG 2000 and VRT are read through GDAL instead."""

import contextlib
import struct
from pathlib import Path

import numpy as np
from isal import isal_zlib

from spwood_data.errors import SpwoodError

GDAL_DRIVERS = {  # by suffix, for every supported format, because a VRT may refer to any of them
    **{".tif": "GTiff", ".tiff": "GTiff", ".jp2": "JP2OpenJPEG", ".vrt": "VRT", ".bmp": "BMP"},
    **{".jfif": "JPEG", ".jpeg": "JPEG", ".jpg": "JPEG", ".png": "PNG", ".webp": "WEBP"},
}
PNG_COLOR_TYPES = {1: 0, 3: 2}  # by band count
_PNG_UP_FILTER = 2
_PNG_HEADER_SIZE, _PNG_ALPHA_COLOR_TYPES = 26, (4, 6)  # the header ends with the color type
_EXIF_ORIENTATION = 0x0112


def create_decoding_error(path: Path) -> SpwoodError:
    """Return the error for an image that no decoder accepts."""
    return SpwoodError(
        f"Cannot decode image {path}: the file is truncated or its format is unsupported. "
        "Replace it or remove it."
    )


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """Return the stored width and height, and the EXIF orientation from 1 to 8."""
    from PIL import Image

    # `Image.open` refuses real scenes unless a process-wide limit is lifted; its plugins do not.
    with contextlib.suppress(OSError, SyntaxError, ValueError), path.open("rb") as file:
        prefix = file.read(16)
        for register_plugins in (Image.preinit, Image.init):
            register_plugins()
            for open_format, accepts in list(Image.OPEN.values()):
                with contextlib.suppress(IndexError, struct.error):  # a truncated header
                    if accepts and accepts(prefix) is True:
                        file.seek(0)
                        image = open_format(file, str(path))
                        # For a PNG, getexif would decode every pixel in search of a late block.
                        tag = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION)
                        return image.size, int(tag) if tag and tag in range(1, 9) else 1
    raise create_decoding_error(path)


def read_bit_depth(path: Path) -> int | None:
    """Return the bits per sample of a PNG, JPEG, BMP or WebP file, or None for other content."""
    with path.open("rb") as file:
        header = file.read(_PNG_HEADER_SIZE)
    if header.startswith(b"\x89PNG"):
        return header[-2]
    return 8 if header.startswith((b"\xff\xd8", b"BM", b"RIFF")) else None


def has_alpha_band(path: Path) -> bool:
    """Return whether the file is a PNG with an alpha band."""
    with path.open("rb") as file:
        header = file.read(_PNG_HEADER_SIZE)
    return header.startswith(b"\x89PNG") and header[-1] in _PNG_ALPHA_COLOR_TYPES


def decode_image(path: Path, *, read_alpha: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode a file at its own bit depth, and apply its EXIF orientation.

    Returns:
        (H, W, 1) gray or (H, W, 3) RGB values; and with `read_alpha`, the (H, W) alpha band of a
        PNG that has one.
    """
    import cv2

    content = np.fromfile(path, np.uint8)
    try:
        # Unlike imread, imdecode refuses a truncated JPEG rather than fill it with gray.
        pixels = cv2.imdecode(content, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error as error:
        raise create_decoding_error(path) from error
    if pixels is None:
        raise create_decoding_error(path)
    alpha = None
    # IMREAD_UNCHANGED, the only mode that keeps alpha, does not apply the EXIF orientation.
    if read_alpha and has_alpha_band(path) and read_header(path)[1] == 1:
        alpha = np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED))[..., -1].copy()
    if pixels.ndim == 2:
        return pixels[..., None], alpha
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels), alpha


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode (H, W, 1 or 3) uint8 or uint16 values.

    Encoding is most of the cost of tiling, and no PNG library deflates as fast as ISA-L.
    """
    height, width, band_count = pixels.shape
    rows = pixels.astype(pixels.dtype.newbyteorder(">"), copy=False).reshape(height, -1)
    rows = (rows if rows.strides[1] == rows.itemsize else rows.copy()).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _PNG_UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], filtered[1:, 1:])
    header = struct.pack(">2I2B3x", width, height, 8 * pixels.itemsize, PNG_COLOR_TYPES[band_count])
    data, chunks = isal_zlib.compress(filtered.data, 1), [b"\x89PNG\r\n\x1a\n"]
    for tag, body in ((b"IHDR", header), (b"IDAT", data), (b"IEND", b"")):
        checksum = isal_zlib.crc32(body, isal_zlib.crc32(tag))
        chunks += [struct.pack(">I", len(body)), tag, body, struct.pack(">I", checksum)]
    return b"".join(chunks)


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode (H, W, 3) RGB bytes in the format of `suffix`, such as `.jpg`."""
    import cv2

    return cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write (H, W, 3) RGB bytes in the format of the path's suffix."""
    path.write_bytes(encode_image(pixels, path.suffix))
