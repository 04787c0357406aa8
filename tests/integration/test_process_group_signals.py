import os
import signal
import subprocess
import sys

import pytest

from spwood_train import Run
from spwood_train.checkpoint.run_directory import CHECKPOINT_FILE

# Trains twice. Each step waits until the test has signaled the process group. The script has no
# `__main__` guard, so loader workers that imported it again would print extra lines.
TRAINER_SCRIPT = """
import multiprocessing, sys, torch
print("started", flush=True)
from spwood_cli.app import main
from spwood_train.data import loader
from spwood_train.engine.teacher_student import TeacherStudent

assert loader.count_loader_workers(torch.device("cuda")) > 0
loader.count_loader_workers = lambda device: 2
train_step = TeacherStudent.train_step

def step_after_signal(*arguments):
    print("workers", len(multiprocessing.active_children()), file=sys.__stdout__, flush=True)
    sys.stdin.readline()
    return train_step(*arguments)

TeacherStudent.train_step = step_after_signal
for name in ("SIGTERM", "SIGINT"):
    try:
        main([*sys.argv[1:], "--json", "--out", name])
    except SystemExit as error:
        print("status", error.code, len(multiprocessing.active_children()), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks its loader workers")
def test_train_saves_checkpoint_when_group_with_workers_is_signaled(
    dataset_directory, train_options
):
    (dataset_directory / "script.py").write_text(TRAINER_SCRIPT)
    command = [sys.executable, "script.py", "train", "val", *map(str, train_options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == "started\n"
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                assert trainer.stdout.readline() == "workers 2\n"
                if (
                    signal_number == signal.SIGTERM
                ):  # timeout(1) signals the process, then its group
                    trainer.send_signal(signal_number)
                os.killpg(trainer.pid, signal_number)
                print(file=trainer.stdin, flush=True)
                assert trainer.stdout.readline() == "status 130 0\n"
                assert Run.open(signal_number.name).load_tensors(CHECKPOINT_FILE)[1]["step"] == 1
            assert trainer.wait(30) == 0
        finally:
            trainer.kill()
