"""The pictures of a run: (H, W, 3) RGB bytes, or None with nothing to draw."""

from dataclasses import replace

import numpy as np
import torch

from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_data.visualization.drawing import append_legend, draw_instance_crop, draw_instances
from spwood_data.visualization.point_sheet import draw_point_sheet
from spwood_train.data.batch import Batch
from spwood_train.data.training_set import TrainingSet
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.inference.postprocessing import fuse_detections

_ROW_COUNT, _COLUMN_COUNT, _CROP_SIZE = 6, 10, 96
_MAX_BOXES = 2000


def draw_point_regions(training_set: TrainingSet) -> np.ndarray | None:
    """Draw the box that was estimated for each point label, or for a class-balanced sample."""
    dataset, images = training_set.dataset, training_set.image_cache.select_rgb_bands()
    if not (is_point := dataset.objects.annotation_type == AnnotationType.POINT).any():
        return None
    points, corners = dataset.objects[is_point], compute_corners(training_set.boxes[is_point])
    boxes = Instances.from_arrays(points.image_index, points.class_index, corners)
    points = replace(points, corners=points.corners * images.scale)
    return draw_point_sheet(replace(dataset, objects=points), boxes, images.__getitem__)


@torch.no_grad()
def draw_dense_labels(
    teacher_student: TeacherStudent, batch: Batch, training_set: TrainingSet
) -> np.ndarray | None:
    """Draw the teacher's boxes at the locations that the filter selects in one unlabeled tile."""
    if not len(batch.unlabeled_images):
        return None
    predictions = teacher_student.teacher(batch.unlabeled_images[:1])
    scores, classes = predictions.logits.sigmoid().max(-1)
    is_selected = teacher_student.pseudo_label_filter(predictions)[0]
    class_index, boxes, score = (
        values[is_selected][:_MAX_BOXES].cpu().numpy()
        for values in (classes, predictions.boxes, scores)
    )
    candidates = Instances.from_arrays(0, class_index, compute_corners(boxes), score=score)
    image = batch.unlabeled_images[0, ..., :3].cpu().numpy().copy()
    nms_iou = teacher_student.config.detection.nms_iou
    draw_instances(image, fuse_detections([candidates], nms_iou, box_voting=False), 1)
    return append_legend(image, dict(enumerate(training_set.dataset.classes)))


def draw_crop_grid(training_set: TrainingSet, instances: Instances) -> np.ndarray | None:
    """Draw crops around an even sample of `instances`, which are in resized pixels, by class."""
    if not len(instances):
        return None
    crops = np.zeros((_ROW_COUNT * _COLUMN_COUNT, _CROP_SIZE, _CROP_SIZE, 3), np.uint8)
    sample = np.linspace(0, len(instances) - 1, min(len(instances), len(crops))).astype(int)
    for index, row in enumerate(np.argsort(instances.class_index, kind="stable")[sample]):
        image = training_set.image_cache.select_rgb_bands()[int(instances.image_index[row])]
        crops[index] = draw_instance_crop(image, instances[row : row + 1], _CROP_SIZE)
    grid = crops.reshape(_ROW_COUNT, _COLUMN_COUNT, _CROP_SIZE, _CROP_SIZE, 3).swapaxes(1, 2)
    classes = dict(enumerate(training_set.dataset.classes))
    return append_legend(grid.reshape(_ROW_COUNT * _CROP_SIZE, -1, 3), classes)
