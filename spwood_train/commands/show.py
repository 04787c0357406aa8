"""`show`: draw a run's detections."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.loading.layer_options import LayerOptions, get_layer_options
from spwood_data.loading.reader import is_split, read_dataset
from spwood_data.showing import ShowResult
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import Dataset
from spwood_data.visualization.defaults import DEFAULT_IMAGE_LIMIT
from spwood_data.visualization.drawing import sample_images, write_annotated_images
from spwood_train.checkpoint.run_directory import Run
from spwood_train.deployment.model_cache import prepare_predictor
from spwood_train.engine.validation import select_held_out_set
from spwood_train.inference.score_thresholds import apply_score_thresholds, load_score_thresholds


def show_run(
    run: Path | str,
    *,
    data: Path | str | None = None,
    limit: int = DEFAULT_IMAGE_LIMIT,
    score: float | None = None,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    device: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> ShowResult:
    """Draw a run's detections on `data`; by default its validation set, else its training set.

    Args:
        limit: The maximum number of images.
        score: One score threshold for all classes, instead of the run's own.
        subset: The subsets to draw from, instead of the validation set.
        labels: The label source, if the dataset has several.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
    """
    trained_run = Run.open(run)
    directory = Path(out or Path("shown", trained_run.folder.resolve().name))
    with write_output(directory, "pictures", force, [trained_run.folder]) as (staging, _):
        dataset = _read_images(trained_run, data, subset, labels, class_field=class_field, crs=crs)
        dataset = dataset.select_images(sample_images(dataset, limit))
        predictor = prepare_predictor(trained_run, dataset, device)
        thresholds = load_score_thresholds(trained_run, predictor, score)
        detections = predictor.detect_dataset(dataset, on_progress)
        detections = apply_score_thresholds(detections, thresholds, score)
        write_annotated_images(
            staging, detections, dataset, value_range=predictor.value_range, bands=predictor.bands
        )
    return ShowResult(directory, len(dataset.names), "the labels")


def _read_images(
    run: Run,
    data: Path | str | None,
    subset: Sequence[str] | None,
    labels: str | None,
    **layer_options: Unpack[LayerOptions],
) -> Dataset:
    if not subset:
        with contextlib.suppress(SpwoodError):  # drawing needs no held-out ground truth
            return select_held_out_set(run, data, labels, **layer_options).ground_truth
    root = Path(data or run.resolve_path("source" if subset or labels else "data"))
    stored = {} if data or is_split(root) else run.manifest
    layer_options = get_layer_options({**stored, **get_layer_options(layer_options)})
    return read_dataset(root, subset=subset, labels=labels or stored.get("labels"), **layer_options)
