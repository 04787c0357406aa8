"""`eval`: evaluate a run on scenes that it did not train on, and store the result in the run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from spwood_data.concurrency import ProgressCallback
from spwood_data.evaluation.evaluator import Evaluation, evaluate
from spwood_data.evaluation.protocol import DOTA_PROTOCOL, EvaluationProtocol
from spwood_data.storage.manifest import to_stored_path
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_train.checkpoint.evaluation_store import EvaluationStore, StoredScores, compute_key
from spwood_train.checkpoint.run_directory import Run
from spwood_train.deployment.model_cache import prepare_predictor
from spwood_train.engine.validation import GroundTruthCache, select_held_out_set
from spwood_train.inference.model_loading import require_finished_run
from spwood_train.inference.score_thresholds import load_score_thresholds


@dataclass(frozen=True)
class RunEvaluation:
    """A run's evaluation, with its detections and the data that it was evaluated on."""

    evaluation: Evaluation
    detections: Dataset
    data: Path
    subset: str | None
    training_image_count: int  # images that were excluded because the run trained on them


def evaluate_run(
    run: Path | str,
    data: Path | str | None = None,
    protocol: EvaluationProtocol = DOTA_PROTOCOL,
    *,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    int8: bool | None = None,
    skip_empty: bool = False,
    device: str | None = None,
    on_image: ProgressCallback | None = None,
) -> RunEvaluation:
    """Evaluate a run's teacher on the val or test subset of `data`.

    The detections are stored in the run, and reused while its weights and the images are unchanged.

    Args:
        data: A dataset or a split. By default, the source dataset of the run.
        labels: The label source, if `data` has several.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        int8: Whether to use the quantized model, instead of the run's default. The result is then
            neither stored nor reused.
        skip_empty: As in `predict`, to measure its loss. That result is not stored either.
        on_image: Receives the number of processed images, and their total.
    """
    evaluator = RunEvaluator(GroundTruthCache(), device, on_image, int8=int8, skip_empty=skip_empty)
    label_options = {"labels": labels, "class_field": class_field, "crs": crs}
    return evaluator.evaluate(Run.open(run), data, protocol, label_options)


@dataclass(frozen=True)
class _Inputs:
    """The ground truth of one evaluation, and the digests by which its results are stored."""

    store: EvaluationStore
    ground_truth: Dataset
    images_digest: str
    excluded_count: int
    record: dict  # the keys of `StoredScores` that describe the ground truth


@dataclass(frozen=True)
class RunEvaluator:
    """Evaluates any number of runs. It imports torch only for detections that are not stored.

    In its methods, `label_options` holds `labels` and the other arguments of `evaluate_run` that
    choose the labels of `data`.
    """

    cache: GroundTruthCache
    device: str | None = None
    on_image: ProgressCallback | None = None
    on_inference: Callable[[Path], None] = lambda run: None  # before a run's model is loaded
    int8: bool | None = None
    skip_empty: bool = False

    @property
    def is_stored(self) -> bool:
        """Whether results are stored in the run and reused, as those of default detection are."""
        return self.int8 is None and not self.skip_empty

    def evaluate(
        self, run: Run, data: Path | str | None, protocol: EvaluationProtocol, label_options: dict
    ) -> RunEvaluation:
        """Return the result of `evaluate_run`."""
        inputs = self._read_inputs(run, data, label_options)
        detections = self._load_detections(inputs)
        evaluation = evaluate(detections, inputs.ground_truth, protocol)
        if self.is_stored:
            inputs.store.write_scores(evaluation.to_json() | inputs.record)
        path, subset = Path(data) if data else run.resolve_path("source"), inputs.record["subset"]
        return RunEvaluation(evaluation, detections, path, subset, inputs.excluded_count)

    def load_scores(
        self, run: Run, data: Path | str | None, protocol: EvaluationProtocol, label_options: dict
    ) -> StoredScores:
        """Return the scores on the current images and labels, computing them unless stored."""
        inputs = self._read_inputs(run, data, label_options)
        if scores := inputs.store.read_scores(inputs.record["ground_truth"], protocol.to_json()):
            return cast(StoredScores, {**scores, **inputs.record})  # the data may have moved
        evaluation = evaluate(self._load_detections(inputs), inputs.ground_truth, protocol)
        return inputs.store.write_scores(evaluation.to_json() | inputs.record)

    def _read_inputs(self, run: Run, data: Path | str | None, label_options: dict) -> _Inputs:
        require_finished_run(run)
        store = EvaluationStore(run)
        stored_fingerprints = store.read_fingerprints()
        self.cache.fingerprints |= stored_fingerprints
        held_out = select_held_out_set(run, data, cache=self.cache, **label_options)
        if not self.cache.fingerprints.keys() <= stored_fingerprints.keys():
            store.write_fingerprints(self.cache.fingerprints)
        ground_truth = held_out.ground_truth
        file_digests = self.cache.compute_digests(require_image_paths(ground_truth))
        images_digest = compute_key(ground_truth.names, file_digests, ground_truth.excluded_blocks)
        record = {
            "ground_truth": compute_key(images_digest, ground_truth.compute_digest()),
            "data": to_stored_path(Path(data), run.folder) if data else None,
            "label_options": {key: value for key, value in label_options.items() if value},
            "subset": held_out.subset,
        }
        return _Inputs(store, ground_truth, images_digest, held_out.excluded_count, record)

    def _load_detections(self, inputs: _Inputs) -> Dataset:
        store, images, is_stored = inputs.store, inputs.ground_truth, self.is_stored
        detections = store.read_detections(images, inputs.images_digest) if is_stored else None
        if detections is None:
            self.on_inference(store.run.folder)
            predictor = prepare_predictor(store.run, images, self.device, int8=self.int8)
            if self.skip_empty:
                thresholds = load_score_thresholds(store.run, predictor)
                predictor = predictor.skip_empty_regions(thresholds)
            detections = predictor.detect_dataset(images, self.on_image)
            if is_stored:
                store.write_detections(detections, inputs.images_digest)
        return detections
