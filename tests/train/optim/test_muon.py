import pytest
import torch

from spwood_train.optim.muon import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(2, 16, 144), (2, 64, 8)])
def test_orthogonalize_matrices_keeps_singular_vectors_and_equalizes_values(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.logspace(0, -1, shape[1])[:, None] * 1e-4
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    projected = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    values = projected.diagonal(dim1=1, dim2=2)
    assert torch.allclose(projected, values.diag_embed(), atol=1e-3)
    assert 0.65 < values.min() <= values.max() < 1.21


@pytest.mark.parametrize("power", [0, 1, 4])
def test_orthogonalize_matrices_is_accurate_in_bfloat16_with_dominant_direction(power):
    torch.manual_seed(power)
    left, _, right = torch.linalg.svd(torch.randn(3, 64, 576), full_matrices=False)
    matrices = (left * torch.arange(1.0, 65) ** -power) @ right
    exact, rounded = (orthogonalize_matrices(m).float() for m in (matrices, matrices.bfloat16()))
    assert torch.linalg.svdvals(rounded).max() < 1.25
    assert torch.cosine_similarity(exact.flatten(1), rounded.flatten(1)).min() > 0.95


def test_muon_step_with_interval_updates_less_often_by_same_total():
    gradient, trajectories = torch.randn(8, 4, 3, 3, generator=torch.manual_seed(0)), {}
    for interval in (1, 4):
        weight, trajectories[interval] = torch.zeros(8, 4, 3, 3), []
        muon = Muon([{"params": [weight], "lr": 0.1, "weight_decay": 0, "interval": interval}])
        for step in range(8):
            weight.grad = gradient.clone()
            muon.found_inf, muon.step_index = torch.tensor(0.0), step
            muon.step()
            trajectories[interval].append(float((weight * gradient).sum()))
    midpoint, endpoint = trajectories[1][3], trajectories[1][7]
    assert endpoint < midpoint < 0
    assert trajectories[4] == pytest.approx([0] * 3 + [midpoint] * 4 + [endpoint], rel=0.05)
