import json
import runpy
import shutil
from pathlib import Path

import pytest

from spwood_data import read_dataset
from spwood_data.synthetic import generate_dataset
from spwood_train.config.loader import apply_user_settings
from spwood_train.config.schema import Config

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_five_lines_prints_mean_ap(dataset_directory, train_kwargs, capsys):
    runpy.run_path(EXAMPLES / "five_lines.py")["main"](
        dataset_directory, **train_kwargs | {"steps": 2}
    )
    assert capsys.readouterr().out.splitlines()[-1].startswith("mAP ")


def test_paper_splits_writes_every_split(dataset_directory):
    runpy.run_path(EXAMPLES / "paper_splits.py")["main"](dataset_directory)
    assert len(list((dataset_directory / "splits").iterdir())) == 24


def test_cpf_config_selects_cpf_filter():
    assert apply_user_settings(Config(), EXAMPLES / "cpf.yaml", []).teacher.filter == "cpf"


@pytest.mark.parametrize(("table", "run_count", "expected"), [(2, 2, "Task1.zip"), (3, 1, "mAP")])
def test_paper_tables_reports_every_run(
    dataset_directory, train_kwargs, capsys, table, run_count, expected
):
    other_dataset = dataset_directory.parent / "other"
    generate_dataset(other_dataset, train=1, val=2, size=96, seed=1)
    (other_dataset / "val").rename(dataset_directory / "test")
    for subset in ("train", "val"):
        shutil.copytree(
            dataset_directory / subset / "labelTxt", dataset_directory / subset / "labelTxt-v1.5"
        )
    runpy.run_path(EXAMPLES / "paper_tables.py")["main"](
        table, dataset_directory, partials=[30], **train_kwargs | {"steps": 2}
    )
    assert capsys.readouterr().out.count(expected) == run_count


def test_paper_tables_shares_runs_between_tables(dataset_directory, train_kwargs):
    main = runpy.run_path(EXAMPLES / "paper_tables.py")["main"]
    for path in dataset_directory.glob("val/*/val-00[1-9].*"):
        path.unlink()
    for table in (6, 10):
        main(table, dataset_directory, **train_kwargs | {"steps": 1})
    directory = Path("paper-tables/data")
    assert "loss.omega=1.0" in (directory / "table-6-small.tex").read_text("utf-8")
    assert "in_tiles" in (directory / "table-10.csv").read_text("utf-8")
    assert len(list(directory.glob("runs/*"))) == 4
    main(9, dataset_directory, partials=[10], sparses=[10], **train_kwargs | {"steps": 1})
    assert len(list(directory.glob("runs/*"))) == 4
    assert "Overall" in (directory / "table-9-small.tex").read_text("utf-8")


def test_clicks_to_labels_runs_on_image_directory(
    synthetic_dataset, train_kwargs, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(synthetic_dataset / "val/images", tmp_path / "my images"))
    clicks = [{"label": "båt", "shape_type": "point", "points": [[x, 80]]} for x in (40, 100)]
    Path("val-000.json").write_text(json.dumps({"shapes": clicks}))
    runpy.run_path(EXAMPLES / "clicks_to_labels.py")["main"](
        ".", size=64, **train_kwargs | {"steps": 2}
    )
    assert "'refined': 2" in capsys.readouterr().out
    assert read_dataset("completed/my images").classes == ("båt",)
    assert Path("my images.onnx").is_file()
    assert len(read_dataset(".").names) == 6  # no output is read as input
