"""Time the sizing of point labels, and score the boxes against the rotated boxes of the points.

    OMP_NUM_THREADS=1 python benchmarks/point_sizing.py SPLIT... [--preset small] [--classes]

Each SPLIT holds rotated boxes, as `spwood split` writes them, and is weakened to points here.
The time is the CPU time of `prepare_training_set` with an empty cache, so it includes decoding the
images, and for the first SPLIT importing the segmenter.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data import read_dataset
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.iou import compute_iou
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import load_preset
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime.device import retain_freed_memory


def measure_sizing(truth, config):
    """Return the CPU seconds, and the IoU of each point's box with its true box."""
    points = weaken_labels(truth, (0, 0, 1))
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["SPWOOD_CACHE"] = cache_directory
        start = time.process_time()
        training_set = prepare_training_set(points, config)
        seconds = time.process_time() - start
    images = training_set.image_cache
    factors = images.scale * np.array(images.factors)[truth.objects.image_index, None]
    ious = compute_iou(compute_corners(training_set.boxes) / factors, truth.objects.corners)
    return seconds, ious


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("splits", nargs="+", type=Path, metavar="SPLIT")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--classes", action="store_true", help="also print each class")
    arguments = parser.parse_args()
    retain_freed_memory()
    print(f"{'':<24}Points  Seconds  IoU 0.5 by class  by point  Mean IoU")
    for path in arguments.splits:
        truth = read_dataset(path)
        truth = replace(truth, objects=truth.objects[~truth.objects.is_degenerate])
        seconds, ious = measure_sizing(truth, load_preset(arguments.preset).data)
        indices = truth.objects.class_index
        class_ious = {truth.classes[index]: ious[indices == index] for index in np.unique(indices)}
        class_mean = np.mean([np.mean(values >= 0.5) for values in class_ious.values()])
        rows = [(path.name, ious, f"{seconds:9.1f}{class_mean:18.3f}")]
        rows += [(f"  {name}", values, "") for name, values in class_ious.items()]
        for name, values, columns in rows if arguments.classes else rows[:1]:
            quality = f"{np.mean(values >= 0.5):10.3f}{values.mean():10.3f}"
            print(f"{name:<24}{len(values):6}{columns:27}{quality}", flush=True)
