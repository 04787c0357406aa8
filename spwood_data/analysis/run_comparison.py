"""Grouping the scores of runs that differ only in their seeds."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spwood_data.formatting import format_list

_SCORE_KEYS = ("mAP", "mAP75", "mAP50_95")


@dataclass(frozen=True)
class RunRecord:
    """One run's scores, and everything that distinguishes it from other runs."""

    path: Path
    dataset: str  # the name of the ground truth
    dataset_key: str  # equal only for the same ground truth
    protocol: str
    method: str  # of sampling: "Single" or "Overall"; empty for a whole dataset
    annotations: str  # such as "RBox" or "R:H:P=1:1:1"
    ratio: str  # partial and sparse percent, such as "20-10"
    settings: Mapping[str, str]  # all others, without seeds
    preset_keys: frozenset[str]  # of the settings that have their preset's value
    split_seeds: tuple[int | None, ...]
    training_seed: int
    labels_digest: str  # of the training labels
    label_count: int | None
    seconds: float | None
    scores: Mapping[str, Any]  # as `Evaluation.to_json` returns them

    @property
    def group_key(self) -> tuple:
        names = self.dataset_key, self.protocol, self.method, self.annotations, self.ratio
        return *names, frozenset(self.settings.items())


@dataclass(frozen=True)
class Estimate:
    """A mean over runs, and their sample standard deviation, which needs two runs."""

    mean: float | None = None
    std: float | None = None

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Estimate:
        """Return an empty estimate unless at least one value is known."""
        known = [value for value in values if value is not None]
        if not known:
            return cls()
        return cls(statistics.fmean(known), statistics.stdev(known) if known[1:] else None)


@dataclass(frozen=True)
class ResultCell:
    """The runs of one configuration, or one published figure. Scores are from 0 to 1."""

    dataset: str
    protocol: str
    method: str
    annotations: str
    ratio: str
    scores: Mapping[str, Estimate]  # by the keys mAP, mAP75 and mAP50_95
    source: str = "spwood"  # or the paper's table
    settings: Mapping[str, str] = field(default_factory=dict)  # those in which cells differ
    classes: Mapping[str, Estimate] = field(default_factory=dict)
    label_count: float | None = None  # a mean, as is `seconds`
    seconds: float | None = None
    runs: Sequence[Path] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the keys of `--json`. `to_row` flattens them into the CSV's columns."""
        scores: dict[str, float | None] = {}
        for key in _SCORE_KEYS:
            estimate = self.scores.get(key, Estimate())
            scores |= {key: estimate.mean, f"{key}_std": estimate.std}
        return {
            "source": self.source,
            "dataset": self.dataset,
            "protocol": self.protocol,
            "method": self.method,
            "annotations": self.annotations,
            "ratio": self.ratio,
            "settings": dict(self.settings),
            "seeds": len(self.runs) or None,
            **scores,
            "labels": self.label_count,
            "seconds": self.seconds,
            "runs": [*map(str, self.runs)],
            "classes": {n: {"ap": e.mean, "ap_std": e.std} for n, e in self.classes.items()},
        }

    def to_row(self) -> dict[str, Any]:
        row = self.to_json() | {
            "settings": format_settings(self.settings),
            "runs": "; ".join(map(str, self.runs)),
        }
        del row["classes"]
        for name, estimate in self.classes.items():
            row |= {f"AP/{name}": estimate.mean, f"AP_std/{name}": estimate.std}
        return row


def format_settings(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def compare_runs(records: Sequence[RunRecord]) -> list[ResultCell]:
    """Return one cell for each set of runs that differ only in their seeds.

    Of several runs that also share their seeds, only the last one counts.
    """
    records = _name_datasets(_separate_label_versions(records))
    groups: dict[tuple, dict[tuple, RunRecord]] = defaultdict(dict)
    repeated_paths = []
    for record in records:
        group, seeds = groups[record.group_key], (record.split_seeds, record.training_seed)
        repeated_paths += [group[seeds].path] if seeds in group else []
        group[seeds] = record
    if repeated_paths:
        logging.getLogger("spwood").warning(
            f"Left out {format_list(repeated_paths)}: a later run has the same settings and seeds."
        )
    keys = _find_differing_keys(records)
    return [_create_cell(list(group.values()), keys) for group in groups.values()]


def _separate_label_versions(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Add a setting where equal options and split seeds nevertheless gave different labels."""
    digests = defaultdict(set)
    for record in records:
        digests[record.group_key, record.split_seeds].add(record.labels_digest)
    return [
        replace(record, settings={**record.settings, "labels_hash": record.labels_digest[:8]})
        if len(digests[record.group_key, record.split_seeds]) > 1
        else record
        for record in records
    ]


def _name_datasets(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Give equal ground truths one name, and add a digest to a name that different ones share."""
    name_by_key = {record.dataset_key: record.dataset for record in reversed(records)}
    names = list(name_by_key.values())
    unique = {k: f"{n} [{k[:8]}]" if names.count(n) > 1 else n for k, n in name_by_key.items()}
    return [replace(record, dataset=unique[record.dataset_key]) for record in records]


def _find_differing_keys(records: Sequence[RunRecord]) -> list[str]:
    """Return the settings that differ between runs, but for those that their presets explain."""
    keys = dict.fromkeys(key for record in records for key in record.settings)
    return [
        key
        for key in keys
        if len({record.settings.get(key) for record in records}) > 1
        and not all(key in record.preset_keys for record in records)
    ]


def _create_cell(records: list[RunRecord], keys: Sequence[str]) -> ResultCell:
    first, scores = records[0], [record.scores for record in records]
    class_aps: dict[str, list[float | None]] = defaultdict(list)
    for name, metrics in (item for score in scores for item in score["classes"].items()):
        class_aps[name].append(metrics["ap"])
    return ResultCell(
        first.dataset,
        first.protocol,
        first.method,
        first.annotations,
        first.ratio,
        {key: Estimate.from_values(score[key] for score in scores) for key in _SCORE_KEYS},
        settings={key: first.settings[key] for key in keys if key in first.settings},
        classes={name: Estimate.from_values(aps) for name, aps in class_aps.items()},
        label_count=Estimate.from_values(record.label_count for record in records).mean,
        seconds=Estimate.from_values(record.seconds for record in records).mean,
        runs=sorted(record.path for record in records),
    )
