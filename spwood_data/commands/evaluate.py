"""`eval`: evaluate detection files, and save an evaluation."""

from pathlib import Path

from spwood_data.evaluation.evaluator import Evaluation, evaluate
from spwood_data.evaluation.protocol import DOTA_PROTOCOL, EvaluationProtocol
from spwood_data.formats.dota_results import write_detections
from spwood_data.loading.ground_truth import read_detection_set, read_ground_truth
from spwood_data.storage.manifest import write_manifest
from spwood_data.storage.output_directory import write_directory_atomically
from spwood_data.structures.dataset import Dataset


def evaluate_files(
    detections: Path | str,
    data: Path | str,
    protocol: EvaluationProtocol = DOTA_PROTOCOL,
    *,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
) -> Evaluation:
    """Score another detector's result files against a dataset's held-out subset, or all of it.

    Args:
        detections: A directory of DOTA's Task files or of YOLO rows with scores, or a JSON file
            of Ultralytics', mmrotate's or COCO results.
        data: The directory of a completely labeled dataset.
        protocol: The rules, such as `EvaluationProtocol.from_name("ultralytics")`.
        labels: Chooses among label directories or files, by a substring of the path.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
    """
    ground_truth = read_ground_truth(Path(data), labels, class_field=class_field, crs=crs)
    predicted = read_detection_set(
        Path(detections), protocol.task, ground_truth, Path(data), labels
    )
    return evaluate(predicted, ground_truth, protocol)


def write_evaluation(out: Path, evaluation: Evaluation, detections: Dataset | None = None) -> None:
    """Write a directory with the metrics in its manifest and `detections` as DOTA's Task files."""
    with write_directory_atomically(out) as staging:
        write_manifest(staging, "evaluation", evaluation.to_json())
        if detections:
            write_detections(detections, staging, evaluation.protocol.task)
