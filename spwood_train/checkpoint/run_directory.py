"""A run's directory: its manifest, its files, and its life cycle from creation to completion.

torch is imported late, because comparing stored evaluations opens runs but needs no tensor.
"""

import contextlib
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import yaml

from spwood_data.concurrency import map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.formats.suggestion_record import list_suggestion_rounds
from spwood_data.images.codecs import write_image
from spwood_data.images.fingerprints import compute_image_fingerprint
from spwood_data.loading.layer_options import get_layer_options
from spwood_data.storage import checksums, output_directory
from spwood_data.storage.manifest import (
    Manifest,
    read_manifest,
    read_output_type,
    resolve_stored_path,
    to_stored_path,
    write_manifest,
)
from spwood_data.structures.dataset import Dataset
from spwood_train.config.loader import apply_user_settings
from spwood_train.config.schema import (
    Config,
    DataConfig,
    ModelConfig,
    ScheduleConfig,
    TeacherConfig,
)

if TYPE_CHECKING:
    import torch

CHECKPOINT_FILE = "checkpoint.safetensors"
WEIGHTS_FILE = "weights.safetensors"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
POINT_SHEET_FILE = "point-boxes.png"
EVENTS_DIRECTORY = "tensorboard"
# The subdirectory in which `force` trains a new run, until it can replace the earlier one.
_REPLACEMENT_DIRECTORY = ".spwood-replacement"
# For keys that a stored config lacks: 0.3.0 stretched each image on its own, and resampled none.
# Its `paper` preset also departed from the authors' sampling, batch norm, MPF and global batch.
STORED_CONFIG_DEFAULTS = Config(
    model=ModelConfig(train_norms=False),
    data=DataConfig(
        value_range="legacy", resolution="native", sampling="labels", zoom_sampling="log"
    ),
    teacher=TeacherConfig(em_fits=1, max_fractions=(), min_peak=0, min_score=0.2),
    schedule=ScheduleConfig(fixed_batch=False),
)


@contextlib.contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Lock an existing run against other commands, and remove the files of interrupted saves."""
    with output_directory.lock_directory(directory):
        _remove_partial_saves(directory)
        yield


def _remove_partial_saves(run_directory: Path) -> None:
    for directory in (run_directory, run_directory / _REPLACEMENT_DIRECTORY):
        if read_output_type(directory) == "run":
            # The temporary names of write_file_atomically and of the safetensors library.
            for path in [*directory.glob(".????????-*.safetensors"), *directory.glob(".tmp??????")]:
                path.unlink()


@dataclass(frozen=True)
class Run:
    """A training run, finished or not."""

    folder: Path
    manifest: Manifest  # its paths are relative to `folder`
    is_replacement: bool = False  # `folder` still holds the earlier run that this one will replace

    @classmethod
    def open(cls, directory: Path | str) -> Self:
        """Open the run in `directory`, ignoring a pending replacement."""
        return cls(Path(directory), read_manifest(Path(directory), "run"))

    @classmethod
    def open_for_resume(cls, directory: Path) -> Self:
        """Open the run that was started last in `directory`: a pending replacement, if any."""
        if read_output_type(directory / _REPLACEMENT_DIRECTORY):
            return cls(directory, read_manifest(directory / _REPLACEMENT_DIRECTORY, "run"), True)
        return cls.open(directory)

    @classmethod
    def from_dataset(cls, directory: Path, data: Path, dataset: Dataset, options: Manifest) -> Self:
        """Describe a new run without writing it.

        Args:
            data: The split, suggestions or dataset directory from which `dataset` was read.
            options: The arguments of `train` that the manifest stores for resuming.
        """
        base, rounds = list_suggestion_rounds(data)
        split = read_manifest(base) if read_output_type(base) == "split" else None
        source = resolve_stored_path(base, split["source"]) if split else base
        selection = read_manifest(rounds[0])["options"] if rounds else options
        selection = split["options"] if split else selection
        pairs = zip(dataset.names, dataset.paths, strict=True)
        images = {name: path for name, path in pairs if path}
        manifest = options | {
            "data": to_stored_path(data, directory),
            "data_hash": dataset.compute_digest(),
            "source": to_stored_path(source, directory),
            "labels": selection.get("labels"),
            **get_layer_options(selection),
            "subset": split and split["options"]["subset"],
            "held_out": split["held_out"] if split else [],
            "source_complete": split and split.get("source_complete", True),
            "classes": list(dataset.classes),
            "versions": {name: version(name) for name in ("spwood", "torch", "numpy")}
            | {"python": platform.python_version()},
            "trained_on": {name: to_stored_path(path, directory) for name, path in images.items()},
            "fingerprints": map_in_threads(compute_image_fingerprint, list(images.values())),
        }
        if split and "held_out_blocks" in split:
            manifest["held_out_blocks"] = split["held_out_blocks"]
        return cls(directory, manifest)

    def create(self, config: Config) -> Self:
        """Write the new run into the reserved `folder`. An earlier run there is left intact."""
        run = replace(self, is_replacement=read_output_type(self.folder) == "run")
        if run.is_replacement:
            _remove_partial_saves(run.folder)
            shutil.rmtree(run.file_directory, ignore_errors=True)
        config_text = yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
        with output_directory.write_directory_atomically(run.file_directory) as staging:
            (staging / CONFIG_FILE).write_text(config_text, encoding="utf-8")
            write_manifest(staging, "run", run.manifest)
        return run

    def mark_in_progress(self) -> None:
        """Record the files that this process writes as spwood's, even if it is killed."""
        events = (self.file_directory / EVENTS_DIRECTORY).glob(f"*.tfevents.*.{os.getpid()}.*")
        names = [f"{EVENTS_DIRECTORY}/{path.name}" for path in events] + [METRICS_FILE]
        names += [] if self.is_finished else [CHECKPOINT_FILE, WEIGHTS_FILE]
        changes = dict.fromkeys(names, checksums.IN_PROGRESS_ENTRY)
        changes[EVENTS_DIRECTORY] = checksums.DIRECTORY_ENTRY
        checksums.update_checksums(self.file_directory, changes)

    def finish(self, tensors: dict[str, torch.Tensor], **metadata: Any) -> Self:
        """Save the final weights, replace any earlier run, and return the finished run."""
        if not self.is_finished:
            self.save_tensors(WEIGHTS_FILE, tensors, **metadata)
        checksums.finalize_checksums(self.file_directory)
        if self.is_replacement:
            try:
                output_directory.commit_directory(self.file_directory, self.folder)
            except SpwoodError as error:
                raise SpwoodError(f"{error} The run is kept: then pass `resume=True`.") from None
        return replace(self, is_replacement=False)

    def suspend(self) -> None:
        """Record the files of a stopped run. A replacement without a checkpoint is discarded."""
        if self.is_replacement and not self.is_started:
            shutil.rmtree(self.file_directory, ignore_errors=True)
        with contextlib.suppress(OSError):  # a full disk must not hide why training stopped
            checksums.finalize_checksums(self.file_directory)

    @property
    def file_directory(self) -> Path:
        """The directory that holds this run's files now."""
        return self.folder / _REPLACEMENT_DIRECTORY if self.is_replacement else self.folder

    @property
    def config(self) -> Config:
        return apply_user_settings(STORED_CONFIG_DEFAULTS, self.file_directory / CONFIG_FILE, ())

    @property
    def is_started(self) -> bool:
        return (self.file_directory / CHECKPOINT_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        return (self.file_directory / WEIGHTS_FILE).is_file()

    def resolve_path(self, key: str) -> Path:
        """Return the absolute path that the manifest stores under `key`: data, source or init."""
        return resolve_stored_path(self.folder, self.manifest[key])

    def save_tensors(self, name: str, tensors: dict[str, torch.Tensor], **metadata: Any) -> None:
        """Replace one of the run's safetensors files. `metadata` must be JSON-serializable."""
        from spwood_train.checkpoint.tensor_io import write_tensor_file

        directory = self.file_directory
        write_tensor_file(directory / name, tensors, metadata, mode_source=directory / CONFIG_FILE)

    def save_image(self, name: str, pixels: np.ndarray) -> None:
        """Write (H, W, 3) RGB bytes as one of the run's files."""
        checksums.update_checksums(self.file_directory, {name: checksums.IN_PROGRESS_ENTRY})
        write_image(self.file_directory / name, pixels)

    def load_tensors(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the tensors and metadata of one of the run's safetensors files."""
        from spwood_train.checkpoint.tensor_io import read_tensor_file

        return read_tensor_file(self.file_directory / name)
