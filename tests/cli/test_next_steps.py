import shlex
import shutil
from pathlib import Path

import pytest

from spwood_data import read_dataset
from spwood_data.formats.dota_results import write_detections

from data_helpers import format_square_corners


@pytest.fixture
def follow_suggestions(run_cli, train_options):
    """Run a command and then `count` successive suggestions, and return the suggested names."""

    def follow(count, *arguments):
        names = []
        for _ in range(count + 1):
            names.append(arguments[0])
            result = run_cli(*arguments, *(train_options if arguments[0] == "train" else []))
            assert (result.exit_code, "Next:" in result.stdout) == (0, False), result.stderr
            arguments = shlex.split(result.stderr.partition("Next: spwood ")[2])
        return names[1:]

    return follow


def test_suggestions_lead_from_split_to_completed_labels(
    dataset_directory, follow_suggestions, run_cli
):
    names = follow_suggestions(5, "split", "--partial", 20, "--out", "it's my split")
    assert names == ["train", "eval", "complete", "show", "stats"]
    assert run_cli("eval").stderr == ""  # complete would now need --force


def test_train_suggests_complete_without_validation_set(dataset_directory, follow_suggestions):
    shutil.rmtree("val")
    assert follow_suggestions(2, "stats") == ["train", "complete"]


def test_split_does_not_suggest_train_without_images(dataset_directory, follow_suggestions):
    shutil.rmtree("train/images")
    shutil.rmtree("val")
    assert follow_suggestions(2, "split") == ["stats", "check"]


def test_split_does_not_suggest_train_for_ambiguous_boxes(dataset_directory, follow_suggestions):
    for path in Path("train/labelTxt").iterdir():
        path.write_text(f"{format_square_corners(10)} ship 0\n")
    assert follow_suggestions(2, "split") == ["stats", "check"]


@pytest.mark.parametrize("to", ["coco", "mmrotate"])
def test_convert_suggests_check(dataset_directory, follow_suggestions, to):
    options = ["--size", 160, "--gap", 0] if to == "mmrotate" else []
    assert follow_suggestions(2, "convert", "--to", to, *options) == ["check", "stats"]


def test_suggestions_lead_from_tiles_to_report(dataset_directory, follow_suggestions):
    assert follow_suggestions(1, "tile", "--size", 96, "--gap", 32, "--out", "tiles/a") == ["stats"]
    (detections := dataset_directory.parent / "detections").mkdir()
    write_detections(read_dataset("tiles/a", subset=["val"]), detections)
    assert follow_suggestions(2, "merge", detections) == ["eval", "eval"]
    assert Path("evaluation.html").is_file()


def test_predict_suggests_drawing_detections(trained_run, dataset_directory, follow_suggestions):
    assert follow_suggestions(1, "predict", trained_run, "val/images/val-000.jpg") == ["predict"]
    assert len(list(Path("predictions").glob("*/pictures/*.jpg"))) == 1


@pytest.mark.parametrize("command", [["check"], ["tile", "--size", 160, "--gap", 0]])
def test_suggested_stats_names_subset_without_train(dataset_directory, follow_suggestions, command):
    Path("train").rename("test")
    assert follow_suggestions(2, *command) == ["stats", "check"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [(["check"], ["stats", "train", "eval"]), (["split", "--sparse", 50], ["train", "eval"])],
)
def test_suggestions_keep_label_source(dataset_directory, follow_suggestions, command, expected):
    for subset in ("train", "val"):
        shutil.copytree(f"{subset}/labelTxt", f"{subset}/labelTxt-v1.5")
        Path(subset, "labelTxt").rename(f"{subset}/labelTxt-v1.0")
        min(Path(subset, "labelTxt-v1.0").iterdir()).write_text("")
    assert follow_suggestions(len(expected), *command, "--labels", "v1.5") == expected


def test_eval_suggestion_keeps_device(trained_run, dataset_directory, run_cli):
    assert run_cli("eval", trained_run, "--device", "cpu").stderr.endswith(" --device cpu\n")
