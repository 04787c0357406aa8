import csv
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from spwood_data.analysis.published_results import list_published_results
from spwood_data.analysis.run_comparison import RunRecord, compare_runs
from spwood_data.visualization.result_tables import format_results, sort_cells

CLASSES = [
    "=1+1",
    "a|b *c* _d_ <b>e</b>",
    r"50% $x$ & #1 \input{y}",
    '[a] ~^ "q" --',
    "båt 船 ą",
    "`code` &amp;",
]


def create_record(mean_ap=0.5, classes=("ship",), **changes):
    scores = dict.fromkeys(("mAP", "mAP75", "mAP50_95"), mean_ap)
    scores["classes"] = {name: {"ap": mean_ap} for name in classes}
    names = "val", "key", "IoU 0.5", "Single", "RBox", "10-10"
    record = RunRecord(Path("run"), *names, {}, frozenset(), (0,), 0, "labels", 100, 60, scores)
    return replace(record, **changes)


def parse_markdown_rows(text):
    """Return the rendered cells of all table rows. Any markup in a cell fails."""
    rows, is_in_row = [], False
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text):
        is_in_row = {"tr_open": True, "tr_close": False}.get(token.type, is_in_row)
        rows += [[]] if token.type == "tr_open" else []
        if token.type == "inline" and is_in_row:
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_compare_runs_averages_only_different_seeds(caplog):
    cells = compare_runs(
        [
            create_record(0.9, path=Path("superseded")),
            create_record(0.2),
            create_record(0.4, training_seed=1),
            create_record(0.6, split_seeds=(1,), labels_digest="other", label_count=130),
            create_record(0.1, protocol="IoU 0.7"),
            create_record(0.1, dataset_key="other"),
        ]
    )
    assert [len(cell.runs) for cell in cells] == [3, 1, 1]
    assert tuple(vars(cells[0].scores["mAP"]).values()) == pytest.approx((0.4, 0.2))
    assert (cells[0].label_count, cells[1].scores["mAP"].std) == (110, None)
    assert [cell.dataset for cell in cells] == ["val [key]", "val [key]", "val [other]"]
    assert "superseded" in caplog.text


def test_compare_runs_separates_other_labels_of_same_split():
    cells = compare_runs([create_record(), create_record(training_seed=1, labels_digest="new")])
    assert [cell.settings for cell in cells] == [{"labels_hash": "labels"}, {"labels_hash": "new"}]


def test_compare_runs_omits_settings_that_presets_explain():
    records = [
        create_record(settings={"preset": name, "tile": tile, "a": "1"}, preset_keys={"tile"})
        for name, tile in (("small", "256"), ("paper", "1024"))
    ]
    assert [cell.settings for cell in compare_runs(records)] == [
        {"preset": "small"},
        {"preset": "paper"},
    ]


def test_format_results_has_row_for_method_and_column_for_ratio():
    records = [
        create_record(0.3, annotations="Point"),
        create_record(0.5),
        create_record(0.6, training_seed=1),
        create_record(0.25, ratio="5-10"),
    ]
    cells = sort_cells(compare_runs(records)) + list_published_results([8])
    text = format_results(cells, "markdown", is_file=True)
    rows = parse_markdown_rows(text)
    assert rows[:3] == [
        ["Method", "Annotations", "5-10", "10-10", "10-20", "20-10", "20-20"],
        ["Single", "RBox", "25.0", "55.0 ± 7.1", "-", "-", "-"],
        ["Single", "Point", "-", "30.0", "-", "-", "-"],
    ]
    assert rows[4] == ["SPWOOD with CPF", "", "-", "44.4", "53.0", "51.9", "57.1"]
    assert "SPWOOD paper, Table 8 (DOTA-v1.0 test)" in text


def test_format_results_keeps_names_as_text_in_markdown_and_csv():
    cells = compare_runs([create_record(classes=CLASSES, dataset="=cmd")])
    assert parse_markdown_rows(format_results(cells, "markdown", is_file=False))[-2][3:] == CLASSES
    (row,) = csv.DictReader(format_results(cells, "csv", is_file=True).splitlines())
    assert row["dataset"] == "'=cmd"
    assert [row[f"AP/{name}"] for name in CLASSES] == ["0.5"] * len(CLASSES)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_format_results_gives_latex_that_compiles_alone_and_as_input(tmp_path):
    records = [create_record(classes=CLASSES, method=m, dataset=CLASSES[2]) for m in ("[a", "*b")]
    cells = compare_runs(records) + list_published_results(range(1, 10))
    (tmp_path / "table.tex").write_text(format_results(cells, "latex", is_file=True), "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\typeout{AFTER}\end{document}"
    )
    for name in ("table", "paper"):
        command = ["pdflatex", "-halt-on-error", "-no-shell-escape", name]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, input=b"", check=False)
        assert result.returncode == 0, result.stdout[-2000:]
        assert b"too large" not in result.stdout
    assert b"AFTER" in result.stdout
