"""Packing square crops of many sizes into tiles."""

from collections.abc import Sequence
from typing import NamedTuple

MIN_CELL_SIZE = 48


class Cell(NamedTuple):
    """A rectangle of a tile, in pixels."""

    tile_index: int
    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[int, slice, slice]:
        """The cell's index into a (tiles, H, W, ...) array."""
        tile_index, left, top, width, height = self
        return tile_index, slice(top, top + height), slice(left, left + width)


def pack_cells(
    crop_sizes: Sequence[int], tile_count: int, tile_size: int
) -> tuple[dict[int, Cell], list[Cell]]:
    """Assign each crop, largest first, to the smallest free cell that fits it.

    Returns:
        The cell of each crop that fits, by crop index, and the remaining free cells. Together they
        cover the tiles exactly: a strip narrower than `MIN_CELL_SIZE` joins the adjacent cell.
    """
    free_cells = [Cell(index, 0, 0, tile_size, tile_size) for index in range(tile_count)]
    cells = {}
    for index, size in sorted(enumerate(crop_sizes), key=lambda item: -item[1]):
        candidates = [cell for cell in free_cells if min(cell.width, cell.height) >= size]
        if not candidates:
            continue
        free = min(candidates, key=lambda cell: cell.width * cell.height)
        free_cells.remove(free)
        width, height = (
            size if side - size >= MIN_CELL_SIZE else side for side in (free.width, free.height)
        )
        cells[index] = free._replace(width=width, height=height)
        right = free._replace(left=free.left + width, width=free.width - width, height=height)
        below = free._replace(top=free.top + height, height=free.height - height)
        free_cells += [cell for cell in (right, below) if cell.width and cell.height]
    return cells, free_cells
