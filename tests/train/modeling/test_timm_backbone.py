import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from spwood_data import SpwoodError
from spwood_train.config.schema import ModelConfig
from spwood_train.modeling.backbone import build_backbone
from spwood_train.modeling.detector import Detector


def create_config(backbone, **settings):
    defaults = {"stages": 3, "channels": 32, "tower_depth": 1, "norm": "batch"}
    return ModelConfig(backbone=backbone, level_limits=(56, 112), **defaults | settings)


@pytest.mark.parametrize(
    "name",
    ["test_convnext", "hgnetv2_b0", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"],
)
def test_detector_trains_unfrozen_stages_only_and_without_randomness(name):
    model = Detector(create_config(name, stages=2), 2).train()
    images = torch.randn(2, 3, 64, 128)
    first, second = model.backbone(images)
    assert (first.requires_grad, second.requires_grad) == (False, True)
    assert torch.equal(second, model.backbone(images)[1])
    second.sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.backbone.parameters())
    assert model(torch.zeros(1, 64, 128, 3)).grid.shapes == ((8, 16), (4, 8), (2, 4))


def test_build_backbone_resamples_maps_of_vision_transformer():
    maps = build_backbone(create_config("test_vit"), 3)(torch.zeros(1, 3, 32, 64))
    assert [features.shape[2:] for features in maps] == [(8, 16), (4, 8), (2, 4)]


@pytest.mark.parametrize("name", ["resnet18", "test_resnet"])
def test_build_backbone_with_all_stages_frozen_keeps_statistics(name):
    backbone = build_backbone(create_config(name, frozen_stages=3), 3).train()
    expected = {key: value.clone() for key, value in backbone.state_dict().items()}
    assert not backbone(torch.randn(2, 3, 32, 32))[-1].requires_grad
    torch.testing.assert_close(backbone.state_dict(), expected)
    backbone = build_backbone(create_config(name, frozen_stages=0), 3)
    assert all(parameter.requires_grad for parameter in backbone.parameters())


@pytest.mark.parametrize("name", ["test_convnext", "mobilenetv2_035", "tf_efficientnet_lite0"])
def test_build_backbone_origins_match_center_of_receptive_field(name):
    backbone = build_backbone(create_config(name, stages=2, frozen_stages=0), 3).eval()
    for kernel in (value for value in backbone.state_dict().values() if value.dim() == 4):
        kernel.copy_(kernel.mean((2, 3), keepdim=True))  # symmetric
    images = torch.randn(1, 3, 1, 1).repeat(1, 1, 128, 128).requires_grad_()
    features = backbone(images)[1][0, :, 8, 8]
    (features * torch.randn_like(features)).sum().backward()
    weights = images.grad.abs().sum((0, 1, 2))
    center = (weights * (torch.arange(128) + 0.5)).sum() / weights.sum()
    assert center.item() == pytest.approx(64 + backbone.origins[1], abs=0.05)


@pytest.mark.parametrize(("name", "indices"), [("test_convnext", [0, 1]), ("test_nfnet", [1, 2])])
def test_load_pretrained_matches_timm_with_its_normalization(tmp_path, name, indices):
    reference, path = timm.create_model(name).eval(), tmp_path / "model.safetensors"
    save_file(reference.state_dict(), path)
    model = Detector(create_config(name, stages=2), 2)
    model.backbone.load_pretrained(path)
    images = torch.randn(1, 3, 32, 32)
    expected = reference.forward_intermediates(images, indices=indices, intermediates_only=True)
    torch.testing.assert_close(model.backbone(images), expected)
    assert model.state_dict()["std"].tolist() == [255 * v for v in reference.pretrained_cfg["std"]]
    assert not any("stages_2" in key for key in model.state_dict())
    with pytest.raises(SpwoodError, match="not a safetensors file of test_resnet weights"):
        build_backbone(create_config("test_resnet"), 3).load_pretrained(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("convnex_tiny", "Did you mean convnext_tiny?"),
        ("test_convnext.in2k", "unknown tag. Choose from test_convnext.r160_in1k"),
        ("levit_128s", "needs one at stride 4"),
        ("this:net", "SPWOOD_IMPORT=this"),
    ],
)
def test_build_backbone_explains_unusable_name(name, expected):
    with pytest.raises(SpwoodError, match=expected):
        build_backbone(create_config(name), 3)
    assert "this" not in sys.modules
