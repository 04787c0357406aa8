import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from spwood_data import SpwoodError
from spwood_train.config.schema import RESNETS, ModelConfig
from spwood_train.modeling.backbone import build_backbone


def randomize_norms(model):
    for key, values in model.state_dict().items():
        if values.dim() == 1:
            values.uniform_(0.5, 1) if key.endswith(("weight", "var")) else values.normal_()


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_build_backbone_matches_torchvision_at_all_four_stages(name):
    torch.manual_seed(0)
    backbone = build_backbone(ModelConfig(backbone=name, stages=4), 3).eval()
    randomize_norms(backbone)
    with torch.device("meta"):
        reference = torchvision.models.get_model(name).eval()
    keys = reference.load_state_dict(backbone.state_dict(), strict=False, assign=True)
    assert (keys.missing_keys, keys.unexpected_keys) == (["fc.weight", "fc.bias"], [])
    images, layers = torch.randn(1, 3, 64, 64), list(reference.children())
    expected = torch.nn.Sequential(*layers[:4])(images)
    stages = zip(backbone(images), layers[4:8], backbone.channels, backbone.strides, strict=True)
    for features, layer, channels, stride in stages:
        expected = layer(expected)
        assert features.shape == (1, channels, 64 // stride, 64 // stride)
        assert torch.allclose(features, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "max_blocks"), [("resnet18", 1), ("resnet34", 4)])
def test_load_pretrained_with_max_blocks_matches_truncated_torchvision(name, max_blocks, tmp_path):
    torch.manual_seed(0)
    reference = torchvision.models.get_model(name).eval()
    save_file(reference.state_dict(), path := tmp_path / "weights.safetensors")
    backbone = build_backbone(ModelConfig(backbone=name, max_blocks=max_blocks), 3).eval()
    backbone.load_pretrained(path)
    images, layers = torch.randn(1, 3, 64, 64), list(reference.children())
    assert RESNETS[name] == tuple(map(len, layers[4:8]))
    expected = torch.nn.Sequential(*layers[:4])(images)
    for features, layer in zip(backbone(images), layers[4:8], strict=True):
        expected = layer[:max_blocks](expected)
        assert torch.allclose(features, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_build_backbone_matches_timm_gradients_in_training_with_five_bands(norm):
    torch.manual_seed(0)
    backbone = build_backbone(ModelConfig(backbone="resnet18", stages=2, norm=norm), 5).train()
    randomize_norms(backbone)
    reference = timm.create_model("resnet18", features_only=True, in_chans=5, out_indices=(2,))
    reference.load_state_dict(backbone.state_dict())
    reference.eval().layer2.train(norm == "batch")
    images = torch.randn(2, 5, 32, 32)
    for model in (backbone, reference):
        model(images)[-1].square().mean().backward()
    torch.testing.assert_close(backbone.state_dict(), dict(reference.state_dict()))
    for name, parameter in backbone.named_parameters():
        is_trained = name.startswith("layer2")
        is_trained |= name == "conv1.weight"  # or the bands could not be told apart
        expected = reference.get_parameter(name).grad if is_trained else None
        torch.testing.assert_close(parameter.grad, expected)


def test_load_pretrained_ignores_unused_layers_and_rejects_other_architecture(tmp_path):
    config, path = ModelConfig(backbone="resnet18", stages=2), tmp_path / "weights.safetensors"
    tensors = build_backbone(config, 3).state_dict()
    stored = {key: value for key, value in tensors.items() if "tracked" not in key}
    save_file(stored | {"fc.bias": torch.zeros(1000)}, path)
    backbone = build_backbone(config, 3)
    backbone.load_pretrained(path)
    torch.testing.assert_close(backbone.state_dict(), tensors)
    with pytest.raises(SpwoodError, match="not a safetensors file of resnet34 weights"):
        build_backbone(ModelConfig(backbone="resnet34", stages=2), 3).load_pretrained(path)


def test_import_of_package_defers_timm_and_torchvision():
    code = "import sys, spwood_train; sys.exit(bool({'timm', 'torchvision'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
