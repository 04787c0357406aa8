import csv
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from spwood_data import Dataset, EvaluationProtocol, SpwoodError
from spwood_data.formats.dota import write_dota
from spwood_data.storage.checksums import EVALUATIONS_DIRECTORY
from spwood_train import Run, evaluate_run, results, train
from spwood_train.inference.predictor import Predictor

RUN = Path("runs/run")


@pytest.fixture(scope="module")
def scored_directory(trained_run, tmp_path_factory):
    """A dataset with an evaluated run. Half of the run's detections are its two val labels."""
    root = tmp_path_factory.mktemp("scored") / "data"
    shutil.copytree(trained_run.parents[1], root, ignore=shutil.ignore_patterns("checkpoint.*"))
    for path in root.glob("val/*/val-00[2-9].*"):
        path.unlink()
    detections = evaluate_run(root / RUN, device="cpu").detections
    labels = replace(detections.objects[::2], score=np.ones(len(detections.objects[::2])))
    shutil.rmtree(root / "val/labelTxt")
    truth = Dataset.from_instances(detections.names, detections.classes, labels)
    write_dota(truth, root / "val/labelTxt")
    evaluate_run(root / RUN)
    return root


@pytest.fixture
def inference_calls(scored_directory, tmp_path, monkeypatch):
    """Work in a copy of `scored_directory`, and list the calls that run the network."""
    monkeypatch.chdir(shutil.copytree(scored_directory, tmp_path / "data"))
    calls, detect_dataset = [], Predictor.detect_dataset

    def record_call(predictor, dataset, *arguments, **options):
        if "select_windows" not in options:  # `train` passes that to estimate score thresholds
            calls.append(1)
        return detect_dataset(predictor, dataset, *arguments, **options)

    monkeypatch.setattr(Predictor, "detect_dataset", record_call)
    return calls


def shift_class_bias(directory, offset):
    run = Run.open(directory)
    tensors, metadata = run.load_tensors("weights.safetensors")
    tensors["class_tower.output.bias"][0] += offset
    run.save_tensors("weights.safetensors", tensors, **metadata)


def copy_run(name, **config_changes):
    directory = shutil.copytree(RUN, RUN.with_name(name))
    config = yaml.safe_load((directory / "config.yaml").read_text())
    for key, value in config_changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory


def get_mean_ap(**options):
    return results(**options)["mAP"].item()


def test_results_reuses_detections_for_other_protocol_and_labels(inference_calls):
    first = get_mean_ap()
    assert 0.1 < first < 0.99
    protocol = EvaluationProtocol(metric="all-point")
    assert get_mean_ap(protocol=protocol) != first
    path = Path("val/labelTxt/val-000.txt")
    path.write_text("\n".join(path.read_text().splitlines()[::2]))
    changed = get_mean_ap()
    assert changed != first
    assert not inference_calls
    shutil.rmtree(RUN / EVALUATIONS_DIRECTORY)
    assert evaluate_run(RUN).evaluation.mean_ap == changed
    assert len(inference_calls) == 1


def test_results_repeats_inference_for_changed_weights_or_images(inference_calls):
    first = get_mean_ap()
    shift_class_bias(RUN, -1)
    second = get_mean_ap()
    images = sorted(Path("val/images").iterdir())
    contents = [path.read_bytes() for path in images]
    for path, content in zip(images, reversed(contents), strict=True):
        path.write_bytes(content)
    assert len({first, second, get_mean_ap()}) == 3
    assert len(inference_calls) == 2


def test_evaluate_run_survives_damaged_or_unwritable_store(inference_calls, caplog):
    expected = get_mean_ap()
    for path in (RUN / EVALUATIONS_DIRECTORY).iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert get_mean_ap() == expected
    shutil.rmtree(RUN / EVALUATIONS_DIRECTORY)
    (RUN / EVALUATIONS_DIRECTORY).touch()  # permissions would not stop root
    assert evaluate_run(RUN).evaluation.mean_ap == expected
    assert caplog.text.count("Cannot store the evaluation") == 1


def test_results_averages_seeds_and_separates_settings(inference_calls, caplog):
    shift_class_bias(copy_run("seed1", seed=1), -1)
    copy_run("omega", loss={"omega": 0.4})
    (copy_run("stopped", seed=2) / "weights.safetensors").unlink()
    table = results().set_index("settings")
    scores = [evaluate_run(RUN.with_name(name)).evaluation.mean_ap for name in ("run", "seed1")]
    assert table["seeds"].to_dict() == {"loss.omega=0.2": 2, "loss.omega=0.4": 1}
    row = table.loc["loss.omega=0.2"]
    assert row["mAP"] == pytest.approx(statistics.mean(scores))
    assert row["mAP_std"] == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5)
    assert row["mAP_std"] > 0
    assert (row["method"], row["annotations"], row["ratio"]) == ("Single", "R:H:P=1:1:1", "50-50")
    label_files = Run.open(RUN).resolve_path("data").glob("labelTxt/*")
    assert row["labels"] == sum(len(path.read_text().splitlines()) for path in label_files)
    assert "stopped: not finished" in caplog.text


def test_results_separates_ground_truths(inference_calls):
    other = copy_run("other", seed=1)
    shutil.rmtree(other / EVALUATIONS_DIRECTORY)
    shutil.copytree("val", "../elsewhere")
    Path("../elsewhere/labelTxt/val-000.txt").write_text("")
    evaluate_run(other, "../elsewhere")
    assert results()["dataset"].tolist() == ["data val, 2 images", "elsewhere, 2 images"]
    assert results(data="../elsewhere")["seeds"].tolist() == [2]


def test_results_uses_stored_scores_of_run_without_its_dataset(inference_calls, tmp_path, caplog):
    expected = get_mean_ap()
    copy = shutil.copytree(RUN, tmp_path / "laptop/runs/run")
    shutil.rmtree("val")
    with pytest.raises(SpwoodError, match="no labelled val"):
        results()
    assert get_mean_ap(runs=copy) == expected
    assert "last stored score" in caplog.text


def test_results_command_prints_only_table_without_importing_torch(inference_calls):
    code = (
        "import atexit, sys; from spwood_cli.app import main; "
        "atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", code, "results", "--format", "csv", "--published", "9"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr.splitlines()[-1] == "False"
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert float(rows[0]["mAP"]) == get_mean_ap()
    assert [row["source"] for row in rows] == ["spwood", *["SPWOOD paper, Table 9"] * 12]


def test_results_command_replaces_only_its_own_file(inference_calls, run_cli):
    assert run_cli("results", "--out", "table.tex").exit_code == 0
    assert r"\begin{tabular}" in Path("table.tex").read_text("utf-8")
    assert "--force" in run_cli("results", "--out", "table.tex").stderr
    cells = run_cli("results", "--out", "table.tex", "--force", "--json").json["results"]
    assert cells[0]["runs"] == [str(RUN)]
    columns = "source dataset protocol method annotations ratio settings seeds mAP mAP_std mAP75 "
    columns += "mAP75_std mAP50_95 mAP50_95_std labels seconds runs"
    assert list(cells[0]) == [*columns.split(), "classes"]
    assert [name for name in results() if "/" not in name] == columns.split()


def test_train_command_with_table_can_be_repeated(inference_calls, run_cli, train_options):
    command = ["train", *train_options, "--steps=1", "--table=table.csv", "--json"]
    assert "no labelled val" in run_cli(*command, "val").stderr
    assert not Run.open("runs/val-seed0").is_started
    expected = {"path": str(Path("runs/data-seed0")), "data": ".", "seed": 0}
    for action in ("train", "skip"):
        result = run_cli(*command, ".").json
        assert result == {"runs": [expected | {"action": action}], "table": "table.csv"}
    assert len(inference_calls) == 1
    assert len(Path("table.csv").read_text("utf-8").splitlines()) == 2


def test_train_force_deletes_stored_evaluations(dataset_directory, train_kwargs, caplog):
    directory = train("val", **train_kwargs | {"steps": 1}).run.folder
    (directory / EVALUATIONS_DIRECTORY).mkdir()
    (directory / EVALUATIONS_DIRECTORY / "scores-0.json").touch()
    train("val", **train_kwargs | {"steps": 1}, force=True)
    assert not (directory / EVALUATIONS_DIRECTORY).exists()
    assert "Kept" not in caplog.text
