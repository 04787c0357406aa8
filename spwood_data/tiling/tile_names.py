"""Parsing the scene, offset and scale from a tile's name."""

import re
from typing import NamedTuple

_TILE_NAME = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d+)___(\d+)")
_MAX_SCALE = 16  # in a tile's name, a greater number is a window size


class TileLocation(NamedTuple):
    """A tile's pixel p is the scene's pixel (p + (x, y)) / scale."""

    scene: str
    x: int = 0
    y: int = 0
    scale: float = 1.0


def parse_tile_name(name: str) -> TileLocation:
    """Parse `<scene>__<scale or size>__<x>___<y>`. Any other name is a whole scene."""
    match = _TILE_NAME.fullmatch(name)
    if not match:
        return TileLocation(name)
    factor = float(match[2])
    scale = factor if 0 < factor <= _MAX_SCALE else 1.0
    return TileLocation(match[1], int(match[3]), int(match[4]), scale)
