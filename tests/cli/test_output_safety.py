import shutil
from pathlib import Path

from spwood_data.images.reader import read_image
from spwood_data.synthetic import generate_dataset


def test_demo_writes_results_and_force_replaces_only_its_outputs(
    tmp_path, run_cli, backbone_weights, train_kwargs, monkeypatch
):
    monkeypatch.setattr(
        "spwood_data.synthetic.generate_dataset", lambda path: generate_dataset(path, 10, 4, 160)
    )
    directory = tmp_path / "demo"
    command = ["demo", "--minutes", 0.01, "--weights", backbone_weights, "--out", directory]
    command += ["--force", *(f"--set={setting}" for setting in train_kwargs["settings"])]
    result = run_cli(*command, "--json")
    assert set(result.json["classes"]) == {"pool", "ship", "storage-tank", "truck"}
    assert result.json.keys() == {
        *("mAP", "mAP75", "mAP50_95", "classes", "protocol", "images", "detections_left_out"),
        *("format", "type", "path", "picture"),
    }
    assert read_image(Path(result.json["picture"])).std() > 10
    suggestions = [line for line in result.stderr.splitlines() if line.startswith("Next:")]
    assert suggestions == [f"Next: spwood complete {directory / 'runs/overall-20-10-point'}"]

    assert run_cli("split", directory, "--out", directory / "splits/custom").exit_code == 0
    assert run_cli(*command).exit_code == 0
    assert (directory / "splits/custom/spwood.json").exists()
    assert [path.name for path in (directory / "runs").iterdir()] == ["overall-20-10-point"]
    (directory / "runs/overall-20-10-point/config.yaml").write_text("edited")
    assert "overall-20-10-point/config.yaml" in run_cli(*command).stderr


def test_predict_disambiguates_equal_names_and_fails_after_skipping(
    trained_run, dataset_directory, run_cli
):
    for day in ("day1", "day2"):
        Path("new", day).mkdir(parents=True)
        shutil.copy("val/images/val-000.jpg", f"new/{day}/a.jpg")
    Path("new/b.jpg").write_bytes(b"not an image")
    Path("new/c.heic").write_bytes(b"unsupported")
    result = run_cli("predict", trained_run, "new", "--format", "yolo-obb", "--device", "cpu")
    assert result.exit_code == 1
    assert "Skipped 2 of 4 images" in result.stderr
    names = {path.stem for path in Path("predictions/new/labels").iterdir()}
    assert names == {"day1_a", "day2_a"}
