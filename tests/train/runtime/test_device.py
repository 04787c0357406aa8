from unittest.mock import Mock

import pytest
import torch

from spwood_data import SpwoodError
from spwood_train import Run
from spwood_train.inference.predictor import load_predictor
from spwood_train.runtime import device
from spwood_train.runtime.device import retain_freed_memory
from spwood_train.runtime.torch_device import prepare_device, select_compute_dtype


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("avx2 sse4a", torch.float32),
        ("avx512_bf16", torch.float32),
        ("avx512_bf16 sse4a", torch.bfloat16),
        ("avx512_bf16 amx_bf16", torch.bfloat16),
    ],
)
def test_select_compute_dtype_uses_bfloat16_only_on_cpus_where_it_is_faster(
    monkeypatch, flags, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert select_compute_dtype.__wrapped__(torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("capability", "architectures", "advice"),
    [
        ((8, 9), "sm_75 sm_86 sm_90", None),
        ((9, 0), "sm_80 sm_90a", None),
        ((12, 0), "sm_90 compute_90", None),
        ((11, 0), "sm_101", None),
        ((9, 4), "gfx90a gfx942", None),
        ((6, 1), "sm_75 sm_120 compute_120", "an older"),
        ((8, 0), "sm_75 sm_86", "an older"),
        ((12, 0), "sm_50 sm_90", "a newer"),
    ],
)
def test_prepare_device_refuses_only_gpu_without_kernels(
    monkeypatch, capability, architectures, advice
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    if advice:
        with pytest.raises(SpwoodError, match=f"no kernels for Test GPU.*{advice}.*cpu"):
            prepare_device()
    else:
        assert prepare_device().type == "cuda"


def test_load_predictor_leaves_allocator_settings_unchanged(trained_run, monkeypatch):
    monkeypatch.setattr(device, "ctypes", ctypes := Mock())
    monkeypatch.setattr(device.platform, "libc_ver", lambda: ("glibc", "2.41"))
    load_predictor(Run.open(trained_run), "cpu")
    assert not ctypes.mock_calls
    retain_freed_memory()
    assert ctypes.CDLL().mallopt.called
