"""Run the GPU tests, and time each preset's training step and prediction on a GPU.

python benchmarks/gpu.py
"""

import gc
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import step
import torch

from spwood_data.tiling.windows import DEFAULT_TILE_SIZE
from spwood_train.config.loader import load_preset
from spwood_train.inference.predictor import Predictor
from spwood_train.modeling.detector import Detector
from spwood_train.runtime.torch_device import prepare_device

PRESETS, OBJECT_COUNTS = ["paper", "large", "small"], [20, 2000]


def measure_asynchronous_steps(preset, count, device, steps=96):
    """Return seconds per step without synchronization, GPU utilization and peak bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with step.set_up_training(preset, "mix", count, device) as (teacher_student, batches):

        def time_steps(steps):
            start = step.read_clock(device)
            for index in range(steps):
                teacher_student.train_step([next(batches)], 90_000 + index, 0.9)
            return (step.read_clock(device) - start) / steps

        time_steps(step.WARM_UP_CYCLES * teacher_student.config.schedule.backbone_interval)
        seconds = time_steps(steps)
        # Profiled separately, since the profiler slows the host.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            time_steps(8)
    kernel_seconds = sum(event.device_time_total for event in profile.key_averages()) / 8e6
    return seconds, kernel_seconds / seconds, torch.cuda.max_memory_reserved()


def measure_prediction(preset, device, tiles=400):
    """Return tiles per second, with NMS, and boxes per tile, from 300 candidates per tile."""
    config = load_preset(preset)
    model = Detector(config.model, step.CLASS_COUNT).to_device(device).eval()
    pixels = np.random.default_rng(0).integers(
        256, size=(DEFAULT_TILE_SIZE, DEFAULT_TILE_SIZE, 3), dtype=np.uint8
    )
    tile, output = torch.tensor(pixels[None], device=device), model.class_tower.output
    with torch.no_grad():
        output.bias.zero_()
        output.weight /= model(tile).logits.std()  # or rounding would tie them all
        output.bias += np.log(0.05 / 0.95) - model(tile).logits.flatten().topk(300).values[-1]
    classes = tuple(map(str, range(step.CLASS_COUNT)))
    predictor = Predictor(model, classes, np.zeros(step.CLASS_COUNT, bool), 1, config.detection)
    for count in (tiles // 10, tiles):
        start = time.perf_counter()
        detections = predictor.detect_windows(
            w for n in range(count) for w in predictor.iterate_windows(n, pixels)
        )
    return tiles / (time.perf_counter() - start), len(detections) / tiles


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("No CUDA device is present. Time the CPU with benchmarks/step.py.")
    tests = [sys.executable, "-m", "pytest", "-q", "tests/integration/test_gpu.py"]
    status = subprocess.run(tests, cwd=Path(__file__).resolve().parents[1]).returncode
    gpu = prepare_device("cuda")
    for name in PRESETS:
        speed, boxes = measure_prediction(name, gpu)
        print(
            f"{name}: {speed:.0f} tiles of {DEFAULT_TILE_SIZE} px a second, {boxes:.0f} boxes each"
        )
    for name, count in product(PRESETS, OBJECT_COUNTS):
        seconds, utilization, peak_bytes = measure_asynchronous_steps(name, count, gpu)
        details = f"{utilization:.0%} utilized, {peak_bytes / 1e9:.1f} GB"
        print(f"{name} {count:,}: {1000 * seconds:.1f} ms, {details}")
    step.main(PRESETS, ["mix"], OBJECT_COUNTS, 10, gpu)
    sys.exit(status)
