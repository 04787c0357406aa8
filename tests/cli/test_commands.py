import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from spwood_data import read_dataset
from spwood_data.formats.dota import write_dota
from spwood_data.formats.dota_results import write_detections
from spwood_data.structures.dataset import Dataset
from spwood_train import evaluate_run


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_commands_chain_through_default_inputs(dataset_directory, run_cli, train_options):
    def run_and_summarize(*arguments):
        """Return the input named in the first line of stdout, and the last line."""
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.stderr
        lines = result.stdout.replace(os.sep, "/").splitlines()
        return lines[0].partition(": ")[2], lines[-1]

    source = snapshot_directory(dataset_directory)
    split_path = "splits/overall-20-10"
    assert (
        run_and_summarize("split", "--method", "overall", "--partial", 20, "--sparse", 10)[1]
        == f"Wrote {split_path}"
    )
    assert run_and_summarize("weaken", "--to", "point") == (split_path, f"Wrote {split_path}-point")
    assert run_and_summarize("stats", "--csv", "counts.csv")[1] == "Wrote counts.csv"
    assert run_and_summarize("train", *train_options) == (
        f"{split_path}-point",
        "Wrote runs/overall-20-10-point",
    )
    first, last = run_and_summarize("eval")
    assert (first, "on 6 images (dota protocol: exact IoU" in last) == (
        "runs/overall-20-10-point",
        True,
    )
    assert run_and_summarize("weaken", "--mix", "1:1:1") == (
        split_path,
        f"Wrote {split_path}-mix-1-1-1",
    )
    assert source.items() <= snapshot_directory(dataset_directory).items()


def test_json_option_prints_only_json_on_stdout(dataset_directory, run_cli, train_options):
    assert run_cli("split", "--partial", 50, "--json").json["counts"]["labelled_images"] == 15
    assert run_cli("weaken", "--to", "hbox", "--json").json["weakened"]["mix"] == [0, 1, 0]
    assert len(run_cli("stats", "--json").json["inputs"]) == 3
    assert run_cli("train", *train_options, "--json").json["steps"] == 6
    assert run_cli("train", *train_options, "--json").json["path"].endswith("hbox-2")
    assert run_cli("show", "runs/single-50-100-hbox", "--limit", 2, "--json").json["pictures"] == 2
    assert run_cli("check", "--json").json["problems"] == []


def test_eval_of_saved_detections_equals_eval_of_the_run(trained_run, dataset_directory, run_cli):
    # The run is untrained, so half of its own detections serve as ground truth for a nonzero AP.
    detections = evaluate_run(trained_run, ".", device="cpu").detections
    shutil.rmtree("val/labelTxt")
    labels = replace(detections.objects[::2], score=np.ones(len(detections.objects[::2])))
    write_dota(
        Dataset.from_instances(detections.names, detections.classes, labels), Path("val/labelTxt")
    )

    options = ["--data", ".", "--device", "cpu", "--json"]
    expected = run_cli("eval", trained_run, "--out", "scores", *options).json
    assert 0.1 < expected["mAP"] < 0.99
    assert expected["protocol"] == {
        "name": "dota",
        "iou": 0.5,
        "metric": "voc07",
        "difficult": "ignore",
        "task": 1,
    }
    assert set(expected["classes"]["ship"]) == {"ap", "ap75", "ap50_95", "objects", "detections"}
    results = run_cli("eval", trained_run, "--detections", "scores", *options).json["results"]
    assert results == {str(trained_run): expected, "scores": expected}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("split nowhere", "nowhere does not exist"),
        ("split train/images", "no labelled object"),
        ("split --partial 0", "--partial is a percentage"),
        ("split --sparse 101", "--sparse is a percentage"),
        ("split --sparse nan", "--sparse is a percentage"),
        ("split --sparse lots", "--sparse"),
        ("split --method both", "--method"),
        ("split --subset test", "no subset 'test'"),
        ("split --out val --force", "is not a spwood split"),
        ("split --out . --force", "holds this command's input"),
        ("split --out val/labelTxt/val-000.txt/x", "val-000.txt"),
        ("weaken --to point", "holds no split"),
        ("weaken train --to point", "has no spwood.json"),
        ("weaken train", "--to hbox"),
        ("weaken train --mix 1:1", "three integers"),
        ("weaken train --mix 0:0:0", "not all zero"),
        ("weaken train --mix a:b:c", "list of integers"),
        ("stats nowhere", "nowhere does not exist"),
        ("stats --csv val/labelTxt/val-000.txt --force", "spwood did not write it"),
        ("train nowhere", "nowhere does not exist"),
        ("train --preset huge", "'--preset': 'huge' is not one of"),
        ("train --steps x", "'--steps': it must be a valid integer. See"),
        ("train --steps 0", "schedule.steps must be"),
        ("train --set loss.omgea=1", "Did you mean loss.omega"),
        ("train --config none.yaml", "none.yaml: No such file"),
        ("train --weights none.pt", "none.pt is not a safetensors file"),
        ("train --device cuda:99", "no usable device"),
        ("train --resume", "no run"),
        ("eval", "holds no run"),
        ("eval val", "has no spwood.json"),
        ("eval --detections val", "no Task1_"),
        ("eval --detections val --iou 50", "--iou is a fraction"),
        ("split --partial 10,0", "--partial is a percentage"),
        ("split --val 100", "must leave labelled scenes"),
        ("split --images none.json", "none.json: No such file"),
        ("weaken train --to point --jitter 80", "--jitter is a percentage"),
        ("stats --csv a.csv --report nowhere/a.html", "nowhere does not exist"),
        ("eval --detections val --task 3", "--task is 1"),
        ("check nowhere", "nowhere does not exist"),
        ("show train/labelTxt", "no image to draw on"),
        ("convert", "--to"),
        ("convert train/labelTxt --to yolo-obb", "has no image"),
        ("tile --gap 1024", "--gap must be"),
        ("tile --scale 0", "--scale (0.0) must be"),
        ("merge val", "no Task1_"),
        ("demo --out val --force", "is not a spwood demo"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_nothing(
    dataset_directory, run_cli, command, expected
):
    before = snapshot_directory(dataset_directory)
    result = run_cli(*command.split())
    assert result.exit_code != 0
    assert expected in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert snapshot_directory(dataset_directory) == before


@pytest.mark.parametrize(
    ("command", "path", "content", "expected"),
    [
        (
            "split",
            "train/labelTxt/train-003.txt",
            "\n1 2 3 4 5 6 7\n",
            "train-003.txt, line 2: the row has 7 numbers",
        ),
        ("train", "train/images/train-029.jpg", "\xff", "train-029.jpg: the file is truncated"),
        ("train", "train/labelTxt/lost.txt", "", "there is no image named 'lost'"),
    ],
)
def test_invalid_file_is_named_and_nothing_is_written(
    dataset_directory, run_cli, train_options, command, path, content, expected
):
    Path(path).write_text(content, encoding="latin-1")
    before = snapshot_directory(dataset_directory)
    options = train_options if command == "train" else []
    assert expected in run_cli(command, *options).stderr
    assert snapshot_directory(dataset_directory) == before


def test_train_requires_kind_for_axis_aligned_boxes(dataset_directory, run_cli, train_options):
    for path in Path("train/labelTxt").iterdir():
        path.write_text("10 10 50 10 50 30 10 30 ship 0\n")
    run_cli("split", "--partial", 50)
    assert "--kind hbox" in run_cli("train", *train_options).stderr
    assert "15 horizontal boxes" in run_cli("train", *train_options, "--kind", "hbox").stdout


def test_split_replaces_output_only_with_force(dataset_directory, run_cli):
    run_cli("split", "--partial", 10, "--out", "custom")
    assert "--force" in run_cli("split", "--partial", 50, "--out", "custom").stderr
    assert len(list(Path("custom/labelTxt").iterdir())) == 3
    assert run_cli("split", "--partial", 50, "--out", "custom", "--force").exit_code == 0
    assert len(list(Path("custom/labelTxt").iterdir())) == 15
    assert sorted(path.name for path in dataset_directory.iterdir()) == ["custom", "train", "val"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_split_keeps_earlier_output_after_failed_write(
    dataset_directory, run_cli, monkeypatch, failure
):
    def raise_failure(*_):
        raise failure

    run_cli("split", "--out", "custom")
    before = snapshot_directory(dataset_directory)
    monkeypatch.setattr("spwood_data.sampling.split_io.write_manifest", raise_failure)
    assert run_cli("split", "--out", "custom", "--force").exit_code != 0
    assert run_cli("split").exit_code != 0
    assert snapshot_directory(dataset_directory) == before


def test_stats_does_not_interpret_markup_in_class_names(write_files, run_cli):
    directory = write_files({"labelTxt/a.txt": "1 2 [red]x[/red]\n3 4 :smile:\n5 6 <script>\n"})
    stdout = run_cli("stats", directory).stdout
    assert all(name in stdout for name in ("[red]x[/red]", ":smile:", "<script>"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize(
    "command",
    ["split", "tile", "convert --to coco", "merge detections", "show", "stats --report r.html"],
)
def test_full_disk_prints_one_line_and_writes_nothing(dataset_directory, run_cli, command):
    import resource

    (dataset_directory / "detections").mkdir()
    write_detections(read_dataset(dataset_directory), dataset_directory / "detections")
    before = snapshot_directory(dataset_directory)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        result = run_cli(*command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert "File too large" in result.stderr
    assert snapshot_directory(dataset_directory) == before
