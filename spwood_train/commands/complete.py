"""`complete`: convert a run's sparse, weak training labels into complete, oriented labels."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from spwood_data.completion.completion_io import write_completion
from spwood_data.completion.label_completion import Completion, complete_labels
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formats.origin_record import RANK_PREFIX
from spwood_data.loading.reader import drop_degenerate_boxes
from spwood_data.storage.output_directory import reserve_output
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.run_dataset import read_run_dataset
from spwood_train.checkpoint.run_directory import Run
from spwood_train.deployment.model_cache import prepare_predictor
from spwood_train.inference.score_thresholds import load_score_thresholds
from spwood_train.inference.tta import TTA_TRANSFORMS


@dataclass(frozen=True)
class CompleteResult:
    """The output directory and the completed labels."""

    folder: Path
    completion: Completion


def complete(
    run: Path | str,
    *,
    score: float | None = None,
    tta: bool = False,
    skip_empty: bool = False,
    int8: bool | None = None,
    device: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> CompleteResult:
    """Label every object in the images that a run trained on, by default under `completed/`.

    Args:
        score: One score threshold for all classes, instead of the run's own.
        tta: Fuse the detections of four flipped and resized test-time augmentations.
        skip_empty: Search at full scale only near what a coarse pass detects. It is faster, and
            misses some faint objects.
        int8: Whether to use the quantized model. By default, on a CPU if the run stores one.
        force: Replace an earlier, unedited output.
    """
    trained_run = Run.open(run)
    directory = Path(out or Path("completed", trained_run.folder.resolve().name))
    inputs = [trained_run.folder, trained_run.resolve_path("data")]
    with reserve_output(directory, "completion", force, inputs):
        transforms = TTA_TRANSFORMS if tta else TTA_TRANSFORMS[:1]
        dataset = _read_training_data(trained_run)
        predictor = prepare_predictor(trained_run, dataset, device, transforms, int8=int8)
        dataset = dataset.align_classes(predictor.classes)
        if new_classes := dataset.classes[len(predictor.classes) :]:
            raise SpwoodError(f"{run} was not trained on class '{new_classes[0]}'. Train it again.")
        thresholds = load_score_thresholds(trained_run, predictor, score)
        if skip_empty:
            predictor = predictor.skip_empty_regions(thresholds)
        detections = predictor.detect_dataset(dataset, on_progress).objects
        circular_classes = predictor.is_round.nonzero()[0]
        completion = complete_labels(dataset, detections, thresholds, circular_classes)
        write_completion(completion, directory)
    return CompleteResult(directory, completion)


def _read_training_data(run: Run) -> Dataset:
    """Read the run's data as it is now, under the image names that it had before any review."""
    path, manifest, dataset = run.resolve_path("data"), run.manifest, read_run_dataset(run)
    digests = dataset.compute_digest(), dataset.confirm_labels().compute_digest()
    if manifest["data_hash"] not in digests:
        logging.getLogger("spwood").warning(
            f"{path} has changed since {run.folder} was trained. Completing its current labels."
        )
    if dataset.excluded_blocks:
        logging.getLogger("spwood").warning(
            f"The blocks that {path} holds out get no label. spwood predict covers them too."
        )
    names = tuple(RANK_PREFIX.sub("", name) for name in dataset.names)
    if all(map(RANK_PREFIX.match, dataset.names)) and len(set(names)) == len(names):
        areas = {RANK_PREFIX.sub("", name): value for name, value in dataset.areas.items()}
        dataset = replace(dataset, names=names, areas=areas)
    return drop_degenerate_boxes(dataset)
