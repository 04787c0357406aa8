"""Recognizing an image by its pixels, whatever its name and file format."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spwood_data.images.normalization import expand_to_three_bands
from spwood_data.images.raster import load_if_small, read_overview
from spwood_data.images.reader import ImageReader

_MAX_STRIP_BYTES = 128 << 20
_GROUP_ROW_COUNT = 32  # converted and hashed at a time
_DIGEST_BYTES = 12  # in a fingerprint
_GRID_SIZE = 16  # a perceptual hash has one bit per cell
_HASH_WORDS = _GRID_SIZE**2 // 64
_MAX_THUMBNAIL_SIZE = 1024
_MAX_PERCEPTUAL_PIXELS = 1 << 28  # a larger scene is not worth decoding two more times
_MIN_CELL_CONTRAST = 0.5  # gray levels above its neighbors at which a cell's bit is set
_MIN_SET_BITS = 64  # with fewer, an image has too little texture to be recognized approximately
_MAX_HAMMING_DISTANCE = 10


def compute_pixel_digest(path: Path) -> bytes | None:
    """Decode every pixel in bounded memory, and hash the size and the visible bands.

    Returns:
        A digest that is equal for equal pixels in any format, or None for a blank image.

    Raises:
        SpwoodError: The file is damaged.
    """
    return _hash_pixels(ImageReader(path))


def compute_image_fingerprint(path: Path) -> str:
    """Return at most 89 characters that identify an image, for `match_fingerprints`.

    The pixel digest is followed by a perceptual hash if the image has enough texture and is not
    huge. A blank image gives an empty string.
    """
    reader = ImageReader(path)
    scene = load_if_small(reader)
    if not (digest := _hash_pixels(reader)):
        return ""
    if reader.shape[0] * reader.shape[1] > _MAX_PERCEPTUAL_PIXELS:
        return digest[:_DIGEST_BYTES].hex()
    thumbnail = read_overview(scene, min(1, _MAX_THUMBNAIL_SIZE / max(scene.shape)))
    bits = _compute_contrast_bits(thumbnail)
    perceptual = f":{np.packbits(bits).tobytes().hex()}" if bits.sum() >= _MIN_SET_BITS else ""
    return digest[:_DIGEST_BYTES].hex() + perceptual


def match_fingerprints(queries: Sequence[str], references: Sequence[str]) -> list[int | None]:
    """Return, for each of `queries`, the index in `references` of the same image, or None.

    Equal pixels always match, unless they are blank. So do most lossy or resized copies.
    """
    fields = [reference.partition(":") for reference in references]
    by_digest = {digest: index for index, (digest, _, _) in enumerate(fields) if digest}
    indices = [index for index, (_, _, perceptual) in enumerate(fields) if perceptual]
    hashes = _parse_hashes("".join(perceptual for _, _, perceptual in fields))
    first_words = np.ascontiguousarray(hashes[:, 0])

    def find_match(query: str) -> int | None:
        digest, _, perceptual = query.partition(":")
        if digest in by_digest or not perceptual:
            return by_digest.get(digest)
        (words,) = _parse_hashes(perceptual)
        (rows,) = np.nonzero(np.bitwise_count(first_words ^ words[0]) <= _MAX_HAMMING_DISTANCE)
        distances = np.bitwise_count(hashes[rows] ^ words).sum(1)
        if len(rows) and distances.min() <= _MAX_HAMMING_DISTANCE:
            return indices[rows[distances.argmin()]]
        return None

    return [find_match(query) for query in queries]


def _parse_hashes(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), np.uint64).reshape(-1, _HASH_WORDS)


def _hash_pixels(reader: ImageReader) -> bytes | None:
    digest, blank_pixel, is_blank = hashlib.sha1(repr(reader.shape).encode()), None, True
    for pixels in _iterate_row_groups(reader):
        if is_blank:  # compared as bytes, so that NaN equals NaN
            blank_pixel = blank_pixel or pixels[0, 0].tobytes()
            is_blank = pixels.tobytes() == blank_pixel * pixels[..., 0].size
        digest.update(pixels.data)
    return None if is_blank else digest.digest()


def _iterate_row_groups(reader: ImageReader) -> Iterator[np.ndarray]:
    """Yield the visible bands as contiguous (H, W, 3) parts, as float32 unless they are 8-bit."""
    height, width, _ = reader.shape
    block_height = reader.block_shape[0]
    limit = max(1, _MAX_STRIP_BYTES // (width * reader.pixel_bytes))
    step = min(limit, block_height * max(1, limit // 4 // block_height))
    dtype = np.uint8 if reader.dtype == np.uint8 else np.float32
    for top in range(0, height, step):
        strip = reader.read_bands((slice(top, top + step), slice(None)))
        visible = reader.select_visible_bands(strip)
        for start in range(0, len(visible), _GROUP_ROW_COUNT):
            with np.errstate(over="ignore", invalid="ignore"):
                rows = visible[start : start + _GROUP_ROW_COUNT].astype(dtype, copy=False)
                converted = expand_to_three_bands(rows)
            yield converted


def _compute_contrast_bits(pixels: np.ndarray) -> np.ndarray:
    """Mark the cells brighter than their neighbors: none in a flat area or a smooth gradient."""
    import cv2

    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    cells = cv2.resize(gray, (_GRID_SIZE + 2,) * 2, interpolation=cv2.INTER_AREA)
    return (cells - cv2.blur(cells, (3, 3)))[1:-1, 1:-1] > _MIN_CELL_CONTRAST
