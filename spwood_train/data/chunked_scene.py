"""A scene too large for memory, cached in square chunks that are computed when first read."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from spwood_data.images.reader import FULL_WINDOW, PixelWindow, clip_window
from spwood_train.runtime.array_cache import (
    has_cache_space,
    is_cached,
    load_or_compute,
    store_array,
)

CHUNK_SIZE = 512
# Mapped pages count as resident memory, and each mapping holds a file descriptor.
_MAX_OPEN_CHUNKS = 96
_MAX_STRIP_CHUNKS = 64  # computed together when the cache is filled


@dataclass(frozen=True)
class ChunkedScene:
    """A uint8 image that is sliced by rows and columns, like an array. A slice is a copy.

    Attributes:
        key: Its `repr` identifies all the inputs that determine the pixels.
        shape: Height, width and channel count.
        chunk_size: The side of a chunk, in pixels.
        compute_window: Returns the pixels of a window that lies inside `shape`.
    """

    key: object
    shape: tuple[int, ...]
    chunk_size: int
    compute_window: Callable[[PixelWindow], np.ndarray] = field(compare=False)

    def __getitem__(self, window: PixelWindow) -> np.ndarray:
        return self._assemble_chunks(window, _load_chunk)

    def compute_pixels(self) -> np.ndarray:
        """Return the whole scene, computed chunk by chunk without caching the chunks."""
        return self._assemble_chunks(FULL_WINDOW, ChunkedScene.compute_chunk)

    def compute_chunk(self, top: int, left: int, count: int = 1) -> np.ndarray:
        """Compute `count` horizontally adjacent chunks, starting at pixel (left, top)."""
        window = slice(top, top + self.chunk_size), slice(left, left + count * self.chunk_size)
        return self.compute_window(clip_window(window, self.shape))

    def fill_cache(self) -> bool:
        """Cache all chunks, and return whether the cache had space for them.

        Chunks are computed by row, since a striped file decodes its full width for any window.
        """
        size = self.chunk_size
        tops, lefts = (range(0, side, size) for side in self.shape[:2])
        strips = [
            (top, batch)
            for top in tops
            for batch in itertools.batched(lefts, _MAX_STRIP_CHUNKS, strict=False)
            if not all(is_cached(self.get_chunk_key(top, left)) for left in batch)
        ]
        missing_fraction = sum(len(batch) for _, batch in strips) / (len(tops) * len(lefts))
        if strips and not has_cache_space(int(missing_fraction * math.prod(self.shape))):
            return False
        for top, batch in strips:
            strip = self.compute_chunk(top, batch[0], len(batch))
            for left in batch:
                chunk = strip[:, left - batch[0] : left - batch[0] + size].copy()
                if not store_array(self.get_chunk_key(top, left), chunk):
                    return False
        return True

    def get_chunk_key(self, top: int, left: int) -> object:
        return self.key, self.chunk_size, top, left

    def _assemble_chunks(self, window: PixelWindow, get_chunk: Callable) -> np.ndarray:
        rows, columns = spans = clip_window(window, self.shape)
        pixels = np.empty([span.stop - span.start for span in spans] + [self.shape[2]], np.uint8)
        size = self.chunk_size
        starts = (range(span.start - span.start % size, span.stop, size) for span in spans)
        for top, left in itertools.product(*starts):
            y, x, chunk = max(top, rows.start), max(left, columns.start), get_chunk(self, top, left)
            crop = chunk[y - top : rows.stop - top, x - left : columns.stop - left]
            pixels[y - rows.start :, x - columns.start :][: crop.shape[0], : crop.shape[1]] = crop
        return pixels


@functools.lru_cache(maxsize=_MAX_OPEN_CHUNKS)
def _load_chunk(scene: ChunkedScene, top: int, left: int) -> np.ndarray:
    return load_or_compute(scene.get_chunk_key(top, left), lambda: scene.compute_chunk(top, left))
