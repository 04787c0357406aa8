"""Per-class counts of a dataset and its splits, side by side, like the paper's Table 10."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from spwood_data.analysis.tile_counts import TileCounts
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import LayerOptions
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.reader import (
    BoxTypeName,
    declare_box_type,
    get_checked_dataset,
    is_split,
    read_dataset,
)
from spwood_data.loading.split_reader import read_split
from spwood_data.storage.manifest import Manifest, read_manifest, read_output_type
from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset

TOTAL_ROW_NAME = "all classes"


@dataclass(frozen=True)
class InstanceCounts:
    """The object counts of one class, or of all. A dataset is its own source and keeps all."""

    source: int
    in_labeled_scenes: int
    kept: int
    ratio: float | None  # kept / in_labeled_scenes: the achieved sparse ratio
    drift: float  # the class's fraction of the kept objects minus its fraction of the source
    difference: float | None  # kept / the first split's kept - 1
    in_tiles: int | None = None  # kept labels after tiling; counted only if there is a split

    def to_json(self) -> dict[str, Any]:
        """Return the keys of `--json`, which are also the CSV's columns, in their order."""
        return {
            "source": self.source,
            "in_labelled_scenes": self.in_labeled_scenes,
            "kept": self.kept,
            "ratio": self.ratio,
            "drift": self.drift,
            "difference": self.difference,
            "in_tiles": self.in_tiles,
        }


@dataclass(frozen=True)
class DatasetSummary:
    """The counts of one dataset or split, as `stats` reports them."""

    path: str
    is_split: bool
    subset: list[str]  # of the dataset: those counted, or those that the split was drawn from
    labels: str | None  # which of the dataset's label sources
    image_count: int
    labeled_image_count: int
    annotation_counts: dict[str, int]
    degenerate_count: int  # boxes without area
    missing_image_count: int
    classes: dict[str, InstanceCounts]
    total: InstanceCounts  # its drift is the total variation distance between the two distributions
    dataset: Dataset = field(repr=False, compare=False)
    manifest: Manifest = field(repr=False, compare=False)  # of a split; else empty
    assumed_size_count: int = 0  # scenes whose size had to be assumed for `in_tiles`

    @property
    def qualifier(self) -> str:
        """The subsets and labels of a dataset, such as ` (train+val, v1.5)`; empty for a split."""
        items = ["+".join(name for name in self.subset if name != DEFAULT_SUBSET), self.labels]
        return f" ({', '.join(filter(None, items))})" if any(items) and not self.is_split else ""

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "is_split": self.is_split,
            "subset": self.subset,
            "labels": self.labels,
            "images": self.image_count,
            "labelled_images": self.labeled_image_count,
            "kinds": self.annotation_counts,
            "degenerate": self.degenerate_count,
            "labels_without_image": self.missing_image_count,
            "assumed_sizes": self.assumed_size_count,
            "classes": {name: counts.to_json() for name, counts in self.classes.items()},
            "total": self.total.to_json(),
        }


def summarize_dataset(
    directory: Path,
    subset: Sequence[str] | None,
    labels: str | None,
    kind: BoxTypeName | None,
    **layer_options: Unpack[LayerOptions],
) -> DatasetSummary:
    """Count the objects of a dataset. The other arguments are those of `read_dataset`."""
    if read_output_type(directory) == "run":
        read_manifest(directory, "split")  # raises, naming what the directory is
    if is_split(directory):  # suggestions
        dataset = read_dataset(directory, subset=subset, labels=labels, kind=kind, **layer_options)
        return _create_summary(directory, dataset, [DEFAULT_SUBSET], labels, {})
    inventory = build_inventory(directory, labels, **layer_options)
    subsets = inventory.select_subsets(subset)
    result = parse_subsets(inventory, subsets, counts_only=True)
    dataset = declare_box_type(get_checked_dataset(result), kind)
    return _create_summary(directory, dataset, subsets, labels, {})


def summarize_split(directory: Path) -> DatasetSummary:
    """Count the objects of a split, beside the source's counts from its manifest."""
    manifest = read_manifest(directory)
    subsets, labels = manifest["options"]["subset"], manifest["options"]["labels"]
    return _create_summary(directory, read_split(directory), subsets, labels, manifest)


def _create_summary(
    directory: Path,
    dataset: Dataset,
    subsets: list[str],
    labels: str | None,
    manifest: Manifest,
) -> DatasetSummary:
    kept = source = labeled = dataset.count_classes()
    if split_counts := manifest.get("counts"):
        source, labeled = split_counts["source"], split_counts["in_labelled_scenes"]
    kept_total, source_total = sum(kept.values()), sum(source.values())
    classes = {
        name: _create_counts(
            source.get(name, 0),
            labeled.get(name, 0),
            count,
            count / max(kept_total, 1) - source.get(name, 0) / max(source_total, 1),
        )
        for name, count in kept.items()
    }
    drift = sum(abs(counts.drift) for counts in classes.values()) / 2
    return DatasetSummary(
        str(directory),
        bool(manifest),
        subsets,
        labels,
        len(dataset.names),
        int(dataset.is_labeled.sum()),
        dataset.count_annotation_types(),
        int(dataset.objects.is_degenerate.sum()),
        dataset.paths.count(None),
        classes,
        _create_counts(source_total, sum(labeled.values()), kept_total, drift),
        dataset,
        manifest,
    )


def _create_counts(source: int, labeled: int, kept: int, drift: float) -> InstanceCounts:
    return InstanceCounts(source, labeled, kept, kept / labeled if labeled else None, drift, None)


def add_tile_counts(summary: DatasetSummary, counts: TileCounts) -> DatasetSummary:
    """Return `summary` with its counts after tiling."""
    classes = {n: replace(c, in_tiles=counts.classes[n]) for n, c in summary.classes.items()}
    total = replace(summary.total, in_tiles=sum(counts.classes.values()))
    assumed_count = counts.assumed_size_count
    return replace(summary, classes=classes, total=total, assumed_size_count=assumed_count)


def compute_relative_difference(count: int, baseline_count: int) -> float | None:
    return count / baseline_count - 1 if baseline_count else None


def pair_sampling_methods(
    summaries: Sequence[DatasetSummary],
) -> list[tuple[DatasetSummary, DatasetSummary]]:
    """Return each Single split with the Overall split that differs from it only in its method."""
    groups: dict[str, dict[str, DatasetSummary]] = defaultdict(dict)
    for summary in (summary for summary in summaries if summary.is_split):
        manifest, options = summary.manifest, summary.manifest["options"]
        weakening = manifest.get("weakened", {}) | {"from": None}
        key = options | {"method": None}, weakening, manifest["seed"], manifest["source_hash"]
        groups[json.dumps(key, sort_keys=True)].setdefault(options["method"], summary)
    return [(group["single"], group["overall"]) for group in groups.values() if len(group) > 1]


def add_differences(summaries: Sequence[DatasetSummary]) -> list[DatasetSummary]:
    """Compare each split with the first one that was drawn from the same subsets and labels."""

    def add_difference(counts: InstanceCounts, baseline_count: int) -> InstanceCounts:
        return replace(counts, difference=compute_relative_difference(counts.kept, baseline_count))

    baselines: dict[object, DatasetSummary] = {}
    results = []
    for summary in summaries:
        key = summary.is_split, *summary.subset, summary.labels
        baseline = baselines.setdefault(key, summary)
        if summary.is_split and baseline is not summary:
            kept = {compute_class_key(n): counts.kept for n, counts in baseline.classes.items()}
            classes = {
                name: add_difference(counts, kept.get(compute_class_key(name), 0))
                for name, counts in summary.classes.items()
            }
            total = add_difference(summary.total, baseline.total.kept)
            summary = replace(summary, classes=classes, total=total)
        results.append(summary)
    return results
