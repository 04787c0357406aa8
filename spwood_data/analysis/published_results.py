"""The mAP figures of the SPWOOD paper's Tables 1 to 9, in percent and as printed there."""

from collections.abc import Iterable
from typing import NamedTuple

from spwood_data.analysis.run_comparison import Estimate, ResultCell
from spwood_data.errors import SpwoodError

_DOTA = "DOTA-v1.0 test"
_GRID = ("10-10", "10-20", "20-10", "20-20", "30-10", "30-20")


class _PublishedTable(NamedTuple):
    dataset: str
    ratios: tuple[str, ...]
    rows: list[tuple[str, str, list[float]]]  # method, annotations if stated, and mAP by ratio


# The paper lists two variants of RSST. Its Tables 8 and 9 give 49.5 where Table 1 gives 48.5.
_TABLES = {
    1: _PublishedTable(
        _DOTA,
        _GRID,
        [
            ("H2RBox-v2", "HBox", [30.6, 30.8, 38.5, 42.7, 43.9, 49.2]),
            ("Point2RBox-v2", "Point", [9.4, 9.8, 14.2, 23.1, 15.1, 27.0]),
            ("MCL", "RBox", [31.7, 39.0, 37.6, 44.5, 43.5, 47.8]),
            ("PWOOD", "RBox", [38.0, 46.2, 46.2, 51.9, 48.7, 55.2]),
            ("PWOOD", "HBox", [33.9, 43.8, 42.4, 47.6, 44.8, 50.7]),
            ("PWOOD", "Point", [17.0, 24.7, 22.4, 28.6, 23.1, 33.8]),
            ("S2Teacher", "RBox", [36.8, 44.0, 45.3, 50.2, 52.3, 55.5]),
            ("RSST (first row)", "RBox", [43.4, 47.2, 42.5, 52.3, 53.0, 56.6]),
            ("RSST (second row)", "RBox", [42.4, 45.5, 41.7, 51.0, 53.2, 56.5]),
            ("SPWOOD", "RBox", [48.5, 54.0, 54.9, 57.8, 54.9, 60.3]),
            ("SPWOOD", "HBox", [45.5, 51.9, 52.2, 54.0, 53.1, 56.5]),
            ("SPWOOD", "Point", [27.3, 36.8, 33.3, 38.7, 35.8, 41.8]),
            ("SPWOOD", "R:H:P=1:1:1", [42.4, 48.2, 46.1, 53.0, 50.8, 54.8]),
        ],
    ),
    2: _PublishedTable(
        "DOTA-v1.5 test",
        _GRID,
        [
            ("MCL", "RBox", [25.9, 33.9, 33.2, 40.2, 38.2, 42.9]),
            ("PWOOD", "RBox", [33.9, 38.1, 40.9, 45.9, 45.1, 49.2]),
            ("S2Teacher", "RBox", [33.8, 37.2, 41.1, 45.7, 45.7, 46.2]),
            ("RSST (first row)", "RBox", [37.1, 40.8, 42.3, 46.9, 45.3, 48.0]),
            ("RSST (second row)", "RBox", [36.2, 35.8, 42.3, 46.0, 45.7, 49.8]),
            ("SPWOOD", "RBox", [43.2, 47.9, 49.0, 52.1, 51.3, 53.1]),
        ],
    ),
    3: _PublishedTable(
        "DIOR test",
        ("10-20", "20-20", "30-20"),
        [
            ("MCL", "RBox", [30.8, 33.1, 35.8]),
            ("PWOOD", "RBox", [31.0, 36.8, 39.1]),
            ("S2Teacher", "RBox", [36.1, 42.6, 45.1]),
            ("RSST (first row)", "RBox", [40.7, 44.8, 46.1]),
            ("RSST (second row)", "RBox", [38.8, 43.2, 45.7]),
            ("SPWOOD", "RBox", [44.1, 45.7, 46.3]),
        ],
    ),
    4: _PublishedTable(
        _DOTA,
        ("20-20",),
        [
            ("SPWOOD", "R:H:P=1:1:1", [53.0]),
            ("SPWOOD", "R:H:P=1:1:0", [56.3]),
            ("SPWOOD", "R:H:P=1:0:1", [52.3]),
            ("SPWOOD", "R:H:P=0:1:1", [47.6]),
            ("SPWOOD", "R:H:P=0:1:4", [41.2]),
        ],
    ),
    5: _PublishedTable(
        _DOTA,
        ("20-20",),
        [
            ("SPWOOD, weight 0.4", "", [57.8]),
            ("SPWOOD, weight 0.3", "", [57.5]),
            ("SPWOOD, weight 0.2", "", [60.6]),
            ("SPWOOD, weight 0.1", "", [58.0]),
        ],
    ),
    6: _PublishedTable(
        _DOTA, ("20-20",), [("SPWOOD with SAL", "", [47.6]), ("SPWOOD without SAL", "", [42.0])]
    ),
    7: _PublishedTable(
        _DOTA,
        ("20-50",),
        [
            ("MCL", "RBox", [53.2]),
            ("PWOOD", "RBox", [59.8]),
            ("S2Teacher", "RBox", [56.5]),
            ("RSST (first row)", "RBox", [56.1]),
            ("RSST (second row)", "RBox", [55.1]),
            ("SPWOOD", "RBox", [63.0]),
        ],
    ),
    8: _PublishedTable(
        _DOTA,
        _GRID[:4],
        [
            ("SPWOOD with CPF", "", [44.4, 53.0, 51.9, 57.1]),
            ("SPWOOD with MPF", "", [49.5, 54.0, 54.9, 57.8]),
        ],
    ),
    9: _PublishedTable(
        _DOTA,
        _GRID,
        [
            ("SPWOOD, Overall", "", [41.7, 49.1, 47.9, 57.2, 52.3, 57.5]),
            ("SPWOOD, Single", "", [49.5, 54.0, 54.9, 57.8, 54.9, 60.3]),
        ],
    ),
}


def list_published_results(table_numbers: Iterable[int]) -> list[ResultCell]:
    """Return the cells of the paper's tables with these numbers."""
    cells = []
    for number in dict.fromkeys(table_numbers):
        if number not in _TABLES:
            raise SpwoodError(f"`published` lists tables from 1 to {max(_TABLES)}, not {number}.")
        dataset, ratios, rows = _TABLES[number]
        source = f"SPWOOD paper, Table {number}"
        for method, annotations, percents in rows:
            for ratio, percent in zip(ratios, percents, strict=True):
                scores = {"mAP": Estimate(round(percent / 100, 3))}
                names = dataset, "as published", method, annotations, ratio
                cells.append(ResultCell(*names, scores, source))
    return cells
