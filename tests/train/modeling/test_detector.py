from dataclasses import replace

import numpy as np
import pytest
import torch

from spwood_train.config.loader import load_preset
from spwood_train.config.schema import ModelConfig
from spwood_train.modeling.box_coder import DensePredictions, build_location_grid
from spwood_train.modeling.detector import Detector
from spwood_train.modeling.level_fusion import fuse_level_into_stage


@pytest.mark.parametrize(
    ("backbone", "stages"), [("resnet18", 2), ("resnet34", 3), ("resnet50", 4)]
)
@pytest.mark.parametrize("fine_limit", [None, 12])
def test_detector_strides_match_feature_maps_and_config(backbone, stages, fine_limit):
    config = ModelConfig(backbone=backbone, stages=stages, channels=32, tower_depth=1)
    config = replace(config, fine_limit=fine_limit)
    model = Detector(config, 2).eval()
    assert list(model.strides) == list(config.strides)
    shapes = model(torch.zeros(1, 128, 256, 3)).grid.shapes
    assert shapes == tuple((128 // stride, 256 // stride) for stride in model.strides)


def test_box_refiner_corrects_top_quarter_of_locations_and_ignores_ties():
    torch.manual_seed(0)
    refiner = Detector(load_preset("small").model, 2).eval().refiner
    torch.nn.init.constant_(refiner.output.bias, 0.4)
    feature_maps = torch.rand(1, 64, 16, 16), torch.rand(1, 64, 8, 8)
    grid = build_location_grid((8,), ((8, 8),), torch.device("cpu"))
    boxes = torch.cat([grid.xy, torch.tensor([20.0, 10, 0]).expand(64, 3)], 1)[None]
    logits = torch.full((1, 64, 2), -6.0)
    logits[0, 50:, 1] = torch.linspace(-4, 2, 14)
    sparse = DensePredictions(grid, logits, torch.zeros(1, 64), boxes, boxes[..., :2])
    width_ratios = (refiner(*feature_maps, sparse, 4).boxes / boxes)[0, :, 2]
    assert width_ratios.tolist() == pytest.approx([1] * 50 + [np.exp(0.2)] * 14)
    dense = replace(sparse, logits=torch.linspace(0, 1, 128).view(1, 64, 2))
    assert refiner(*feature_maps, dense, 4).quality[0].tolist() == pytest.approx(
        [0] * 48 + [0.4] * 16
    )


@pytest.mark.parametrize("probable_count", [0, 3])
def test_box_refiner_skips_locations_under_min_probability(probable_count):
    torch.manual_seed(0)
    refiner = Detector(load_preset("small").model, 2).eval().refiner
    torch.nn.init.constant_(refiner.output.bias, 0.4)
    refined_counts = []
    refiner.output.register_forward_hook(lambda _, __, out: refined_counts.append(out.shape[2]))
    grid = build_location_grid((8,), ((8, 8),), torch.device("cpu"))
    boxes = torch.cat([grid.xy, torch.tensor([20.0, 10, 0]).expand(64, 3)], 1).expand(2, -1, -1)
    probabilities = torch.full((2, 64, 2), 0.09)
    probabilities[1, :probable_count, 0] = 0.2
    initial = DensePredictions(grid, probabilities.logit(), torch.zeros(2, 64), boxes, boxes)
    refined = refiner(torch.rand(2, 64, 16, 16), torch.rand(2, 64, 8, 8), initial, 4, 0.1)
    torch.testing.assert_close(refined.quality, 0.4 * (probabilities[..., 0] > 0.1))
    assert refined_counts == [max(1, probable_count)]


def test_fuse_level_into_stage_matches_unfolded_layers():
    torch.manual_seed(0)
    refiner = Detector(load_preset("small").model, 2).eval().refiner
    for values in (*refiner.norm.parameters(), refiner.norm.running_mean, refiner.norm.running_var):
        torch.nn.init.uniform_(values, 0.5, 2)
    stage, level = torch.rand(2, 64, 6, 10), torch.rand(2, 64, 3, 5)
    actual = fuse_level_into_stage(stage, level, refiner.early, refiner.finer, refiner.norm)
    torch.testing.assert_close(actual, refiner.norm(refiner.early(stage) + refiner.finer(level)))
