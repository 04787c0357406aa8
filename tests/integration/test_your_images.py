"""Runs the commands of docs/your-images.md, with a simulated user between them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from layer_helpers import edit_layer, write_layer, write_raster

from spwood_data import read_dataset
from spwood_data.images.reader import read_image
from spwood_data.synthetic import generate_dataset
from spwood_train import Run

MANUAL = (Path(__file__).parents[2] / "docs/your-images.md").read_text("utf-8")
SIZE = 128


@pytest.fixture
def truth(tmp_path, monkeypatch):
    generate_dataset(tmp_path / "truth", train=2, val=1, size=SIZE)
    monkeypatch.chdir(tmp_path)
    return read_dataset(tmp_path / "truth")


@pytest.fixture
def run_section(run_cli, train_options):
    def run_commands(title, answer=None):
        section = MANUAL.split(f"## {title}\n")[1].split("\n## ")[0]
        outputs = []
        for line in re.findall(r"^spwood (.+)$", section, re.MULTILINE):
            arguments = shlex.split(line)
            if arguments[0] == "train":
                arguments += (
                    ["--steps", 1] if "--init" in arguments else [*train_options, "--steps", 1]
                )
            if arguments[0] == "suggest":
                arguments += ["--count", 5]
            result = run_cli(*arguments)
            assert result.exit_code == 0, result.stderr
            outputs.append(result.stdout)
            if arguments[0] == "suggest":
                answer()
        return outputs

    return run_commands


def list_clicks(truth):
    """Return the image index, the center and the class of three objects."""
    objects = truth.objects[np.array([0, 1, -1])]
    classes = np.take(truth.classes, objects.class_index).tolist()
    return list(zip(objects.image_index, objects.corners.mean(1), classes, strict=True))


def assert_two_answers_and_one_rejection_were_trained_on(name):
    assert f"runs/{name}/point-boxes.png" in MANUAL
    assert read_image(Path("runs", name, "point-boxes.png")).std() > 10
    run = Run.open("runs/round2")
    assert run.manifest["training_labels"]["kinds"] == {"rbox": 2, "hbox": 0, "point": 3}
    assert run.resolve_path("source") == Path(name).resolve()
    completed = read_dataset("completed/round2")
    assert [area.kind for areas in completed.areas.values() for area in areas] == ["rejected"]
    assert completed.count_origins()["given"] == 2


def test_manual_runs_two_rounds_in_qgis(truth, run_section):
    for index, directory in enumerate(["survey", "survey", "flights"]):
        bands = read_image(truth.paths[index % 2]).transpose(2, 0, 1)
        write_raster(Path(directory, f"{index}.tif"), index * SIZE, bands=bands)
    clicks = list_clicks(truth)
    points = [shapely.Point(x + index * SIZE, y) for index, (x, y), _ in clicks]
    write_layer(Path("survey/clicks.gpkg"), points, [name for *_, name in clicks], "EPSG:3857")

    def edit(geometries, fields):
        fields["review"][:2] = "confirmed", "rejected"
        geometries[2] = shapely.affinity.rotate(geometries[2], 20)

    layer = Path("suggested/survey/suggestions.gpkg")
    outputs = run_section("In QGIS", lambda: edit_layer(layer, edit))
    assert str(Path("runs/survey/point-boxes.png")) in outputs[1]
    assert_two_answers_and_one_rejection_were_trained_on("survey")
    assert Path("completed/round2/labels.gpkg").is_file()
    assert len(list(Path("predictions").rglob("detections.gpkg"))) == 1


def test_manual_runs_two_rounds_in_x_anylabeling(truth, run_section):
    shutil.copytree("truth/train/images", "photos")
    shutil.copytree("truth/val/images", "new-photos")
    for image_index, name in enumerate(truth.names):
        shapes = [
            {"label": label, "shape_type": "point", "points": [center.tolist()]}
            for index, center, label in list_clicks(truth)
            if index == image_index
        ]
        Path("photos", f"{name}.json").write_text(json.dumps({"shapes": shapes}))

    def answer():
        paths = sorted(Path("suggested/photos/review").glob("*.json"))[:3]
        confirmed, rejected, corrected = contents = [json.loads(p.read_text()) for p in paths]
        confirmed["checked"], rejected["shapes"] = True, []
        (shape,) = corrected["shapes"]
        outline = shapely.affinity.rotate(shapely.Polygon(shape["points"]), 20)
        shape |= {"label": "canoe", "points": outline.exterior.coords[:4]}
        for path, content in zip(paths, contents, strict=True):
            path.write_text(json.dumps(content))

    run_section("In X-AnyLabeling", answer)
    assert_two_answers_and_one_rejection_were_trained_on("photos")
    assert "canoe" in Run.open("runs/round2").manifest["classes"]
    assert len(run_section("Correcting a completion")) == 1
