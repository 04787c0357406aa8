import json
import os
import subprocess
import sys

import torch

from spwood_data import split, weaken
from spwood_train import Run
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE

TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --standalone"


def test_train_with_two_processes_matches_one_process(dataset_directory, train_options, run_cli):
    # Few images, since group norm pads each to a full window, which is slow.
    for pattern in ("val/*/val-00[2-5].*", "train/*/train-0[12]?.*"):
        for path in list(dataset_directory.glob(pattern)):
            path.unlink()
    labels = weaken(split(dataset_directory, partial=50, sparse=50).folder, mix=(1, 1, 1)).folder
    # Group norm, since batch norm's running statistics depend on the order of the batches.
    options = [
        "train",
        labels,
        *train_options,
        "--set=model.norm=group",
        "--set=model.refine=false",
        "--set=model.fine_limit=null",
        "--set=teacher.mine_at=[0.5]",
    ]
    options += ["--validate=1", "--json"]
    # The thread count sets the order of summation, and bfloat16 amplifies its rounding errors.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert run_cli(*options, "--out=single").json["steps"] == 6
    finally:
        torch.set_num_threads(thread_count)
    result = subprocess.run(
        [
            sys.executable,
            *TORCHRUN.split(),
            "-m",
            "spwood_cli",
            *map(str, options),
            "--out=sharded",
        ],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["steps"] == 6
    expected, actual = (Run.open(n).load_tensors(CHECKPOINT_FILE)[0] for n in ("single", "sharded"))
    assert actual.keys() == expected.keys()
    for key in (key for key in expected if key.startswith(("student.", "teacher."))):
        assert (actual[key] - expected[key]).float().abs().mean() < 2e-5, key
