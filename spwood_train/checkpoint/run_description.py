"""What a run was asked to do, by which runs are recognized as equal and compared."""

import contextlib
import json
from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.loading.reader import read_dataset
from spwood_data.storage.checksums import compute_file_digest, find_edited_files, read_checksums
from spwood_data.storage.files import read_lines
from spwood_data.storage.manifest import Manifest, read_manifest, read_output_type
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.evaluation_store import compute_key
from spwood_train.checkpoint.run_directory import METRICS_FILE, Run
from spwood_train.config.loader import flatten_config
from spwood_train.config.schema import Config

_SPLIT_KEYS = ("options", "seed", "source_hash", "weakened")


def describe_settings(config: Config, weights: Path | str | None = None) -> dict[str, Any]:
    """Return every setting by dotted key, as JSON values, with the digest of the `weights` file."""
    digest = compute_file_digest(Path(weights)) if weights and Path(weights).is_file() else None
    return json.loads(json.dumps(flatten_config(config))) | {"weights": digest}


def find_requested_settings(requested: Mapping[str, Any], resolved: Config) -> dict[str, Any]:
    """Return the entries of `describe_settings` that a run's config.yaml does not reproduce.

    They are the settings that were inferred from the data, and the digests of initial weights.
    """
    stored = describe_settings(resolved)
    return {key: value for key, value in requested.items() if value != stored.get(key)}


def read_requested_settings(run: Run) -> dict[str, Any]:
    """Return what `describe_settings` returned when `run` was created.

    A run of 0.3.0 records no request, so its inferred values count as settings.
    """
    requested = run.manifest.get("requested", {"weights": run.manifest["weights"]})
    return describe_settings(run.config) | requested


def describe_labels(data: Path, dataset: Dataset) -> Manifest:
    """Return the counts of the given labels, a digest of their scenes, and how `data` was drawn."""
    description: Manifest = {
        "kinds": dataset.select_given_labels().count_annotation_types(),
        "scenes": compute_key(*compress(dataset.names, dataset.is_labeled)),
    }
    if read_output_type(data) == "split":
        manifest = read_manifest(data)
        description["split"] = {key: manifest[key] for key in _SPLIT_KEYS if key in manifest}
        description["edited"] = bool(find_edited_files(data, read_checksums(data) or {}))
    return description


def read_label_description(run: Run) -> Manifest:
    """Return `describe_labels` of a run. It is empty for a run of 0.3.0 whose data has changed."""
    if "training_labels" in run.manifest:
        return run.manifest["training_labels"]
    data = run.resolve_path("data")
    with contextlib.suppress(SpwoodError):
        labels = None if read_output_type(data) == "split" else run.manifest["labels"]
        dataset = read_dataset(data, labels=labels, kind=run.manifest["kind"])
        if dataset.compute_digest() == run.manifest["data_hash"]:
            return describe_labels(data, dataset)
    return {}


def read_training_seconds(run: Run) -> float | None:
    """Return the time in the last row of metrics.jsonl, or None if it is missing."""
    with contextlib.suppress(OSError, IndexError, KeyError, ValueError):
        return json.loads(read_lines(run.file_directory / METRICS_FILE)[-1])["seconds"]
    return None
