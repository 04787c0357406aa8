import pytest

from spwood_train.config.loader import load_preset
from spwood_train.modeling.detector import Detector
from spwood_train.optim.factory import build_optimizers


def test_build_optimizers_gives_muon_only_hidden_convolutions():
    config = load_preset("small")
    model, schedule = Detector(config.model, 2), config.schedule
    names = {parameter: name for name, parameter in model.named_parameters()}
    adam, muon = (
        {names[p]: group for group in optimizer.param_groups for p in group["params"]}
        for optimizer in build_optimizers(model, schedule)
    )
    assert sorted([*adam, *muon]) == sorted(name for p, name in names.items() if p.requires_grad)
    assert {name for name, group in adam.items() if group["weight_decay"]} == {
        f"{head}.output.weight" for head in ("class_tower", "box_tower", "refiner", "fine_head")
    }
    backbone, head = muon["backbone.layer2.0.conv1.weight"], muon["refiner.hidden.weight"]
    assert backbone["lr_scale"] == pytest.approx(schedule.muon_rate * schedule.backbone_rate)
    assert backbone["interval"] == schedule.backbone_interval
    assert (head["lr_scale"], head["interval"]) == (schedule.muon_rate, schedule.head_interval)
