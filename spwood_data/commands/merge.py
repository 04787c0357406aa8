"""`merge`: combine detections on tiles into detections on scenes."""

from dataclasses import replace
from pathlib import Path

from spwood_data.commands.results import WriteResult, summarize_output
from spwood_data.errors import SpwoodError
from spwood_data.formats.dota_results import (
    Task,
    find_detection_files,
    read_detections,
    write_detections,
)
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import DEFAULT_SUBSET, Dataset
from spwood_data.structures.instances import Instances
from spwood_data.tiling.tile_labels import map_tiles_to_scenes


def merge(
    detections: Path | str, *, iou: float = 0.1, out: Path | str | None = None, force: bool = False
) -> WriteResult:
    """Map detections on tiles to scene coordinates, and suppress duplicates within each class.

    Args:
        detections: A directory of DOTA's Task1 or Task2 files whose image names are tile names.
        iou: A box is suppressed above this IoU with a higher-scoring box.
        out: The output directory; by default `merged/<name>`.
        force: Replace an earlier merge at `out`.
    """
    if not 0 <= iou <= 1:
        raise SpwoodError(f"`iou` is a fraction from 0 to 1, such as 0.1, not {iou:g}.")
    source = Path(detections)
    directory = Path(out or Path("merged", source.resolve().name))
    tasks: list[Task] = [2, 1]  # Task 1 is last, because the result counts its detections
    with write_output(directory, "merge", force, [source]) as (staging, manifest):
        for task in [task for task in tasks if find_detection_files(source, task)] or tasks[1:]:
            scenes = _suppress_duplicates(map_tiles_to_scenes(read_detections(source, task)), iou)
            write_detections(scenes, staging, task)
        manifest.update(iou=iou)
    return summarize_output(directory, {DEFAULT_SUBSET: scenes}, [])


def _suppress_duplicates(scenes: Dataset, iou: float) -> Dataset:
    kept = []
    for class_index in range(len(scenes.classes)):  # one at a time, to bound the spatial index
        boxes = scenes.objects[scenes.objects.class_index == class_index]
        kept.append(boxes[apply_rotated_nms(boxes.corners, boxes.score, boxes.image_index, iou)])
    return replace(scenes, objects=Instances.concatenate(kept))
