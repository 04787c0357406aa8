"""Reading the two sides of an evaluation: the ground truth, and the detections for its images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ParseResult
from spwood_data.formats.dota_results import Task, find_detection_files, read_detections
from spwood_data.formats.json_results import read_json_results
from spwood_data.formats.registry import COCO, YOLO, detect_format
from spwood_data.formats.yolo import read_yolo_detections
from spwood_data.formats.yolo_classes import read_class_names
from spwood_data.loading import reader
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import LayerOptions
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.provenance import find_enclosing_manifest, is_sparse_or_weak
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Origin


def read_ground_truth(
    path: Path, labels: str | None = None, **layer_options: Unpack[LayerOptions]
) -> Dataset:
    """Read the labeled images of a dataset's val or test subset, or else of its only one."""
    if reader.is_split(path):
        return _validate_ground_truth(
            path, reader.parse_dataset(path, None, labels, **layer_options)
        )
    inventory = build_inventory(path, labels, **layer_options)
    subsets = inventory.list_held_out_subsets()[:1] or inventory.select_subsets(None)
    return read_subset_ground_truth(inventory, subsets)


def read_subset_ground_truth(inventory: Inventory, subsets: Sequence[str]) -> Dataset:
    """Read the labeled images of `subsets`. Sparse, weak and model-labelled ones are refused."""
    return _validate_ground_truth(inventory.root, parse_subsets(inventory, subsets))


def read_detection_set(
    directory: Path, task: Task, truth: Dataset, data_root: Path, labels: str | None = None
) -> Dataset:
    """Read DOTA's Task files or, where there are none, JSON results or YOLO rows with scores.

    Args:
        directory: Holds the files, or is the JSON file. YOLO's may be in a `labels` subdirectory.
        task: Task 2 prefers Task2 files, and falls back to Task1 files.
        truth: The ground truth, which gives image names and sizes.
        data_root: The dataset's directory, whose class list names YOLO's indices if there is none
            beside the detections.
        labels: Chooses the dataset's COCO file, which defines the IDs in COCO results.
    """
    if path := _find_json_results(directory):
        class_names = read_class_names([path.parent, data_root])
        return read_json_results(
            path, truth, class_names, lambda: _list_coco_files(data_root, labels)
        )
    has_task2_files = bool(find_detection_files(directory, 2))
    if not has_task2_files and not find_detection_files(directory, 1):
        for candidate in filter(Path.is_dir, (directory / "labels", directory)):
            paths = find_files_by_stem([candidate], {".txt"}, nested=False)
            if files := {name: path for name, path in paths.items() if detect_format(path) is YOLO}:
                files |= {name: paths[name] for name in truth.names if name in paths}
                sources = [candidate, candidate.resolve().parent, data_root]
                return read_yolo_detections(files, truth, read_class_names(sources))
    return read_detections(directory, task if has_task2_files else 1, truth.names)


def _find_json_results(path: Path) -> Path | None:
    if path.suffix.lower() == ".json" and path.is_file():
        return path
    if not path.is_dir() or find_detection_files(path, 1) or find_detection_files(path, 2):
        return None
    files = find_files_by_stem([path], {".json"}, nested=False)
    return files.get("predictions") or files.get("detections")


def _list_coco_files(data_root: Path, labels: str | None) -> list[Path]:
    sources = {} if reader.is_split(data_root) else build_inventory(data_root, labels).documents
    return [source.path for source in sources if source.format is COCO]


def _validate_ground_truth(path: Path, result: ParseResult) -> Dataset:
    truth = reader.validate_dataset(result)
    if is_sparse_or_weak(path):
        raise SpwoodError(
            f"{path} holds sparse or weak labels, against which true detections would count as "
            "false. Set `data` to a fully labelled dataset."
        )
    is_prediction = find_enclosing_manifest(path).get("type") == "prediction"
    if is_prediction or (truth.objects.origin != Origin.GIVEN).any():
        raise SpwoodError(
            f"{path} holds model-labelled boxes, which are not ground truth. Set `data` to "
            "labels that people drew or confirmed."
        )
    if not len(truth.objects):
        raise SpwoodError(f"{path} has no labelled object to score against.")
    if (truth.objects.annotation_type == AnnotationType.POINT).any():
        raise SpwoodError(f"{path} has point labels, and scoring needs boxes.")
    return reader.drop_degenerate_boxes(truth.select_images(truth.is_labeled))
