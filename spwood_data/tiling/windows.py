"""The sliding windows that cover a scene. The CLI reads the defaults, so NumPy is imported late."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

DEFAULT_TILE_SIZE, DEFAULT_TILE_GAP = 1024, 200  # pixels


def compute_windows(width: int, height: int, size: int, gap: int) -> np.ndarray:
    """Cover a scene with square windows. The last of each row or column is moved back inside.

    Args:
        width: The scene's width, in pixels.
        height: The scene's height, in pixels.
        size: A window's side, in pixels. Windows are clipped to a smaller scene.
        gap: The overlap of neighboring windows, in pixels; the stride is `size - gap`.

    Returns:
        (N, 4) left, top, right and bottom, column by column.
    """
    import numpy as np

    last_offsets = max(width - size, 0), max(height - size, 0)
    lefts, tops = ([*range(0, last, size - gap), last] for last in last_offsets)
    return np.array(
        [(x, y, min(x + size, width), min(y + size, height)) for x in lefts for y in tops]
    )
