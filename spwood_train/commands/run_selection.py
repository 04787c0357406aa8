"""Choosing and locking the directory of a new or a resumed run."""

import contextlib
import itertools
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.storage.locking import OutputLockedError
from spwood_data.storage.manifest import list_outputs, read_output_type
from spwood_data.storage.output_directory import is_unused, reserve_output
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.run_directory import Run, lock_run_directory

RUNS_DIRECTORY = Path("runs")


def find_run(data: Path | None, out: Path | str | None) -> Run:
    """Return the run to resume: `out`, or else the newest one, preferably unfinished.

    Args:
        data: If given, only runs on this split or dataset are considered.
    """
    if out:
        return Run.open_for_resume(Path(out))
    runs = [Run.open_for_resume(directory) for directory in list_outputs(RUNS_DIRECTORY, "run")]
    runs = [run for run in runs if data is None or run.resolve_path("data") == data.resolve()]
    if not runs:
        raise SpwoodError(
            f"{RUNS_DIRECTORY}/ contains no run on this data to resume. Name one with `out`."
        )
    runs.sort(key=lambda run: (run.file_directory / MANIFEST_FILE).stat().st_mtime_ns)
    return ([run for run in runs if run.is_replacement or not run.is_finished] or runs)[-1]


def lock_resumed_run(stack: contextlib.ExitStack, data: Path, out: Path | str | None) -> Run:
    """Open the run that `find_run` selects, locked until `stack` closes."""
    directory = Path(out) if out else find_run(data, None).folder
    stack.enter_context(lock_run_directory(directory))
    return Run.open_for_resume(directory)


def reserve_run_directory(
    stack: contextlib.ExitStack, data: Path, dataset: Dataset, out: Path | str | None, force: bool
) -> Path:
    """Return the directory of a new run, locked until `stack` closes.

    It is `out`, or else the first default name that is unused or that `force` may replace.
    """
    if out:
        stack.enter_context(reserve_output(Path(out), "run", force, [data]))
        return Path(out)
    for number in itertools.count(1):
        directory = RUNS_DIRECTORY / (data.resolve().name + (f"-{number}" if number > 1 else ""))
        if force and _contains_run_on(directory, data, dataset):
            break
        if is_unused(directory):
            with contextlib.suppress(OutputLockedError):  # another trainer is about to create it
                return reserve_run_directory(stack, data, dataset, directory, force=False)
    return reserve_run_directory(stack, data, dataset, directory, force)


def _contains_run_on(directory: Path, data: Path, dataset: Dataset) -> bool:
    if read_output_type(directory) != "run":
        return False
    run = Run.open(directory)
    is_same_path = run.resolve_path("data") == data.resolve()
    return is_same_path and run.manifest["data_hash"] == dataset.compute_digest()
