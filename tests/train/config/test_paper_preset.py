"""The settings by which `paper` follows the authors' code, and which stored runs lack."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spwood_data import SpwoodError
from spwood_train.checkpoint.run_directory import STORED_CONFIG_DEFAULTS
from spwood_train.commands.config_resolution import resolve_config
from spwood_train.config.loader import apply_overrides, flatten_config, load_preset
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.transforms.affine import sample_transform
from spwood_train.modeling.backbone import build_backbone
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime import distributed

from train_helpers import create_box_dataset

PAPER = load_preset("paper")


def test_stored_config_defaults_and_small_keep_earlier_behavior():
    expected = {
        "model.train_norms": False,
        "data.sampling": "labels",
        "data.zoom_sampling": "log",
        "schedule.fixed_batch": False,
    }
    assert expected.items() <= flatten_config(load_preset("small")).items()
    expected |= {"teacher.em_fits": 1, "teacher.max_fractions": (), "teacher.min_peak": 0}
    assert expected.items() <= flatten_config(STORED_CONFIG_DEFAULTS).items()
    assert not expected.items() & flatten_config(PAPER).items()


@pytest.mark.parametrize(("sampling", "expected"), [("tiles", 1 / 2), ("labels", 1 / 10)])
def test_batch_dataset_draws_tile_of_lone_label_as_often_as_crowded_one(
    tmp_path, sampling, expected
):
    boxes = [(10 + 8 * index, 20, 6, 4, 0.3) for index in range(9)] + [(290, 290, 6, 4, 0.3)]
    config = apply_overrides(PAPER, {"data": {"tile": 128, "sampling": sampling}})
    training_set = prepare_training_set(create_box_dataset(tmp_path, boxes), config.data)
    assert 1 - BatchDataset(training_set, config).label_cdf[-2] == pytest.approx(expected)


def test_sample_transform_draws_scale_uniformly():
    rng = np.random.default_rng(0)
    scales = [sample_transform(PAPER.data, rng).scale for _ in range(2000)]
    assert np.quantile(scales, [0.25, 0.5, 0.75]) == pytest.approx([0.75, 1, 1.25], abs=0.03)


def test_build_backbone_trains_scale_and_shift_of_later_stages_with_fixed_statistics():
    backbone = build_backbone(replace(PAPER.model, backbone="resnet18"), 3).train()
    backbone(torch.randn(2, 3, 32, 32))[-1].sum().backward()
    for name, norm in backbone.named_modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            is_trained = name.startswith(("layer2", "layer3", "layer4"))
            assert [p.grad is not None for p in norm.parameters()] == [is_trained] * 2
            assert not norm.running_mean.any()


def test_resolve_config_keeps_global_batch_or_refuses(monkeypatch, caplog):
    def get_accumulation(config, process_count):
        monkeypatch.setattr(distributed, "get_world_size", lambda: process_count)
        return resolve_config(config, None, (), {}, None).schedule.accumulation

    assert get_accumulation(PAPER, 1) == get_accumulation(PAPER, 2) == 2
    for process_count in (3, 4, 8):
        with pytest.raises(SpwoodError, match=r"4 labelled and 2 unlabelled .* to 1 or 2\."):
            get_accumulation(PAPER, process_count)
    assert get_accumulation(load_preset("small"), 4) == 4
    assert "rises from 1 to 4" in caplog.text
