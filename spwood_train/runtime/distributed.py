"""Collective operations under `torchrun`. Each one also works in a single process."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from spwood_data.errors import SpwoodError


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[torch.device]:
    """Join torchrun's process group, if there is one, and yield this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # Python objects are sent with gloo, so that gathering them never synchronizes a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def gather_objects[Value](value: Value) -> list[Value]:
    """Return the `value` of every process, in rank order."""
    values: list[Any] = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_main_process[Value](action: Callable[[], Value]) -> Value:
    """Call `action` on rank 0 only. Every process returns its result or raises its SpwoodError."""
    outcome: Any = None
    try:
        outcome = None if get_rank() else action()
    except SpwoodError as error:
        outcome = error
    if isinstance(outcome := gather_objects(outcome)[0], SpwoodError):
        raise outcome
    return outcome


def get_rank_shard[Value](items: Sequence[Value]) -> Sequence[Value]:
    """Return this process's items. The shards of all ranks partition `items`."""
    return items[get_rank() :: get_world_size()]


def average_tensors(tensors: list[Any]) -> None:
    """Average over all processes, in place. Unlike DDP's hooks, this works with CUDA graphs."""
    if get_world_size() > 1:
        dist.all_reduce(means := torch.cat([t.flatten() for t in tensors]) / get_world_size())
        chunks = means.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, list(map(Tensor.view_as, chunks, tensors, strict=True)))
