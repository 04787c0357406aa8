"""`suggest`: the locations at which a label helps a run's model most."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spwood_data.completion import suggestion_io
from spwood_data.completion.ground_appearance import describe_ground
from spwood_data.completion.suggestions import estimate_size_errors, select_suggestions
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formats.suggestion_record import (
    SUGGESTIONS_DIRECTORY,
    SUGGESTIONS_TYPE,
    Suggestion,
    find_unused_answers,
    list_suggestion_rounds,
)
from spwood_data.formatting import format_count
from spwood_data.images.raster import Raster, open_raster
from spwood_data.loading.layer_options import get_layer_options
from spwood_data.loading.reader import drop_degenerate_boxes, is_split, read_training_dataset
from spwood_data.storage.manifest import Manifest, to_stored_path
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import require_image_paths
from spwood_data.visualization.suggestion_pictures import write_suggestion_pictures
from spwood_train.checkpoint.run_dataset import read_run_dataset
from spwood_train.checkpoint.run_directory import Run
from spwood_train.deployment.model_cache import prepare_predictor
from spwood_train.inference.candidate_search import search_candidates
from spwood_train.inference.score_thresholds import load_score_thresholds

MAX_SUGGESTION_COUNT = 2000
_BASE_WINDOW_BUDGET, _MAX_WINDOW_BUDGET = 64, 512  # one more window for each suggestion
_PLACEHOLDER_FACTOR = 4  # per suggestion
_GROUND_SIDE, _CROWDING_RADIUS = 192, 512  # network pixels


@dataclass(frozen=True)
class SuggestResult:
    """The output directory, and the suggestions in it, best first."""

    folder: Path
    suggestions: list[Suggestion]


def suggest(
    run: Path | str,
    *,
    count: int = 50,
    device: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> SuggestResult:
    """Write the boxes to label next in a run's training images, by default under `suggested/`.

    Training on the output directory adds the answers to the run's labels, as they are then.

    Args:
        run: A finished run.
        count: The number of suggestions. There are fewer only if the unlabeled ground runs out.
        force: Replace earlier suggestions that nobody has answered.
    """
    if not (isinstance(count, int) and 1 <= count <= MAX_SUGGESTION_COUNT):
        raise SpwoodError(f"`count={count!r}` must be an integer from 1 to {MAX_SUGGESTION_COUNT}.")
    trained_run = Run.open(run)
    directory = Path(out or SUGGESTIONS_DIRECTORY / trained_run.folder.resolve().name)
    data = _find_latest_labels(trained_run, directory)
    base, rounds = list_suggestion_rounds(data)
    inputs = [trained_run.folder, base, *rounds]
    with write_output(directory, SUGGESTIONS_TYPE, force, inputs) as (staging, manifest):
        dataset = read_training_dataset(data) if rounds else read_run_dataset(trained_run)
        dataset = drop_degenerate_boxes(dataset.select_given_labels())
        predictor = prepare_predictor(trained_run, dataset, device)
        thresholds = load_score_thresholds(trained_run, predictor)
        dataset = dataset.align_classes(predictor.classes)
        paths = require_image_paths(dataset)

        def open_image(image_index: int) -> Raster:
            return open_raster(paths[image_index], predictor.value_range, predictor.bands)

        # A class that was added after training has no detection.
        thresholds = np.r_[thresholds, np.ones(len(dataset.classes) - len(thresholds))]
        window_budget = min(_BASE_WINDOW_BUDGET + count, _MAX_WINDOW_BUDGET)
        candidates, searched_labels = search_candidates(
            predictor, dataset, window_budget, _PLACEHOLDER_FACTOR * count, on_progress
        )
        detections, side = candidates[candidates.score > 0], round(_GROUND_SIDE / predictor.scale)
        boxes, reasons = select_suggestions(
            dataset,
            candidates,
            count,
            score_thresholds=thresholds,
            size_errors=estimate_size_errors(detections, searched_labels, len(thresholds)),
            describe_ground=lambda boxes: describe_ground(boxes, open_image, side),
            radius=_CROWDING_RADIUS / predictor.scale,
        )
        _check_count(len(boxes), count, data)
        suggestions = suggestion_io.create_suggestions(dataset, boxes, reasons)
        write_suggestion_pictures(suggestions, dataset, open_image, staging)
        suggestion_io.write_suggestion_shapes(suggestions, staging)
        suggestion_io.write_suggestion_layer(suggestions, dataset, staging)
        manifest |= _describe_data(trained_run, data, directory)
        manifest["suggestions"] = [suggestion.to_json() for suggestion in suggestions]
    return SuggestResult(directory, suggestions)


def _find_latest_labels(run: Run, directory: Path) -> Path:
    """Return the run's data, or the last suggestions for it that were answered since."""
    data = run.resolve_path("data")
    rounds = list_suggestion_rounds(data)[1]
    for parent in (directory.parent, SUGGESTIONS_DIRECTORY):
        for path in reversed(find_unused_answers(parent, data)):
            later_rounds = list_suggestion_rounds(path.resolve())[1]
            if set(rounds) <= set(later_rounds) and directory.resolve() not in later_rounds:
                logging.getLogger("spwood").warning(f"Including the answers in {path}.")
                return path
    return data


def _check_count(selected_count: int, count: int, data: Path) -> None:
    cause = f"the images of {data} are labelled, complete or held out"
    if not selected_count:
        raise SpwoodError(f"There is nothing to suggest: {cause}. Add unlabelled images.")
    if selected_count < count:
        logging.getLogger("spwood").warning(
            f"Found only {format_count(selected_count, 'location')}: elsewhere, {cause}."
        )


def _describe_data(run: Run, data: Path, directory: Path) -> Manifest:
    """Return the manifest entries with which `data` is read as the run read it."""
    selection = {} if is_split(data) else run.manifest
    options = {key: run.manifest[key] for key in ("kind", "complete_labels")}
    options |= {"labels": selection.get("labels"), **get_layer_options(selection)}
    stored_data = to_stored_path(data, directory)
    return {"data": stored_data, "options": options, "complete": False, "sparse_or_weak": True}
