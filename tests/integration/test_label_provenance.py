"""Commands reject labels that fail `check`, and track the provenance of their labels."""

import shutil
from pathlib import Path

import cv2
import pytest

from spwood_data import SpwoodError, check, convert, read_dataset, split, stats, weaken
from spwood_data.formats.dota_results import write_detections
from spwood_train import Run, complete, evaluate_run, train
from spwood_train.inference import torch_network

from conftest import TINY_SETTINGS


def write_map_coordinates(subset):
    for path in Path(subset, "labelTxt").iterdir():
        path.write_text("500010 4000020 500050 4000040 ship\n")


def write_degrees(subset):
    for path in Path(subset, "labelTxt").iterdir():
        path.write_text("12.490 41.890 12.494 41.893 ship\n")


def halve_images(subset):
    for path in Path(subset, "images").iterdir():
        cv2.imwrite(path, cv2.imread(path)[::2, ::2])


def flatten_boxes(subset):
    for path in Path(subset, "labelTxt").iterdir():
        path.write_text("10 10 50 10 ship\n")


@pytest.fixture(scope="module")
def dataset_with_run(synthetic_dataset, backbone_weights, tmp_path_factory):
    """A dataset that contains a finished run on its training subset."""
    root = shutil.copytree(synthetic_dataset, tmp_path_factory.mktemp("with-run") / "data")
    options = {"settings": TINY_SETTINGS, "weights": backbone_weights, "device": "cpu"}
    train(root, **options, steps=1, out=root / "runs/run")
    return root


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (write_map_coordinates, "map coordinates"),
        (write_degrees, "map coordinates in degrees"),
        (halve_images, "resized or cropped after labelling"),
        (flatten_boxes, "no area"),
    ],
)
def test_commands_reject_labels_that_fail_check(
    dataset_with_run, run_cli, train_options, tmp_path, monkeypatch, corrupt, cause
):
    monkeypatch.chdir(shutil.copytree(dataset_with_run, tmp_path / "data"))
    write_detections(read_dataset(".", subset=["val"]), tmp_path)
    corrupt("train")
    corrupt("val")
    assert cause in run_cli("check").stdout
    for command in (
        ["train", *train_options],
        ["convert", "--to", "coco"],
        ["tile"],
        ["eval"],
        ["eval", "--detections", tmp_path],
        ["complete"],
    ):
        result = run_cli(*command)
        assert (command, result.exit_code, cause in result.stderr) == (command, 1, True)


def test_convert_skips_and_counts_degenerate_boxes(dataset_directory, run_cli):
    object_count = check(dataset_directory).object_count
    with Path("train/labelTxt/train-000.txt").open("a") as file:
        file.write("0 0 1 1 2 2 3 3 ship 0\n")
    assert run_cli("check").exit_code == 0
    result = run_cli("convert", "--to", "coco", "--json")
    assert (result.json["objects"], "1 box without area" in result.stderr) == (object_count, True)


def test_split_and_train_reject_validation_image_in_training_set(dataset_directory, train_kwargs):
    shutil.copy("val/images/val-000.jpg", "train/images/copy.jpg")
    for command in (split, lambda path: train(path, **train_kwargs)):
        with pytest.raises(SpwoodError, match="'val-000' of val is the same scene as 'copy'"):
            command(dataset_directory)


def test_split_holds_out_copies_of_held_out_images(dataset_directory):
    for path in sorted(Path("train/images").iterdir()):
        shutil.copy(path, path.with_stem(f"copy-{path.stem}"))
    result = split("train", val=20)
    names = {name.removeprefix("copy-") for name in read_dataset(result.folder).names}
    assert (len(names), names & set(result.manifest["held_out"])) == (24, set())


@pytest.fixture
def flat_directory(dataset_directory):
    """The training images with their label files beside them, as a labelling tool leaves them."""
    shutil.copytree("train/images", dataset_directory.parent / "flat")
    return shutil.copytree("train/labelTxt", dataset_directory.parent / "flat", dirs_exist_ok=True)


def test_split_is_complete_only_for_release_or_if_declared(dataset_directory, flat_directory):
    def is_complete(source, **options):
        return split(source, force=True, **options).manifest["complete"]

    assert is_complete(dataset_directory)
    assert is_complete(convert(dataset_directory, "dior").folder)
    assert not is_complete(flat_directory)
    assert is_complete(flat_directory, complete_labels=True)
    assert not is_complete(convert(flat_directory, "dota").folder)
    assert not is_complete(convert(split(dataset_directory, sparse=50).folder, "dota").folder)
    Path("train/labelTxt/train-000.txt").write_text("5 5 ship\n")
    assert not is_complete(dataset_directory)
    Path("train/labelTxt/train-000.txt").unlink()
    assert not is_complete(dataset_directory)


def test_evaluate_run_rejects_possibly_incomplete_held_out_scenes(flat_directory, train_kwargs):
    run = train(split(flat_directory, val=20).folder, **train_kwargs | {"steps": 1}).run.folder
    with pytest.raises(SpwoodError, match="--complete-labels"):
        evaluate_run(run)
    split(flat_directory, val=20, complete_labels=True, force=True)
    assert evaluate_run(run).evaluation.image_count == 6


@pytest.mark.parametrize("command", [["train"], ["weaken", "--to", "hbox"]])
@pytest.mark.parametrize("change", ["add", "rename"])
def test_commands_reject_stale_default_split(dataset_directory, run_cli, command, change):
    labels = split(dataset_directory, sparse=50).folder
    path = Path("train/labelTxt/train-000.txt")
    text = path.read_text()
    path.write_text(text + "5 5 ship\n" if change == "add" else text.replace(" 0\n", "s 0\n"))
    assert "have changed since" in run_cli(*command).stderr
    assert run_cli("weaken", labels, "--to", "point").exit_code == 0


def test_train_in_parent_directory_names_existing_split(dataset_directory, run_cli, monkeypatch):
    monkeypatch.chdir(dataset_directory.parent)
    assert run_cli("split", "data", "--sparse", 25, "--val", 40).exit_code == 0
    assert "spwood train data/splits/single-100-25-val40 " in run_cli("train").stderr


def test_evaluate_run_recognizes_training_images_by_content(trained_run, tmp_path):
    source = Run.open(trained_run).resolve_path("source")
    for directory in ("images", "labelTxt"):
        (tmp_path / directory).mkdir()
    for index, path in enumerate(sorted(source.glob("train/images/*"))[:4]):
        cv2.imwrite(tmp_path / f"images/{index}.png", cv2.imread(path))
        shutil.copy(source / f"train/labelTxt/{path.stem}.txt", tmp_path / f"labelTxt/{index}.txt")
    with pytest.raises(SpwoodError, match="trained on every labelled image"):
        evaluate_run(trained_run, tmp_path)
    shutil.copytree(source / "val", tmp_path, dirs_exist_ok=True)
    result = evaluate_run(trained_run, tmp_path)
    assert (result.evaluation.image_count, result.training_image_count) == (6, 4)


def test_eval_rejects_model_labeled_ground_truth(trained_run, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_network, "CANDIDATES_PER_LEVEL", 10)  # fewer boxes to write
    completion = complete(trained_run, out=tmp_path / "completed")
    write_detections(completion.completion.dataset, tmp_path)
    converted = convert(completion.folder, "coco", out=tmp_path / "converted").folder
    for path in (
        completion.folder,
        completion.folder / "review",
        completion.folder / "labelTxt",
        converted,
    ):
        for source in ([trained_run], ["--detections", tmp_path]):
            assert "model-labelled" in run_cli("eval", *source, "--data", path).stderr


def test_stats_compares_split_with_its_source_subsets(dataset_directory):
    weaken(split(dataset_directory, subset=["train", "val"], sparse=50).folder, to="point")
    assert [(s.is_split, s.image_count) for s in stats([dataset_directory])] == [
        (False, 36),
        (True, 36),
        (True, 36),
    ]
    split(dataset_directory, sparse=50)
    summaries = stats([dataset_directory])
    assert [summary.image_count for summary in summaries] == [36, 36, 36, 30, 30]
    assert summaries[0].total.kept == summaries[1].total.source != summaries[3].total.kept
    assert [s.total.difference for s in summaries] == [None, None, 0, None, None]
