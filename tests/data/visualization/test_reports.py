import base64
import io
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from spwood_data import read_dataset
from spwood_data.formats.dota_results import write_detections

from data_helpers import BLACK_PNG, format_square_corners


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_reports_are_self_contained_and_escape_class_names(dataset_directory, run_cli, tmp_path):
    names = ["<script>alert(1)</script>", "$\\frac{$", "船"]
    for subset in ("train", "val"):
        Path(f"{subset}/labelTxt/{subset}-000.txt").write_text(
            "".join(f"{format_square_corners(30)} {n}\n" for n in names), "utf-8"
        )
    write_detections(read_dataset(dataset_directory, subset=["val"]), tmp_path)
    (tmp_path / "Task1_pool.txt").write_text(f"val-001 1 {format_square_corners(5)}\n")
    run_cli("split", "--partial", 50)
    run_cli("weaken", "--to", "point")
    for arguments in (["stats"], ["eval", "--detections", tmp_path]):
        assert run_cli(*arguments, "--report", "r.html", "--force").exit_code == 0
        page = ParsedPage("r.html")
        assert "script" not in page.tags
        assert set(names) <= set(page.text)
        assert {source.partition(";")[0] for source in page.sources} == {
            "data:image/svg+xml",
            "data:image/jpeg",
        }
        chart = ElementTree.fromstring(base64.b64decode(page.sources[0].partition(",")[2]))
        assert set(names) <= set(chart.itertext())


def test_reports_accept_missing_images_boxes_and_detections(write_files, run_cli, monkeypatch):
    monkeypatch.chdir(
        write_files(
            {
                "p/labelTxt/a.txt": "1 2 car\n",
                "t/a.txt": f"{format_square_corners(0)} car\n",
                "Task1_car.txt": "",
            }
        )
    )
    assert run_cli("stats", "p", "--report", "a.html").exit_code == 0
    assert run_cli("eval", "--detections", ".", "--data", "t", "--report", "b.html").exit_code == 0
    assert "Crops need the images." in ParsedPage("b.html").text


def test_stats_report_of_points_has_no_empty_chart(write_files, run_cli):
    directory = write_files({"a.txt": "10 10 ship\n20 20 ship\n"})
    run_cli("stats", directory, "--report", directory / "r.html")
    sources = ParsedPage(directory / "r.html").sources
    charts = "".join(base64.b64decode(s.partition(",")[2]).decode() for s in sources if "svg" in s)
    assert "Objects per non-empty image" in charts and "Aspect ratio" not in charts


def test_evaluation_report_draws_true_box_under_false_positive(write_files, run_cli):
    files = {"d/a.txt": f"{format_square_corners(30)} ship\n", "d/a.png": BLACK_PNG}
    directory = write_files(files | {"t/Task1_ship.txt": f"a 0.9 {format_square_corners(40)}\n"})
    report = directory / "r.html"
    run_cli("eval", "--detections", directory / "t", "--data", directory / "d", "--report", report)
    page = ParsedPage(report)
    assert "IoU 0.33 with ship" in "".join(page.text)
    crop = np.array(Image.open(io.BytesIO(base64.b64decode(page.sources[-1].partition(",")[2]))))
    assert crop[80, 76:84].min(1).max() > 100  # the true box's right side, in white
