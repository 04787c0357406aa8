"""Time the data commands as whole processes, beside dotadevkit and hotcoco.

    pip install hotcoco && pip install --no-deps dotadevkit
    python benchmarks/toolkit.py [WORKLOAD] [--only eval,tile] [--repeats 3] [--no-peers]

WORKLOAD holds labels/labelTxt, detections/Task1_*.txt and scenes/{images,labelTxt}. Without it,
one of DOTA's size is generated. spwood's time is the median of the repeats; a peer runs once.
Each is given as elapsed and as CPU time, and so is each ratio. spwood is first compiled to
bytecode, as pip does for an installed package.
"""

import argparse
import compileall
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

SPWOOD = [sys.executable, "-m", "spwood_cli"]
BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
EVAL_COMMAND = "eval --detections {0}/detections --data {0}/labels"
SPLIT_COMMAND = "split {} --method overall --partial 30 --sparse 20 --out out"
PEER_EVAL_ARGUMENTS = "in/detections in/labels/labelTxt"

# Name: spwood's command, the peers' jobs, and Python that makes any further input.
JOBS = {
    "help": ("--help", [], ""),
    "eval": (
        EVAL_COMMAND.format("in"),
        [f"devkit_eval {PEER_EVAL_ARGUMENTS}", f"hotcoco_eval {PEER_EVAL_ARGUMENTS}"],
        "",
    ),
    "split": (SPLIT_COMMAND.format("in/labels"), [], ""),
    "stats": ("stats in/labels", [], ""),
    "weaken": (
        "weaken sparse --to point --out out",
        [],
        "split('in/labels', method='overall', partial=30, sparse=20, out='sparse')",
    ),
    "weaken-all": ("weaken full --to point --out out", [], "split('in/labels', out='full')"),
    "tile": ("tile in/scenes --out out", ["devkit_tile in/scenes out"], ""),
    "merge": (
        "merge tiled --out out",
        ["devkit_merge tiled out"],
        "write_tile_detections(Path('in/detections'), Path('tiled'))",
    ),
    "convert": ("convert in/labels --to coco --out out", [], ""),
    "check": ("check in/scenes", [], ""),
    "show": ("show in/scenes --out out", [], ""),
    "stats-report": ("stats in/labels --report out", [], ""),
    "eval-report": (EVAL_COMMAND.format("in") + " --report out", [], ""),
    "dior-split": (SPLIT_COMMAND.format("dior"), [], "write_dior(Path('dior'))"),
    "eval-crowded": (
        EVAL_COMMAND.format("one"),
        [],
        "write_evaluation_set(Path('one'), 1, 20_000, 100_000, 7000)",
    ),
    "eval-spread": (
        EVAL_COMMAND.format("many"),
        [],
        "write_evaluation_set(Path('many'), 196, 20_000, 100_000, 500)",
    ),
}
GENERATE_WORKLOAD = (
    "write_evaluation_set(Path('in'), 1832, 137_532, 298_544, 1000); "
    "write_scenes(Path('in/scenes'))"
)


def run_setup(code):
    """Run `code` in another process, because a child's peak memory starts from its parent's."""
    imports = (
        f"import sys; sys.path.insert(0, {str(BENCHMARK_DIRECTORY)!r}); from pathlib import Path; "
        "from workload import *; from spwood_data import split\n"
    )
    subprocess.run([sys.executable, "-c", imports + code], check=True)


def measure_command(command):
    """Return elapsed and CPU seconds, peak MiB, MB of output, and the mAP if there is one."""
    output_path = Path("out")
    shutil.rmtree(output_path) if output_path.is_dir() else output_path.unlink(missing_ok=True)
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status and "Checked" not in output:
        sys.exit(f"{' '.join(command)} failed:\n{output[-2000:]}")
    output_size = sum(
        path.stat().st_size for path in [output_path, *output_path.rglob("*")] if path.is_file()
    )
    score = "".join(re.findall(r"mAP ([\d.]+)", output))
    return (
        seconds,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1024,
        output_size / 1e6,
        score,
    )


def print_result(name, seconds, cpu_seconds, memory, output_size, score, ratio=""):
    details = (f"wrote {output_size:.0f} MB  " if output_size > 0.5 else "") + (
        f"mAP {score}" if score else ""
    )
    times = f"{seconds:7.2f} s {cpu_seconds:7.2f} s CPU"
    print(f"{name:<16}{times} {memory:6.0f} MiB {ratio:>17}  {details}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default=",".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    for package in ("spwood_cli", "spwood_data"):
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        if arguments.workload:
            Path("in").symlink_to(arguments.workload)
        else:
            run_setup(GENERATE_WORKLOAD)
        for name in arguments.only.split(","):
            command, peers, setup = JOBS[name]
            if setup:
                run_setup(setup)
            runs = [measure_command(SPWOOD + command.split()) for _ in range(arguments.repeats)]
            seconds, cpu_seconds = (statistics.median(run[k] for run in runs) for k in (0, 1))
            print_result(name, seconds, cpu_seconds, *runs[-1][2:])
            for peer in [] if arguments.no_peers else peers:
                script = str(BENCHMARK_DIRECTORY / "peers.py")
                result = measure_command([sys.executable, script, *peer.split()])
                ratios = f"{result[0] / seconds:.1f}x, {result[1] / cpu_seconds:.1f}x CPU"
                print_result(f"  {peer.split()[0]}", *result, ratios)
