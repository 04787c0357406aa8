"""Writing a run's metrics to `metrics.jsonl` and TensorBoard."""

import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from spwood_data.storage.atomic_write import write_file_atomically
from spwood_data.storage.files import read_lines, write_lines
from spwood_train.checkpoint.run_directory import EVENTS_DIRECTORY, METRICS_FILE


class MetricLogger:
    """Buffer metrics on their device until `flush`, so that a step never synchronizes a GPU.

    Args:
        directory: The run directory. None writes nothing, as on every rank but 0.
        step: The step of the checkpoint. Later entries are dropped, since those steps run again.
    """

    def __init__(self, directory: Path | None, step: int) -> None:
        self._pending: dict[str, list[Tensor]] = defaultdict(list)
        self._path: Path | None = None
        self._writer: SummaryWriter | None = None
        if directory:
            self._path = directory / METRICS_FILE
            self._writer = SummaryWriter(directory / EVENTS_DIRECTORY, purge_step=step + 1)
            rows = read_lines(self._path) if self._path.exists() else []
            # SIGKILL may have truncated the last line.
            kept = [row for row in rows if row.endswith("}") and json.loads(row)["step"] <= step]
            with write_file_atomically(self._path) as temporary_path:
                write_lines(temporary_path, kept)

    def add_metrics(self, metrics: dict[str, Tensor]) -> None:
        """Buffer scalar tensors by name."""
        for name, value in metrics.items():
            self._pending[name].append(value)

    def flush(self, step: int, seconds: float) -> dict[str, float]:
        """Log and return the finite means since the last flush."""
        means = {n: torch.stack(v).float().nanmean().item() for n, v in self._pending.items()}
        means = {name: value for name, value in means.items() if math.isfinite(value)}
        self._pending.clear()
        if self._path and self._writer:
            for name, value in means.items():
                self._writer.add_scalar(name, value, step)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "seconds": round(seconds, 2), **means}) + "\n")
        return means

    def add_image(self, name: str, pixels: np.ndarray | None, step: int) -> None:
        """Write (H, W, 3) RGB bytes to TensorBoard. None is ignored."""
        if self._writer and pixels is not None:
            self._writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
