"""Helper functions and stub models that several training test files share."""

from dataclasses import replace

import cv2
import numpy as np
import shapely
import torch

from spwood_data import read_dataset
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.codecs import write_image
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.training_set import MinedLabels
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.tta import TTA_TRANSFORMS
from spwood_train.modeling.box_coder import DensePredictions, build_location_grid
from spwood_train.preprocessing.prepare import prepare_training_set

# Without a download, and with crops whose pixels keep their values.
SMALL_CONFIG = apply_overrides(
    load_preset("small"),
    {"data": {"segmented_points": 0, "crop_colour": 0}, "detection": {"pyramid_blur": 0}},
)


def create_box_dataset(directory, boxes, size=(300, 300)):
    """Write and read a dataset of one black image of (height, width) `size` with white boxes."""
    pixels = np.zeros((*size, 3), np.uint8)
    corners = compute_corners(np.array(boxes, float))
    y, x = np.indices(size) + 0.5
    for outline in shapely.polygons(corners):
        pixels[shapely.contains_xy(outline, x, y)] = 255
    write_image(directory / "a.png", pixels)
    (directory / "a.txt").write_text(
        "".join(f"{' '.join(map(str, c.ravel()))} bar\n" for c in corners)
    )
    return read_dataset(directory)


def sample_bar_targets(directory, is_complete=False, score=1.0, **overrides):
    """Return the targets of 400 tiles, each a crop of a scene with a 100 px bar in one corner.

    A `score` below 1 adds a 120 px pseudo-label in the opposite corner.
    """
    dataset = create_box_dataset(directory, [(60, 60, 100, 20, 0.5)], (1200, 1200))
    overrides |= {"mosaic": False, "scale": 1, "tile": 64, "labelled_tiles": 200}
    config = apply_overrides(SMALL_CONFIG, {"data": overrides})
    training_set = prepare_training_set(
        replace(dataset, is_complete=np.array([is_complete])), config.data
    )
    if score < 1:
        corners = compute_corners(np.array([[1100.0, 1100, 120, 20, 0]]))
        mined = replace(dataset.objects, corners=corners, score=np.array([score]))
        training_set = training_set.add_mined_labels(MinedLabels.from_instances(mined, mined[:0]))
    return BatchDataset(training_set, config).build_batch(0).targets


class BlobDetector:
    """A stub detector that boxes each white blob, and scores truncated blobs no lower."""

    config = load_preset("small").model
    device, strides = torch.device("cpu"), (8, 16, 32)

    def __call__(self, pixels):
        batch_size, height, width, _ = pixels.shape
        grid = build_location_grid((8,), ((height // 8, width // 8),), pixels.device)
        shape = batch_size, len(grid.xy)
        logits, boxes = torch.full((*shape, 1), -9.0), torch.zeros(*shape, 5)
        for row, mask in enumerate((pixels[..., 0] > 200).numpy()):
            for x, y, w, h, area in cv2.connectedComponentsWithStats(mask.view("u1"))[2][1:]:
                index = (y + h // 2) // 8 * grid.shapes[0][1] + (x + w // 2) // 8
                logits[row, index] = 3 + 1 / area
                boxes[row, index] = torch.tensor([x + w / 2, y + h / 2, w, h, 0])
        return DensePredictions(grid, logits, logits[..., 0], boxes, boxes[..., :2])


def build_blob_predictor(scale=1, transforms=TTA_TRANSFORMS[:1]):
    config = replace(load_preset("small").detection, pyramid_levels=1)
    return Predictor(BlobDetector(), ("bar",), np.array([False]), scale, config, transforms)
