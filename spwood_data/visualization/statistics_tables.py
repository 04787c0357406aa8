"""The tables of `stats`: a few inputs side by side, and a grid of splits with a row for each."""

from collections.abc import Sequence
from pathlib import Path

from spwood_data.analysis.statistics import (
    TOTAL_ROW_NAME,
    DatasetSummary,
    InstanceCounts,
    compute_relative_difference,
    pair_sampling_methods,
)
from spwood_data.formatting import format_count
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE
from spwood_data.visualization.tables import Table, format_annotation_counts

_MAX_SPLITS_SIDE_BY_SIDE = 3
_COUNT_TITLES = {"kept": "Labels kept in scenes", "in_tiles": "Labels kept in tiles"}


def describe_inputs(summaries: Sequence[DatasetSummary]) -> list[str]:
    """Return a line for each input. The splits of a grid are described by its table instead."""
    lines = []
    for number, summary in enumerate(summaries, 1):
        clauses = [
            f"{summary.labeled_image_count:,} of {format_count(summary.image_count, 'image')} "
            f"labelled, {format_annotation_counts(summary.annotation_counts)}"
        ]
        if summary.degenerate_count:
            clauses.append(f"{format_count(summary.degenerate_count, 'box')} without area")
        if summary.missing_image_count:
            clauses.append(f"{format_count(summary.missing_image_count, 'image')} without a file")
        if not (summary.is_split and _is_grid(summaries)):
            lines.append(f"[{number}] {_format_name(summary)}: {', '.join(clauses)}")
    return lines


def build_statistics_tables(summaries: Sequence[DatasetSummary]) -> dict[str, Table]:
    """Return the tables by title. The first has the counts of every input."""
    is_grid = _is_grid(summaries)
    tables = {"Counts": (_build_input_rows if is_grid else _build_input_columns)(summaries)}
    if is_grid or pair_sampling_methods(summaries):
        for key, title in _COUNT_TITLES.items():
            tables[title] = _build_class_table(summaries, key)
    return tables


def build_statistics_legend(summaries: Sequence[DatasetSummary]) -> list[str]:
    split_count = sum(summary.is_split for summary in summaries)
    if not split_count:
        return []
    lines = [
        "ratio: kept labels divided by the objects in labelled scenes",
        "drift: change in the class's fraction of all labels, in percentage points",
        f"in tiles: the same labels in {DEFAULT_TILE_SIZE} px tiles that overlap by "
        f"{DEFAULT_TILE_GAP} px, as the paper counts them; a label counts once in every tile that "
        "holds 70% of it",
    ]
    if _is_grid(summaries):
        lines[1] = "drift: total variation distance from the source's class fractions, in points"
    elif split_count > 1:
        lines.insert(2, "diff: change in kept labels, relative to the first split")
    if pair_sampling_methods(summaries):
        lines.append("difference: Single relative to Overall, as in the paper's Table 10")
    if count := max(summary.assumed_size_count for summary in summaries):
        lines.append(
            f"Tile counts are estimates: the size of {format_count(count, 'scene')} is unknown, so "
            "each is assumed to end at its source's outermost label."
        )
    return lines


def _is_grid(summaries: Sequence[DatasetSummary]) -> bool:
    return sum(summary.is_split for summary in summaries) > _MAX_SPLITS_SIDE_BY_SIDE


def _list_classes(summaries: Sequence[DatasetSummary]) -> list[str]:
    return list(dict.fromkeys(name for summary in summaries for name in summary.classes))


def _format_name(summary: DatasetSummary) -> str:
    return Path(summary.path).resolve().name + summary.qualifier


def _build_input_columns(summaries: Sequence[DatasetSummary]) -> Table:
    classes = _list_classes(summaries)
    header, columns = ["class"], [[*classes, TOTAL_ROW_NAME]]
    for number, summary in enumerate(summaries, 1):
        counts = [*map(summary.classes.get, classes), summary.total]
        cells = [_format_cells(row, row is summary.total) if row else {} for row in counts]
        titles = ["objects"]
        if summary.is_split:
            titles = ["source"] * (number == 1) + ["kept", "ratio", "drift"]
            titles += ["diff"] * (summary.total.difference is not None) + ["in tiles"]
        for title in titles:
            header.append(f"[{number}]\n{title}")
            columns.append([row.get(title, "-") for row in cells])
    return Table(header, list(zip(*columns, strict=True)))


def _build_input_rows(summaries: Sequence[DatasetSummary]) -> Table:
    titles, rows = ["kept", "ratio", "drift", "in tiles"], []
    for number, summary in enumerate(summaries, 1):
        cells = _format_cells(summary.total, is_total=True)
        name, image_count = f"[{number}] {_format_name(summary)}", summary.labeled_image_count
        rows.append([name, f"{image_count:,}", *(cells[title] for title in titles)])
    return Table(["input", "labelled\nimages", *titles], rows, has_total=False)


def _build_class_table(summaries: Sequence[DatasetSummary], key: str) -> Table:
    """Return the paper's Table 10 for the `InstanceCounts` field `key`: a column for each class."""
    summaries = _drop_weakened_copies(summaries)
    classes, pairs = _list_classes(summaries), pair_sampling_methods(summaries)
    rows: list[list[str]] = []
    overall_by_single = {single.path: overall for single, overall in pairs}
    paired_paths = {overall.path for _, overall in pairs}

    def add_row(summary: DatasetSummary) -> list[int]:
        counts = [summary.total, *map(summary.classes.get, classes)]
        values = [getattr(count, key) if count else 0 for count in counts]
        rows.append([_format_name(summary), *(f"{value:,}" for value in values)])
        return values

    for summary in summaries:
        if summary.path in paired_paths:
            continue
        values = add_row(summary)
        if overall := overall_by_single.get(summary.path):
            differences = map(compute_relative_difference, values, add_row(overall), strict=True)
            rows.append(["  difference", *map(_format_difference, differences)])
    header = [name.replace("-", "-\n").replace(" ", "\n") for name in (TOTAL_ROW_NAME, *classes)]
    return Table(["input", *header], rows, has_total=False)


def _drop_weakened_copies(summaries: Sequence[DatasetSummary]) -> list[DatasetSummary]:
    """Leave out each weakened split whose original is listed, since they keep the same objects."""
    originals = {(Path(summary.path).resolve().name, summary.total.kept) for summary in summaries}
    return [
        summary
        for summary in summaries
        if (summary.manifest.get("weakened", {}).get("from"), summary.total.kept) not in originals
    ]


def _format_difference(difference: float | None) -> str:
    return "-" if difference is None else f"{difference:+.0%}"


def _format_cells(counts: InstanceCounts, is_total: bool) -> dict[str, str]:
    return {
        "objects": f"{counts.kept:,}",
        "source": f"{counts.source:,}",
        "kept": f"{counts.kept:,}",
        "ratio": "-" if counts.ratio is None else f"{counts.ratio:.1%}",
        "drift": f"{100 * counts.drift:{'' if is_total else '+'}.1f}",
        "diff": _format_difference(counts.difference),
        "in tiles": "-" if counts.in_tiles is None else f"{counts.in_tiles:,}",
    }
