"""`stats`: count each class in datasets and splits."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from spwood_data.analysis.statistics import (
    TOTAL_ROW_NAME,
    DatasetSummary,
    add_differences,
    add_tile_counts,
    summarize_dataset,
    summarize_split,
)
from spwood_data.analysis.tile_counts import TileCounter
from spwood_data.errors import SpwoodError
from spwood_data.loading.layer_options import get_layer_options, resolve_labels
from spwood_data.loading.reader import BoxTypeName
from spwood_data.storage.files import write_csv_table
from spwood_data.storage.manifest import (
    list_outputs,
    read_output_type,
    resolve_stored_path,
)
from spwood_data.storage.output_file import CSV_SIGNATURE, write_output_file
from spwood_data.structures.dataset import Dataset


class _Selection(NamedTuple):
    subset: Sequence[str] | None
    labels: str | None
    kind: BoxTypeName | None
    class_field: str | None = None
    crs: str | None = None


def stats(
    paths: Sequence[Path | str] | Path | str = ".",
    *,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    kind: BoxTypeName | None = None,
) -> list[DatasetSummary]:
    """Count each class in datasets and splits.

    A dataset is counted once for each choice of subsets and labels that its splits were drawn
    from, and those splits follow it. If there is a split, labels are also counted in tiles.

    Args:
        paths: Directories of datasets and splits. A dataset named alone includes its splits.
        subset: Count these subsets of each dataset first, whatever its splits were drawn from.
        labels: Likewise, chooses among label directories or files.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        kind: What rows of eight coordinates are, if every box is axis-aligned.
    """
    directories = [Path(paths)] if isinstance(paths, Path | str) else [*map(Path, paths)]
    if len(directories) == 1:
        directories += list_outputs(directories[0] / "splits", "split")
    splits = [summarize_split(path) for path in directories if read_output_type(path) == "split"]
    summarize_source = functools.cache(_summarize_selection)
    summaries: list[DatasetSummary] = []
    for directory in (path for path in directories if read_output_type(path) != "split"):
        splits_by_selection: dict[_Selection, list[DatasetSummary]] = {}
        for summary in splits:
            if _resolve_source(summary) == directory.resolve():
                splits_by_selection.setdefault(_get_selection(summary, kind), []).append(summary)
        if subset or labels or class_field or crs or not splits_by_selection:
            selection = _Selection(
                subset, resolve_labels(directory, labels), kind, class_field, crs
            )
            requested = _summarize_selection(directory, selection)
            selection = selection._replace(subset=tuple(requested.subset))
            summaries += [requested, *splits_by_selection.pop(selection, ())]
        for selection, members in splits_by_selection.items():
            source = summarize_source(directory.resolve(), selection)
            summaries += [replace(source, path=str(directory)), *members]
    summaries += [split for split in splits if not any(split is other for other in summaries)]

    def read_source(summary: DatasetSummary) -> Dataset:
        with contextlib.suppress(SpwoodError):  # a split is self-contained
            if summary.is_split:
                return summarize_source(
                    _resolve_source(summary), _get_selection(summary, kind)
                ).dataset
        return summary.dataset

    counter = TileCounter()
    for index, summary in enumerate(summaries if splits else ()):
        counts = counter.count_labels(summary.dataset, functools.partial(read_source, summary))
        summaries[index] = add_tile_counts(summary, counts)
    return add_differences(summaries)


def _resolve_source(split: DatasetSummary) -> Path:
    return resolve_stored_path(Path(split.path), split.manifest["source"])


def _get_selection(split: DatasetSummary, kind: BoxTypeName | None) -> _Selection:
    options = split.manifest["options"]
    layer_options = get_layer_options(options)
    return _Selection(tuple(split.subset), split.labels, kind or options["kind"], **layer_options)


def _summarize_selection(directory: Path, selection: _Selection) -> DatasetSummary:
    return summarize_dataset(directory, **selection._asdict())


def write_statistics_csv(
    summaries: Sequence[DatasetSummary], path: Path | str, *, force: bool = False
) -> None:
    """Write one row for each input and class. Ratios are fractions."""
    path_counts = Counter(summary.path for summary in summaries)
    rows = [
        {
            "input": summary.path + summary.qualifier * (path_counts[summary.path] > 1),
            "class": name,
            **counts.to_json(),
        }
        for summary in summaries
        for name, counts in [*summary.classes.items(), (TOTAL_ROW_NAME, summary.total)]
    ]
    with write_output_file(Path(path), CSV_SIGNATURE, force) as staging:
        write_csv_table(staging, list(rows[0]), (row.values() for row in rows))
