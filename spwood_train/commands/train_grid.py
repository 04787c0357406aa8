"""`train` on several splits and seeds: finished runs are skipped, and stopped ones are resumed."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.storage.manifest import list_outputs, read_output_type
from spwood_data.storage.output_directory import is_unused
from spwood_train.checkpoint.run_description import read_requested_settings
from spwood_train.checkpoint.run_directory import Run
from spwood_train.commands.run_selection import RUNS_DIRECTORY
from spwood_train.commands.train import TrainingPlan, train
from spwood_train.commands.training_request import TrainingRequest, read_training_data
from spwood_train.engine.trainer import TrainingProgress
from spwood_train.runtime.distributed import join_process_group, run_on_main_process
from spwood_train.runtime.torch_device import prepare_device


@dataclass(frozen=True)
class GridRun:
    """The run of one split and seed, and what `train_grid` does with it."""

    folder: Path
    data: Path
    seed: int
    action: Literal["train", "resume", "skip"]


@dataclass(frozen=True)
class _Cell:
    data: Path
    data_hash: str
    seed: int | None  # as requested
    settings: dict[str, Any]

    def has_same_data(self, run: Run) -> bool:
        is_same_path = run.resolve_path("data") == self.data.resolve()
        return is_same_path and run.manifest["data_hash"] == self.data_hash

    def matches(self, run: Run) -> bool:
        return self.has_same_data(run) and read_requested_settings(run) == self.settings


def train_grid(
    splits: Sequence[Path | str] | Path | str,
    seeds: Sequence[int] = (),
    *,
    device: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_run: Callable[[GridRun, int, int], None] = lambda run, number, count: None,
    on_point: ProgressCallback | None = None,
    on_plan: Callable[[TrainingPlan], None] = lambda plan: None,
    on_progress: Callable[[TrainingProgress], None] = lambda progress: None,
    **options: Any,
) -> list[GridRun]:
    """Train every split with every seed. After any interruption, the same call continues.

    A run in `out` with the same split, labels, settings and seed is skipped if it has finished,
    and else resumed. A new run is named `<split>-seed<seed>`, followed by `-2`, `-3` and so on
    if another run has that name. All splits and settings are validated before the first step.

    Args:
        splits: Directories of splits or datasets.
        seeds: The training seeds. By default, the one in the config.
        out: The parent of the run directories, by default `runs`.
        force: Train every run again, replacing an earlier one on the same data.
        on_run: Is called before each run, with its number from 1 and the run count.
        options: The other arguments of `train`, but `seed` and `resume`.
    """
    if "seed" in options:
        raise SpwoodError("train_grid takes a list of seeds, such as `seeds=[0, 1]`, not one seed.")
    request, parent = TrainingRequest(**options), Path(out or RUNS_DIRECTORY)
    if output_type := read_output_type(parent):
        raise SpwoodError(
            f"{parent} is a spwood {output_type}. With several splits or seeds, `out` is the "
            "parent of the run directories."
        )
    paths = [Path(splits)] if isinstance(splits, Path | str) else [*map(Path, splits)]
    paths = list({path.resolve(): path for path in paths}.values())
    runs: list[GridRun] = []
    with join_process_group(prepare_device(device)) as target:
        cells = [cell for path in paths for cell in _resolve_cells(request, path, seeds)]
        for cell in cells:
            run = run_on_main_process(partial(_select_run, cell, parent, force))
            runs.append(run)
            on_run(run, len(runs), len(cells))
            if run.action == "skip":
                continue
            result = train(
                cell.data,
                **options,
                seed=cell.seed,
                device=str(target),
                resume=run.action == "resume",
                out=run.folder,
                force=force,
                on_point=on_point,
                on_plan=on_plan,
                on_progress=on_progress,
            )
            if result.is_stop_requested:
                raise KeyboardInterrupt(f"{run.folder} has finished.")
            gc.collect()  # the trainer and its hooks form cycles, which hold device memory
    return runs


def _resolve_cells(request: TrainingRequest, data: Path, seeds: Sequence[int]) -> Iterator[_Cell]:
    dataset = read_training_data(data, request.resolve_options(data, None), None)
    unique_seeds: list[int | None] = [*dict.fromkeys(seeds)]
    for seed in unique_seeds or [None]:
        try:
            config = replace(request, seed=seed).resolve_config(dataset, None)
        except SpwoodError as error:
            raise SpwoodError(f"{data}: {error}") from None
        yield _Cell(data, dataset.compute_digest(), seed, request.describe_settings(config))


def _select_run(cell: _Cell, parent: Path, force: bool) -> GridRun:
    """Return the newest matching run, preferably finished, or else a directory for a new one."""
    seed, directories = cell.settings["seed"], list_outputs(parent, "run")
    runs = [*map(Run.open, directories)]
    runs += [run for run in map(Run.open_for_resume, directories) if run.is_replacement]
    if matches := [*filter(cell.matches, runs)]:
        run = max(reversed(matches), key=lambda run: (run.is_replacement, run.is_finished))
        if force:
            return GridRun(run.folder, cell.data, seed, "train")
        is_done = run.is_finished and not run.is_replacement
        if is_done or run == Run.open_for_resume(run.folder):
            return GridRun(run.folder, cell.data, seed, "skip" if is_done else "resume")
    replaceable = {run.folder for run in runs if force and cell.has_same_data(run)}
    name = f"{cell.data.resolve().name}-seed{seed}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    candidates = (parent / name for name in names)
    directory = next(path for path in candidates if path in replaceable or is_unused(path))
    return GridRun(directory, cell.data, seed, "train")
