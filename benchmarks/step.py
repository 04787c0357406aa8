"""Time a training step, loading included, against its forward and backward passes alone.

    python benchmarks/step.py [--preset paper] [--labels rbox mix] [--objects 20 2000] [--steps 3]

The `paper` step is one GPU's half of the published batch: two labeled 1024 px tiles in two views,
and one unlabeled tile for student and teacher. Speed depends on neither pixels nor weights, so
this needs no dataset and no download. The two measurements alternate, on the same batches.
"""

import argparse
import contextlib
import resource
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from spwood_data import Dataset, Instances
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.codecs import write_image
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import apply_overrides, load_preset
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.data.loader import load_batches
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.modeling.detector import Detector
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime.cuda_graph import CudaGraphRunner
from spwood_train.runtime.device import retain_freed_memory
from spwood_train.runtime.torch_device import describe_device, prepare_device

MIXES = {"rbox": (1, 0, 0), "hbox": (0, 1, 0), "point": (0, 0, 1), "mix": (1, 1, 1)}
CLASS_COUNT = 15
WARM_UP_CYCLES = 4  # on a GPU


def create_dataset(directory, side, count):
    rng = np.random.default_rng(0)
    write_image(directory / "a.bmp", rng.integers(256, size=(side, side, 3), dtype=np.uint8))
    boxes = rng.uniform([0, 0, 20, 8, 0], [side, side, 50, 20, 3], (count, 5))
    objects = Instances.from_arrays(
        0, rng.integers(CLASS_COUNT, size=count), compute_corners(boxes)
    )
    return replace(
        Dataset.from_instances(["a"], [*map(str, range(CLASS_COUNT))], objects),
        paths=(directory / "a.bmp",),
    )


def read_clock(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def set_up_training(preset, label_set, count, device):
    """Yield a `TeacherStudent`, and batches from a random image with `count` objects."""
    overrides = {"segmented_points": 0, "scale": 1, "zoom": [1, 1], "object_size": 32}
    config = apply_overrides(load_preset(preset), {"data": overrides})
    with tempfile.TemporaryDirectory() as directory:
        dataset = weaken_labels(
            create_dataset(Path(directory), config.data.tile, count), MIXES[label_set]
        )
        batches = load_batches(
            BatchDataset(prepare_training_set(dataset, config.data), config), 0, device
        )
        with contextlib.closing(batches):
            yield (
                TeacherStudent(Detector(config.model, CLASS_COUNT).to_device(device), config),
                batches,
            )


def time_step(teacher_student, batches, device, steps):
    """Return the seconds of a step, its network passes and loading: medians over Muon's cycles."""

    @CudaGraphRunner  # as the step is, or on a GPU it would be the slower of the two
    def run_network_passes(labeled_images, unlabeled_images):
        if len(unlabeled_images):
            with torch.no_grad():
                teacher_student.teacher(unlabeled_images)
        predictions = teacher_student.student(torch.cat([labeled_images, unlabeled_images]))
        total = sum(
            output.mean() for output in vars(predictions).values() if torch.is_tensor(output)
        )
        return torch.autograd.grad(total, [*teacher_student.parameters.values()])[0]

    cycle, times = teacher_student.config.schedule.backbone_interval, []
    warm_up = WARM_UP_CYCLES if device.type != "cpu" else min(1, steps - 1)
    for index in range(cycle * (warm_up + steps)):
        start, batch = read_clock(device), next(batches)
        loaded = time.perf_counter()
        teacher_student.train_step([batch], 90_000 + index, 0.9)
        middle = read_clock(device)
        run_network_passes(batch.labeled_images, batch.unlabeled_images)
        times.append((middle - start, read_clock(device) - middle, loaded - start))
    return np.median(np.reshape(times, (-1, cycle, 3)).mean(1)[warm_up:], 0)


def main(presets, labels, objects, steps, device):
    print(describe_device(device))
    for preset, label_set, count in product(presets, labels, objects):
        with set_up_training(preset, label_set, count, device) as (teacher_student, batches):
            step_seconds, network_seconds, loading = time_step(
                teacher_student, batches, device, steps
            )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            f"{preset} {label_set} {count:,} objects: {1000 * step_seconds:,.1f} ms, "
            f"{step_seconds / network_seconds:.2f} times the network passes' "
            f"{1000 * network_seconds:,.1f} ms; loading {1000 * loading:,.1f} ms; "
            f"host's peak so far {peak / 1e9:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    retain_freed_memory()  # as the CLI does
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", nargs="+", default=["small", "paper"])
    parser.add_argument("--labels", nargs="+", default=list(MIXES), choices=MIXES)
    parser.add_argument("--objects", nargs="+", type=int, default=[20, 2000])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = prepare_device(arguments.device)
    main(arguments.preset, arguments.labels, arguments.objects, arguments.steps, device)
