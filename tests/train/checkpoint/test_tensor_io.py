import itertools
import multiprocessing
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from spwood_train import Run
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE, lock_run_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture
def run(trained_run, tmp_path):
    return Run.open(shutil.copytree(trained_run, tmp_path / "run"))


def save_forever(run, has_saved):
    for step in itertools.count():
        # NumPy fills the tensor, because torch's thread pool does not survive a fork.
        run.save_tensors(CHECKPOINT_FILE, {"w": torch.from_numpy(np.full(2**19, step))}, step=step)
        has_saved.send(True)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_save_tensors_leaves_valid_checkpoint_after_sigkill(run):
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    expected_files, interrupted_count = set(run.folder.iterdir()), 0
    for _ in range(20):
        receiver, sender = context.Pipe(duplex=False)
        saver = context.Process(target=save_forever, args=(run, sender))
        saver.start()
        try:
            assert receiver.poll(30)
            time.sleep(rng.uniform(0, 0.02))
        finally:
            saver.kill()
            saver.join()
        tensors, metadata = run.load_tensors(CHECKPOINT_FILE)
        assert (tensors["w"] == metadata["step"]).all()
        interrupted_count += set(run.folder.iterdir()) != expected_files
        with lock_run_directory(run.folder):
            pass
        assert set(run.folder.iterdir()) == expected_files
    assert interrupted_count > 0


def test_load_tensors_leaves_file_unmapped(run):
    """Windows cannot replace a memory-mapped file, so a resumed run could not save."""
    tensors, _ = run.load_tensors(CHECKPOINT_FILE)
    assert tensors
    assert str(run.folder / CHECKPOINT_FILE) not in Path("/proc/self/maps").read_text()
