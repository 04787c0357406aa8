"""Construction of the optimizers and their parameter groups."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from spwood_train.config.schema import ScheduleConfig
from spwood_train.modeling.detector import Detector
from spwood_train.optim.muon import Muon


def build_optimizers(model: Detector, config: ScheduleConfig) -> list[Optimizer]:
    """Build Muon for the hidden convolutions if `config.muon_rate` is set, and AdamW for the rest.

    Before each step, the caller sets every group's "lr" to the scheduled learning rate times the
    group's "lr_scale". Biases and norm parameters have no weight decay. Grouped convolutions are
    not matrices over all channels, so they are left to AdamW.
    """
    backbone_parameters = set(model.backbone.parameters())
    convolutions = {m for m in model.modules() if isinstance(m, nn.Conv2d) and m.groups == 1}
    hidden_weights = {layer.weight for layer in convolutions - set(model.output_layers)}
    groups: dict[tuple[bool, bool, float], list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            uses_muon = parameter in hidden_weights and config.muon_rate > 0
            decay = config.weight_decay if parameter.dim() > 1 else 0.0
            groups[uses_muon, parameter in backbone_parameters, decay].append(parameter)

    adam_groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for (uses_muon, in_backbone, decay), parameters in groups.items():
        scale = config.muon_rate if uses_muon else 1
        group = {
            "params": parameters,
            "lr_scale": scale * (config.backbone_rate if in_backbone else 1),
            "interval": config.backbone_interval if in_backbone else config.head_interval,
            "weight_decay": decay / scale,
        }
        (muon_groups if uses_muon else adam_groups).append(group)
    adam = AdamW(adam_groups, fused=True)
    return [adam, Muon(muon_groups)] if muon_groups else [adam]
