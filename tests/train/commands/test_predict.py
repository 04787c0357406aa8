import json
import shutil
import zipfile

import numpy as np
import pytest
from pycocotools.coco import COCO

from spwood_data import SpwoodError, evaluate_files
from spwood_data.formats.dota_results import read_detections
from spwood_data.images.reader import read_image
from spwood_train import evaluate_run, predict
from spwood_train.inference import region_proposals, torch_network

from data_helpers import write_geotiff


def test_predict_writes_task1_files_that_match_evaluate_run(trained_run, tmp_path):
    val = trained_run.parents[1] / "val"
    prediction, expected = (
        predict(trained_run, val, out=tmp_path / "out"),
        evaluate_run(trained_run),
    )
    written = read_detections(prediction.folder).objects
    assert len(written) == len(expected.detections.objects) > 100
    assert np.sort(written.score) == pytest.approx(np.sort(expected.detections.objects.score))
    assert evaluate_files(prediction.folder, val).to_json() == expected.evaluation.to_json()
    with zipfile.ZipFile(prediction.folder / "Task1.zip") as archive:
        assert archive.namelist() == [f"Task1_{name}.txt" for name in expected.detections.classes]


def test_predict_writes_same_detections_in_every_format(
    trained_run, synthetic_dataset, tmp_path, run_cli
):
    pixels = read_image(synthetic_dataset / "val/images/val-000.jpg")
    scene = write_geotiff(tmp_path / "scene.tif", pixels.transpose(2, 0, 1))
    formats, out = ["--format=dota,geojson,coco", "--format=yolo-obb,pictures"], tmp_path / "out"
    result = run_cli(
        "predict", trained_run, scene, *formats, "--score=0.01", "--out", out, "--json"
    )
    features = json.loads((out / "detections.geojson").read_text())["features"]
    corners = np.array([feature["properties"]["pixel_corners"] for feature in features])
    annotations = list(COCO(out / "detections.json").anns.values())
    yolo = np.loadtxt(out / "labels/scene.txt")[:, 1:].reshape(-1, 4, 2) * 160
    assert len(read_detections(out).objects) == len(features) == result.json["objects"] > 5
    assert np.reshape([a["segmentation"] for a in annotations], (-1, 4, 2)) == pytest.approx(yolo)
    assert yolo == pytest.approx(corners, abs=0.006)
    assert all(0.01 <= annotation["score"] <= 1 for annotation in annotations)
    assert (out / "pictures/scene.jpg").is_file()


def test_predict_reports_and_skips_unreadable_image(
    trained_run, synthetic_dataset, tmp_path, run_cli
):
    directory = shutil.copytree(synthetic_dataset / "val/images", tmp_path / "images")
    intact = predict(trained_run, directory, out=tmp_path / "intact").detections
    broken = directory / "val-002.jpg"
    broken.write_bytes(broken.read_bytes()[:900])
    result = run_cli("predict", trained_run, directory, "--out", tmp_path / "out", "--json")
    assert (result.exit_code, result.json["unreadable"]) == (1, [str(broken)])
    assert "val-002.jpg: the file is truncated" in result.stderr
    assert result.json["objects"] == (intact.objects.image_index != 2).sum()
    with pytest.raises(SpwoodError, match="truncated"):
        predict(trained_run, broken, out=tmp_path / "none")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("images", "option", "cause"),
    [
        ("val/images", "--format=geojson", "needs a GeoTIFF"),
        ("val/images", "--format=kml", "not 'kml'"),
        ("val/labelTxt", "--tta", "contains no image"),
        ("missing", "--tta", "does not exist"),
    ],
)
def test_predict_names_invalid_argument(
    trained_run, dataset_directory, run_cli, images, option, cause
):
    result = run_cli("predict", trained_run, images, option)
    assert (result.exit_code, cause in result.stderr) == (1, True)


def test_skip_empty_acts_in_every_command_and_is_not_stored(
    trained_run, tmp_path, run_cli, monkeypatch
):
    val = trained_run.parents[1] / "val"
    monkeypatch.setattr(region_proposals, "propose_regions", lambda *_: np.zeros((0, 4)))
    expected_count = len(evaluate_run(trained_run).detections.objects)
    result = run_cli("predict", trained_run, val, "--skip-empty", "--out", tmp_path / "a", "--json")
    assert 0 < result.json["objects"] < expected_count
    metrics = run_cli("eval", trained_run, "--skip-empty", "--json").json
    assert metrics == evaluate_files(tmp_path / "a", val).to_json()
    assert len(evaluate_run(trained_run).detections.objects) == expected_count

    monkeypatch.setattr(torch_network, "CANDIDATES_PER_LEVEL", 100)  # fewer boxes to write
    options = [trained_run, "--score=0", "--force", "--out", tmp_path / "b", "--json"]
    sparse, exhaustive = (run_cli("complete", *options, *flags) for flags in (["--skip-empty"], []))
    assert sparse.json["objects"]["model-labelled"] < exhaustive.json["objects"]["model-labelled"]
