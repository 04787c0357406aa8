import csv
from dataclasses import replace

import numpy as np
import pytest

from spwood_data import Dataset, Instances, split, split_grid, stats, weaken_grid
from spwood_data.analysis.tile_counts import TileCounter
from spwood_data.commands.stats import write_statistics_csv
from spwood_data.geometry.boxes import compute_corners
from spwood_data.tiling.tile_labels import tile_dataset

from data_helpers import format_dota_row


def test_stats_compares_class_counts_of_splits(write_files, tmp_path):
    scene = "".join(format_dota_row(20 * k, "car") for k in range(9)) + format_dota_row(0, "=dam")
    directory = write_files({f"d/labelTxt/{name}.txt": scene for name in "abcdefgh"}) / "d"
    split_directories = [
        split(directory, method=method, partial=50, sparse=25).folder
        for method in ("overall", "single")
    ]
    summaries = stats([directory, *split_directories])
    _, overall, single = summaries
    dam = single.classes["=dam"]
    assert (dam.source, dam.in_labeled_scenes, dam.kept, dam.ratio) == (8, 4, 4, 1)
    assert dam.difference == 3  # 4 against 1
    assert [dam.drift, single.total.drift] == pytest.approx([4 / 12 - 0.1] * 2)
    assert (overall.total.kept, overall.total.ratio, overall.total.drift) == (10, 0.25, 0)
    assert len(stats([directory])) == 3

    write_statistics_csv(summaries, tmp_path / "counts.csv")
    table = list(csv.DictReader((tmp_path / "counts.csv").read_text("utf-8-sig").splitlines()))
    assert (table[6]["class"], table[6]["kept"]) == ("'=dam", "4")


def test_count_labels_equals_counts_of_tile_dataset():
    generator = np.random.default_rng(0)
    sizes = generator.integers(300, 4000, (40, 2))
    image_index = generator.integers(40, size=2000)
    centers = generator.uniform(-0.02, 1.02, (2000, 2)) * sizes[image_index]
    boxes = np.hstack([centers, generator.uniform([4, 4, 0], [600, 200, 3], (2000, 3))])
    objects = Instances.from_arrays(image_index, image_index % 3, compute_corners(boxes))
    dataset = Dataset.from_instances([f"scene{index}" for index in range(40)], "abc", objects)
    dataset = replace(
        dataset, stated_sizes=dict(zip(dataset.names, map(tuple, sizes), strict=True))
    )
    expected = tile_dataset(dataset, 1024, 200).dataset.count_classes()
    assert TileCounter().count_labels(dataset, lambda: dataset) == (expected, 0)
    assert sum(expected.values()) > 2500


def test_stats_assumes_that_scene_ends_at_outermost_label_of_source(write_files, run_cli):
    # The windows start at 0 and 824 only if the second label counts, which the split may drop.
    scene = "900 10 910 10 910 20 900 20 car\n1838 10 1848 10 1848 20 1838 20 car\n"
    directory = write_files({"d/labelTxt/a.txt": scene}) / "d"
    splits = split_grid(directory, ["single"], [100], [50], range(6), kind="rbox")
    counts = [stats(result.folder)[0].total.in_tiles for result in splits]
    rows = [(result.folder / "labelTxt/a.txt").read_text() for result in splits]
    assert counts == [2 if row.startswith("900") else 1 for row in rows]
    assert set(counts) == {1, 2}
    assert "the size of 1 scene is unknown" in run_cli("stats", directory).stdout


def test_stats_pairs_methods_in_columns_that_do_not_grow_with_grid(write_files, run_cli):
    scene = "".join(format_dota_row(20 * k, "car") for k in range(9)) + format_dota_row(0, "dam")
    directory = write_files({f"d/labelTxt/{name}.txt": scene for name in "abcdefgh"}) / "d"
    splits = split_grid(directory, ["overall", "single"], [50, 100], [25, 50], [0])
    weakened = weaken_grid([splits[0].folder, splits[4].folder], ["point", (1, 1, 1)])
    assert [result.folder.name for result in weakened[:2]] == [
        "overall-50-25-point",
        "overall-50-25-mix-1-1-1",
    ]
    result = run_cli("stats", directory, "--json")
    assert len(result.json["pairs"]) == 6
    assert all(
        p["single"].replace("single", "overall") == p["overall"] for p in result.json["pairs"]
    )
    rows = [line.split() for line in result.stderr.splitlines()]
    index = rows.index(["single-50-25", "12", "8", "4"])
    assert rows[index + 1 : index + 3] == [
        ["overall-50-25", "10", "9", "1"],
        ["difference", "+20%", "-11%", "+300%"],
    ]
    assert max(len(line) for line in result.stderr.splitlines() if "─" in line) < 100
