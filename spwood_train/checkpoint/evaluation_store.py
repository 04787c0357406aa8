"""The detections and scores that a run keeps, so that no comparison repeats inference.

An entry is named by a digest of everything that it depends on. It therefore cannot be stale, and
needs no lock. A missing or damaged entry is computed again.
"""

import contextlib
import hashlib
import json
import logging
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np

from spwood_data.storage.atomic_write import write_file_atomically
from spwood_data.storage.checksums import EVALUATIONS_DIRECTORY, compute_file_digest
from spwood_data.storage.manifest import FORMAT_VERSION
from spwood_data.storage.manifest_schema import EvaluationManifest, find_schema_errors
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE, Run

_FINGERPRINTS_FILE = "fingerprints.json"
_DETECTION_COLUMNS = ("image_index", "class_index", "corners", "score")


class StoredScores(EvaluationManifest):
    """The keys of `Evaluation.to_json`, and what they were computed from."""

    weights: str  # the digest of the weights file
    ground_truth: str  # the digest of the evaluated images and their labels
    data: str | None  # relative to the run; None for the run's own held-out set
    label_options: dict  # the arguments that chose the labels of `data`
    subset: str | None


def compute_key(*values: object) -> str:
    """Return a digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class EvaluationStore:
    """The stored evaluations of one finished run. A failure to write only costs time."""

    def __init__(self, run: Run) -> None:
        self.run, self._directory = run, run.folder / EVALUATIONS_DIRECTORY
        self._is_writable = True

    @cached_property
    def weights_digest(self) -> str:
        return compute_file_digest(self.run.folder / WEIGHTS_FILE)

    def read_fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of the images that were candidates, by digest of their files."""
        return _read_object(self._directory / _FINGERPRINTS_FILE)

    def write_fingerprints(self, fingerprints: dict[str, str]) -> None:
        self._write_object(self._directory / _FINGERPRINTS_FILE, fingerprints)

    def read_detections(self, images: Dataset, images_digest: str) -> Dataset | None:
        """Return `images` with the stored detections in place of its labels, or None."""
        path = self._get_path("detections", ".npz", images_digest)
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                objects = Instances.from_arrays(**{n: arrays[n] for n in _DETECTION_COLUMNS})
                return replace(images, classes=tuple(arrays["classes"].tolist()), objects=objects)
        except OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile:
            return None

    def write_detections(self, detections: Dataset, images_digest: str) -> None:
        arrays = {name: getattr(detections.objects, name) for name in _DETECTION_COLUMNS}
        path = self._get_path("detections", ".npz", images_digest)
        self._write_file(path, lambda p: np.savez(p, classes=detections.classes, **arrays))

    def read_scores(self, ground_truth_digest: str, protocol: object) -> StoredScores | None:
        """Return the scores under `protocol`, which is `EvaluationProtocol.to_json()`, or None."""
        return _read_scores(self._get_path("scores", ".json", ground_truth_digest, protocol))

    def list_scores(self) -> list[StoredScores]:
        """Return the scores of the current weights on any data, the newest first."""
        paths = sorted(self._directory.glob("scores-*.json"), key=lambda p: -p.stat().st_mtime_ns)
        entries = filter(None, map(_read_scores, paths))
        return [entry for entry in entries if entry["weights"] == self.weights_digest]

    def write_scores(self, content: dict[str, Any]) -> StoredScores:
        """Store `content`, which holds the keys of `StoredScores` other than those of the run."""
        header = {"format": FORMAT_VERSION, "type": "evaluation", "weights": self.weights_digest}
        path = self._get_path("scores", ".json", content["ground_truth"], content["protocol"])
        self._write_object(path, content | header)
        return cast(StoredScores, content | header)

    def _get_path(self, prefix: str, suffix: str, *inputs: object) -> Path:
        key = compute_key(version("spwood"), self.weights_digest, *inputs)
        return self._directory / f"{prefix}-{key}{suffix}"

    def _write_object(self, path: Path, content: dict[str, Any]) -> None:
        self._write_file(path, lambda p: p.write_text(json.dumps(content, indent=1), "ascii"))

    def _write_file(self, path: Path, write: Callable[[Path], object]) -> None:
        if not self._is_writable:
            return
        try:
            self._directory.mkdir(exist_ok=True)
            with write_file_atomically(path) as temporary_path:
                write(temporary_path)
        except OSError as error:
            self._is_writable = False
            logging.getLogger("spwood").warning(
                f"Cannot store the evaluation in {self.run.folder}: {error.strerror}."
            )


def _read_object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _read_scores(path: Path) -> StoredScores | None:
    content = _read_object(path)
    return None if any(find_schema_errors(content, StoredScores)) else cast(StoredScores, content)
