"""`results`: compare the stored scores of runs. torch is imported only to evaluate a run."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spwood_data.analysis.published_results import list_published_results
from spwood_data.analysis.run_comparison import ResultCell, RunRecord, compare_runs
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.evaluation.protocol import DOTA_PROTOCOL, EvaluationProtocol
from spwood_data.formatting import format_count, format_list
from spwood_data.storage.manifest import (
    Manifest,
    list_outputs,
    read_output_type,
    resolve_stored_path,
)
from spwood_data.storage.output_file import check_output_file, write_output_file
from spwood_data.visualization.result_tables import (
    TABLE_SIGNATURES,
    TableFormat,
    format_results,
    select_table_format,
    sort_cells,
)
from spwood_train.checkpoint.evaluation_store import EvaluationStore, StoredScores, compute_key
from spwood_train.checkpoint.run_description import (
    describe_settings,
    read_label_description,
    read_requested_settings,
    read_training_seconds,
)
from spwood_train.checkpoint.run_directory import Run
from spwood_train.commands.evaluate import RunEvaluator
from spwood_train.commands.run_selection import RUNS_DIRECTORY
from spwood_train.config.loader import load_preset
from spwood_train.engine.validation import (
    SPLIT_BLOCKS,
    SPLIT_HELD_OUT,
    GroundTruthCache,
    NoHeldOutSetError,
)

if TYPE_CHECKING:
    import pandas as pd

_ANNOTATION_NAMES = {"rbox": "RBox", "hbox": "HBox", "point": "Point"}

_logger = logging.getLogger("spwood")


def results(
    runs: Sequence[Path | str] | Path | str = RUNS_DIRECTORY, **options: Any
) -> pd.DataFrame:
    """Return `collect_results` with a row for each cell, and the columns of the CSV format."""
    import pandas as pd

    return pd.DataFrame([cell.to_row() for cell in collect_results(runs, **options)])


def collect_results(
    runs: Sequence[Path | str] | Path | str = RUNS_DIRECTORY,
    *,
    data: Path | str | None = None,
    protocol: EvaluationProtocol = DOTA_PROTOCOL,
    published: Sequence[int] = (),
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    device: str | None = None,
    on_inference: Callable[[Path], None] = lambda run: None,
    on_image: ProgressCallback | None = None,
) -> list[ResultCell]:
    """Average the scores of runs that differ only in their seeds.

    A run without stored scores for the current weights, images and labels is evaluated first.
    A run that is unfinished or has no held-out set is left out, with a warning.

    Args:
        runs: Run directories, or their parents.
        data: The ground truth, as in `evaluate_run`, whose other arguments apply too. By default
            each run's held-out set, or its last `data` if it was evaluated only on others.
        published: The numbers of the SPWOOD paper's tables whose figures are added.
        on_inference: Is called with each run that has no stored detections.
    """
    published_cells = list_published_results(published)
    evaluator = RunEvaluator(GroundTruthCache(), device, on_image, on_inference)
    label_options = {"labels": labels, "class_field": class_field, "crs": crs}
    records, errors = [], []
    for run in _open_finished_runs([runs] if isinstance(runs, Path | str) else runs):
        try:
            scores = _load_scores(evaluator, run, data, protocol, label_options)
            records.append(_create_record(run, scores, protocol))
        except NoHeldOutSetError as error:
            errors.append(error)
    if not records:
        raise errors[0]
    if errors:
        _logger.warning(f"Left out {format_count(len(errors), 'run')}. {errors[0]}")
    return sort_cells(compare_runs(records)) + published_cells


def check_results_file(path: Path, format: TableFormat | None, force: bool) -> None:
    """Raise if `write_results` would refuse these arguments."""
    check_output_file(path, TABLE_SIGNATURES[select_table_format(format, path)], force)


def write_results(
    cells: Sequence[ResultCell],
    path: Path | str,
    *,
    format: TableFormat | None = None,
    force: bool = False,
) -> None:
    """Write the result of `collect_results`, by default in the format of the suffix of `path`."""
    format = select_table_format(format, Path(path))
    text = format_results(cells, format, is_file=True)
    with write_output_file(Path(path), TABLE_SIGNATURES[format], force) as staging:
        staging.write_bytes(text.encode("utf-8-sig" if format == "csv" else "utf-8", "replace"))


def _open_finished_runs(paths: Sequence[Path | str]) -> list[Run]:
    directories = []
    for path in map(Path, paths):
        members = [path] if read_output_type(path) else list_outputs(path, "run")
        if not members:
            cause = "holds no run" if path.exists() else "does not exist"
            raise SpwoodError(f"{path} {cause}. Run spwood train, or name runs or their parent.")
        directories += members
    runs = [*map(Run.open, {path.resolve(): path for path in directories}.values())]
    unfinished = [run.folder for run in runs if not run.is_finished]
    if len(unfinished) == len(runs):
        raise SpwoodError("No run has finished. Continue with spwood train --resume.")
    if unfinished:
        _logger.warning(f"Left out {format_list(unfinished)}: not finished.")
    return [run for run in runs if run.is_finished]


def _load_scores(
    evaluator: RunEvaluator,
    run: Run,
    data: Path | str | None,
    protocol: EvaluationProtocol,
    label_options: dict,
) -> StoredScores:
    if data or any(label_options.values()):
        return evaluator.load_scores(run, data, protocol, label_options)
    entries = EvaluationStore(run).list_scores()
    # Those on the default ground truth come first, and the newest of each kind.
    entries.sort(key=lambda entry: bool(entry["data"] or entry["label_options"]))
    if not entries:
        return evaluator.load_scores(run, None, protocol, {})
    last, root = entries[0], _resolve_data(run, entries[0])
    try:
        last_data = root if last["data"] else None
        return evaluator.load_scores(run, last_data, protocol, last["label_options"])
    except SpwoodError:
        # As when runs are copied from a cluster. `root` may then be their new parent directory.
        paths = [last["data"]] if last["data"] else run.manifest["trained_on"].values()
        if any(resolve_stored_path(run.folder, path).exists() for path in paths):
            raise
        for entry in (entry for entry in entries if entry["protocol"] == protocol.to_json()):
            if entry["ground_truth"] == last["ground_truth"]:
                _logger.warning(
                    f"The data of {run.folder} is missing: using its last stored score."
                )
                return entry
        raise


def _resolve_data(run: Run, scores: StoredScores) -> Path:
    return resolve_stored_path(run.folder, scores["data"] or run.manifest["source"])


def _create_record(run: Run, scores: StoredScores, protocol: EvaluationProtocol) -> RunRecord:
    description = read_label_description(run)
    split, kinds = description.get("split", {}), description.get("kinds", {})
    options, weakened = split.get("options", {}), split.get("weakened", {})
    settings = read_requested_settings(run)
    seed, preset = settings.pop("seed"), describe_settings(load_preset(run.manifest["preset"]))
    preset_keys = frozenset(key for key, value in settings.items() if value == preset.get(key))
    weights_name = Path(run.manifest.get("init") or run.manifest["weights"] or "").name
    digest = settings["weights"]
    settings["weights"] = f"{weights_name}@{digest[-8:]}" if digest else "pretrained"
    settings = _describe_training_data(run, description) | settings
    dataset, dataset_key = _name_ground_truth(run, scores, options.get("val"))
    return RunRecord(
        path=run.folder,
        dataset=dataset,
        dataset_key=dataset_key,
        protocol=str(protocol),
        method=options.get("method", "").title(),
        annotations=_name_annotations(kinds, weakened.get("mix", [])),
        ratio=_name_ratio(options) if description else run.resolve_path("data").name,
        settings={k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()},
        preset_keys=preset_keys,
        split_seeds=(split.get("seed"), weakened.get("seed")),
        training_seed=seed,
        labels_digest=run.manifest["data_hash"],
        label_count=sum(kinds.values()) if kinds else None,
        seconds=read_training_seconds(run),
        scores=scores,
    )


def _describe_training_data(run: Run, description: Manifest) -> dict[str, Any]:
    """Return the settings outside the config: the preset, the version and the source's labels."""
    split, manifest = description.get("split", {}), run.manifest
    source_hash = split.get("source_hash", manifest["data_hash"])
    settings = {
        "preset": manifest["preset"],
        "spwood": manifest["versions"].get("spwood"),
        "source": f"{run.resolve_path('source').name}@{source_hash[:8]}",
        "val": split.get("options", {}).get("val"),
        "jitter": float(split.get("weakened", {}).get("jitter", 0)),
        "complete_labels": manifest["complete_labels"],
        "kind": manifest["kind"],
    }
    if split and split["options"]["images"]:  # two lists may have one name
        settings["images"] = description["scenes"][:8]
    if description.get("edited"):
        settings["labels_hash"] = manifest["data_hash"][:8]
    return settings


def _name_ground_truth(run: Run, scores: StoredScores, val: float | None) -> tuple[str, str]:
    """Return a name, and a key that is equal only for scores that may share a table."""
    root = _resolve_data(run, scores)
    if (
        scores["subset"] in (SPLIT_HELD_OUT, SPLIT_BLOCKS) and val
    ):  # they vary with the seed of the split
        name = f"{root.name}, {val:g}% of {'+'.join(run.manifest['subset'])} held out by each split"
        return name, compute_key(str(root), name, run.manifest["labels"], scores["label_options"])
    default_labels = None if scores["data"] else run.manifest["labels"]
    labels = scores["label_options"].get("labels", default_labels)
    names = filter(None, [root.name, scores["subset"], labels])
    return f"{' '.join(names)}, {format_count(scores['images'], 'image')}", scores["ground_truth"]


def _name_ratio(options: Manifest) -> str:
    if not options:  # a whole dataset
        return "all"
    partial = Path(options["images"]).stem if options["images"] else f"{options['partial']:.10g}"
    return f"{partial}-{options['sparse']:.10g}"


def _name_annotations(kinds: dict[str, int], mix: list[float]) -> str:
    if sum(map(bool, mix)) > 1:
        return f"R:H:P={':'.join(f'{weight:g}' for weight in mix)}"
    # A box without area keeps its type when a split is weakened.
    weights = mix or [kinds.get(key, 0) for key in _ANNOTATION_NAMES]
    names = zip(_ANNOTATION_NAMES.values(), weights, strict=True)
    return "+".join(name for name, weight in names if weight) or "-"
