"""Time `spwood predict` on a CPU against Ultralytics YOLO26n-OBB on the same windows.

    python benchmarks/prediction.py RUN IMAGES [--yolo yolo26n-obb.pt] [--repeats 3] [--complete]

Each time is that of a whole process. The jobs alternate, and the median is reported. RUN is
exported first, as training does when it ends; --int8 is the default of a new `small` run.
Without --yolo, the peer is built from its YAML file with random weights: its network costs the
same, but it has no boxes to write. The peer gets the windows at the run's scale, and none of
spwood's coarser pyramid levels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from spwood_data.images.reader import ImageReader
from spwood_data.loading.image_names import find_images
from spwood_train import Run
from spwood_train.inference.predictor import load_predictor
from spwood_train.inference.sliding_window import WINDOW_LAYOUTS

PEER = "YOLO26n-OBB"


def describe_windows(run, images):
    """Return the input of `run_ultralytics_predict` in peers.py."""
    predictor = load_predictor(run, "cpu")
    layout = WINDOW_LAYOUTS[predictor.config.windows]
    windows = {
        str(path): layout.compute_windows(ImageReader(path), predictor.scale).tolist()
        for path in find_images(images).values()
    }
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.process_cpu_count())
    return {"windows": windows, "scale": predictor.scale, "threads": threads}


def time_process(arguments, directory):
    """Return the wall-clock seconds, the CPU seconds and the peak GB of one Python process."""
    environment = os.environ | {"YOLO_CONFIG_DIR": str(directory), "YOLO_OFFLINE": "true"}
    with (directory / "log").open("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, status
    if status:
        sys.exit((directory / "log").read_text())
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main(run, images, yolo, repeats, complete):

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        spwood = ["-m", "spwood_cli"]
        # In a child, since the peak memory of every later child would include that of the export.
        time_process([*spwood, "export", run, "--int8", "--out", directory / "a.onnx"], directory)
        job = describe_windows(Run.open(run), images)
        (windows_file := directory / "windows.json").write_text(json.dumps(job))
        bounds = np.concatenate(list(job["windows"].values())) * job["scale"]
        megapixels = (bounds[:, 2:] - bounds[:, :2]).prod(1).sum() / 1e6
        print(f"{len(bounds)} windows, {megapixels:.1f} megapixels, {job['threads']} threads")

        peers = Path(__file__).with_name("peers.py")
        jobs = {PEER: [peers, "ultralytics_predict", yolo, windows_file, directory / "yolo.txt"]}
        for command in [["predict", run, images], ["complete", run]][: 1 + complete]:
            options = ["--device=cpu", "--force", "--out", directory / command[0]]
            for mode in ("--no-int8", "--int8", "--int8 --skip-empty"):
                jobs[f"{command[0]} {mode}"] = [*spwood, *command, *options, *mode.split()]
        rounds = [[time_process(job, directory) for job in jobs.values()] for _ in range(repeats)]

    peer_seconds, peer_cpu_seconds, _ = np.median([times[0] for times in rounds], 0)
    for index, name in enumerate(jobs):
        seconds, cpu_seconds, peak = map(
            median, zip(*(times[index] for times in rounds), strict=True)
        )
        line = f"{name:<28} {seconds:6.1f} s {cpu_seconds:6.1f} s of CPU {peak:5.2f} GB"
        if name.startswith("predict"):
            line += f"  {peer_seconds / seconds:.2f} times as fast as {PEER}"
            line += f" ({peer_cpu_seconds / cpu_seconds:.2f} by CPU time)"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--yolo", default="yolo26n-obb.yaml", help="the peer's weights")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--complete", action="store_true", help="also time spwood complete")
    main(**vars(parser.parse_args()))
