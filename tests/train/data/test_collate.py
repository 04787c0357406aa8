import numpy as np
import shapely

from spwood_data.geometry.boxes import compute_corners
from spwood_train.config.loader import apply_overrides
from spwood_train.data.collate import CellContent, collate_targets
from spwood_train.data.transforms.affine import AffineTransform
from spwood_train.data.transforms.mosaic import Cell
from spwood_train.preprocessing.prepare import prepare_training_set

from train_helpers import SMALL_CONFIG, create_box_dataset


def test_collate_targets_drops_boxes_that_the_cell_truncates(tmp_path):
    rng = np.random.default_rng(0)
    boxes = rng.uniform([100, 100, 40, 10, -3], [200, 200, 90, 40, 3], (300, 5))
    config = apply_overrides(SMALL_CONFIG, {"data": {"scale": 1, "round_classes": []}})
    training_set = prepare_training_set(create_box_dataset(tmp_path, boxes), config.data)
    view = AffineTransform(np.array([150.0, 150]), np.array([40.0, 30]), 0.7, -1, 0.9)
    contents = [CellContent(Cell(0, 0, 0, 80, 60), (view,), np.arange(300))]
    centered, visible = (
        targets.boxes[targets.is_visible].numpy()
        for targets in (collate_targets(training_set, contents, 1, limit) for limit in (0, 0.6))
    )
    polygons = shapely.polygons(compute_corners(centered.astype(float)))
    fractions = shapely.area(shapely.clip_by_rect(polygons, 0, 0, 80, 60)) / shapely.area(polygons)
    is_kept = np.isin(centered[:, 0], visible[:, 0])
    assert (~is_kept).sum() > 10
    assert fractions[is_kept].min() > 0.48
    assert fractions[~is_kept].max() < 0.68
