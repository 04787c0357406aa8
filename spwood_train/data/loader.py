"""Loading batches in worker processes."""

import atexit
import os
import sys
from collections.abc import Generator
from typing import Any

import torch

from spwood_data.errors import SpwoodError
from spwood_train.data.batch import Batch
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.runtime import distributed
from spwood_train.runtime.signals import block_stop_signals, ignore_stop_signals

_MAX_WORKER_COUNT = 8


def count_loader_workers(device: torch.device) -> int:
    """Return the number of loader processes. On a CPU they would only slow the network down."""
    free_cores = max(1, (os.process_cpu_count() or 1) // distributed.get_world_size() - 1)
    return 0 if device.type == "cpu" else min(_MAX_WORKER_COUNT, free_cores)


def load_batches(dataset: BatchDataset, start: int, device: torch.device) -> Generator[Batch]:
    """Yield this process's shard of the batches from index `start` on, until closed."""
    worker_count = count_loader_workers(device)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        sampler=range(start + distributed.get_rank(), sys.maxsize, distributed.get_world_size()),
        num_workers=worker_count,
        worker_init_fn=ignore_stop_signals,
        pin_memory=device.type == "cuda",
        # Forked workers share the labels, and do not run the user's script again.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
    )
    with block_stop_signals():  # a worker inherits the mask, so it is protected from its start
        iterator: Any = iter(loader)
    # At exit, multiprocessing would send the workers SIGTERM and then wait indefinitely.
    stop_workers = iterator._shutdown_workers if worker_count else lambda: None
    atexit.register(stop_workers)
    try:
        for batch in iterator:
            if isinstance(batch, SpwoodError):
                raise batch
            yield batch.to(device)
    finally:
        stop_workers()
        atexit.unregister(stop_workers)
