import hashlib
import random
import shutil
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset, split, split_grid, weaken
from spwood_data.sampling.sparse_labels import sample_instances

from data_helpers import BLACK_PNG, format_dota_row

METHODS = ["single", "overall"]


@pytest.fixture
def source(write_files):
    """40 scenes with skewed classes and no image files."""
    scenes = {}
    for scene in range(40):
        counts = {"car": scene * 7 % 31, "ship": scene % 5, "dam": scene % 9 == 0}
        rows = [
            format_dota_row(20 * k + scene, name)
            for name, count in counts.items()
            for k in range(count)
        ]
        scenes[f"source/labelTxt/s{scene}.txt"] = "".join(rows)
    return write_files(scenes) / "source"


def count_objects(directory):
    dataset = read_dataset(directory)
    columns = dataset.objects.image_index, dataset.objects.class_index, dataset.objects.corners
    return Counter(
        (dataset.names[image_index], dataset.classes[class_index], corners.tobytes())
        for image_index, class_index, corners in zip(*columns, strict=True)
    )


def read_labeled_names(directory):
    return set((directory / "labelled.txt").read_text().split())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("partial", "sparse"), [(100, 100), (30, 20), (1, 1), (55, 29)])
def test_split_keeps_exact_counts(source, method, partial, sparse):
    directory = split(source, method=method, partial=partial, sparse=sparse).folder
    labeled_names = read_labeled_names(directory)
    assert len(labeled_names) == max(1, 40 * partial // 100)
    assert len((directory / "unlabelled.txt").read_text().split()) == 40 - len(labeled_names)
    assert {path.stem for path in (directory / "labelTxt").iterdir()} == labeled_names

    def count_groups(objects):
        start = 0 if method == "single" else 1
        return Counter(key[start:2] for key in objects.elements() if key[0] in labeled_names)

    kept, source_objects = count_objects(directory), count_objects(source)
    assert count_groups(kept) == {
        key: max(1, n * sparse // 100) for key, n in count_groups(source_objects).items()
    }
    assert kept <= source_objects


@pytest.mark.parametrize(("sparse", "expected"), [(29, 29), (57, 57), (12.5, 12)])
def test_split_samples_exact_fraction_of_identical_rows(write_files, sparse, expected):
    directory = split(
        write_files({"labelTxt/a.txt": format_dota_row(0, "car") * 100}), sparse=sparse
    ).folder
    assert len(read_dataset(directory).objects) == expected


@pytest.mark.parametrize("seed", range(3))
def test_split_nests_smaller_ratios_and_samples_same_scenes_for_both_methods(source, seed):
    def create_split(method, partial, sparse):
        return split(source, method=method, partial=partial, sparse=sparse, seed=seed).folder

    scenes = []
    for method in METHODS:
        small, large = create_split(method, 50, 10), create_split(method, 50, 30)
        assert count_objects(small) < count_objects(large)
        assert read_labeled_names(create_split(method, 20, 10)) < read_labeled_names(small)
        scenes.append(read_labeled_names(small))
    assert scenes[0] == scenes[1]


def test_split_depends_on_seed_but_not_on_row_order(source):
    options = {"method": "overall", "partial": 50, "sparse": 20, "force": True}
    before = count_objects(split(source, **options).folder)
    for path in (source / "labelTxt").iterdir():
        lines = path.read_text().splitlines()
        path.write_text("\r\n".join(random.Random(0).sample(lines, len(lines))))
    assert count_objects(split(source, **options).folder) == before
    other = split(source, **options, seed=1).folder
    assert other.name == "overall-50-20-seed1"
    assert count_objects(other) != before


def test_split_and_weaken_match_pinned_digest(source):
    directory = weaken(split(source, partial=30, sparse=40).folder, mix=(1, 1, 1)).folder
    files = sorted(directory.rglob("*.txt"), key=lambda path: path.name)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    assert digest[:16] == "08e14fea1a68ffe6"


def test_sample_instances_samples_uniformly(read_rows):
    dataset = read_rows("".join(format_dota_row(20 * k, "car") for k in range(10)))
    samples = [sample_instances(dataset, "single", Fraction(3, 10), seed) for seed in range(150)]
    counts = Counter(x for sample in samples for x in sample.objects.corners[:, 0, 0])
    assert len(counts) == 10
    assert all(25 <= count <= 65 for count in counts.values())  # 45, within 3.5 sigma


@pytest.mark.parametrize("method", METHODS)
def test_split_samples_tiles_by_scene(write_files, method):
    files = {
        f"labelTxt/s{scene}__1024__{left}___0.txt": "".join(
            format_dota_row(round(830.1 + 15 * k - left, 1), "car") for k in range(10)
        )
        for scene in range(4)
        for left in (0, 824)
    }
    dataset = read_dataset(split(write_files(files), method=method, partial=50, sparse=30).folder)
    assert dataset.is_labeled.sum() == 4
    assert len(dataset.objects) == 12
    tiles = [dataset.objects.corners[rows, 0, 0] for rows in dataset.group_rows_by_image()]
    for first, second in zip(tiles[::2], tiles[1::2], strict=True):
        assert first == pytest.approx(second + 824)


def test_split_defaults_to_train_subset(dataset_directory):
    assert all(
        name.startswith("train") for name in read_dataset(split(dataset_directory).folder).names
    )
    both = split(dataset_directory, subset=["train", "val"]).folder
    assert (both.name, len(read_dataset(both).names)) == ("single-100-100-train-val", 36)


def test_split_is_complete_only_if_no_label_is_dropped(source):
    dataset = read_dataset(split(source, partial=50).folder)
    assert np.array_equal(dataset.is_complete, dataset.is_labeled)
    assert not read_dataset(split(source, sparse=99).folder).is_complete.any()


def test_split_resolves_images_after_dataset_moves(dataset_directory, tmp_path, monkeypatch):
    weaken(split(dataset_directory, partial=50).folder, to="point")
    monkeypatch.chdir(tmp_path)
    moved = shutil.move(dataset_directory, tmp_path / "elsewhere")
    paths = read_dataset(moved / "splits/single-50-100-point").paths
    assert all(path.is_relative_to(moved) and path.is_file() for path in paths)


@pytest.mark.parametrize(
    ("to", "expected"), [("hbox", "-3.0 0.0 8.0 10.0 car 0\n"), ("point", "2.5 5.0 car 0\n")]
)
def test_weaken_writes_only_hbox_or_center(write_files, to, expected):
    directory = weaken(
        split(write_files({"labelTxt/a.txt": format_dota_row(0, "car")})).folder, to=to
    ).folder
    assert directory.name == f"single-100-100-{to}"
    assert (directory / "labelTxt/a.txt").read_text() == expected


@pytest.mark.parametrize("mix", [(1, 1, 1), (0, 1, 4), (1, 0, 1), (7, 2, 1)])
def test_weaken_meets_mix_per_class_within_one_object(source, mix):
    objects = read_dataset(weaken(split(source).folder, mix=mix).folder).objects
    for class_index in range(3):
        counts = np.bincount(
            objects.annotation_type[objects.class_index == class_index], minlength=3
        )
        assert np.abs(counts - counts.sum() * np.array(mix) / sum(mix)).max() < 1


def test_weaken_raises_for_stronger_annotation_type(source):
    with pytest.raises(SpwoodError, match="point and cannot become hbox"):
        weaken(weaken(split(source).folder, to="point").folder, to="hbox")


def test_weaken_keeps_degenerate_box(write_files):
    directory = write_files({"labelTxt/a.txt": "0 0 1 1 2 2 3 3 car\n" + format_dota_row(0, "car")})
    result = weaken(split(directory).folder, to="point")
    assert result.manifest["counts"]["degenerate"] == 1
    assert read_dataset(result.folder).objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.POINT,
    ]


def test_split_preserves_numeric_and_multiword_class_names(write_files):
    names = ["7", "class 1", "tennis court", "class", "747 jet"]
    text = "".join(format_dota_row(0, name) for name in names)
    directory = write_files({"labelTxt/a.txt": text, "classes.txt": "\n".join(names)})
    for mix in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
        dataset = read_dataset(weaken(split(directory, force=True).folder, mix=mix).folder)
        assert dataset.count_classes() == dict.fromkeys(names, 1)
        assert set(dataset.objects.annotation_type) == {mix.index(1)}


def test_split_grid_matches_individual_splits(source, tmp_path):
    grid = split_grid(source, METHODS, [10, 20], [10], [0, 1], out=tmp_path / "grid")
    assert len({result.folder for result in grid}) == 8
    single_split = split(source, method="overall", partial=20, sparse=10, seed=1).folder
    assert count_objects(tmp_path / "grid" / single_split.name) == count_objects(single_split)


@pytest.mark.parametrize(
    ("name", "text"), [("l.json", '["s3.png", "s7.PNG"]'), ("l.txt", "x/s3.jpg\r\n\r\ns7")]
)
def test_split_labels_only_listed_images(source, write_files, name, text):
    result = split(source, images=write_files({name: text}) / name, sparse=50, val=50)
    assert (result.folder.name, read_labeled_names(result.folder)) == (
        "single-l-50-val50",
        {"s3", "s7"},
    )
    with pytest.raises(SpwoodError, match=r"1 of the 2 scenes .* 'P9'"):
        split(source, images=write_files({"other.txt": "s3\nP9"}) / "other.txt")


def test_split_excludes_held_out_scenes(source):
    result = split(source, partial=50, val=25)
    dataset, held_out = read_dataset(result.folder), set(result.manifest["held_out"])
    assert (len(held_out), len(dataset.names), dataset.is_labeled.sum()) == (10, 30, 15)
    assert not held_out & set(dataset.names)


def test_weaken_jitter_is_uniform_and_bounded_along_object_axes(source):
    directory = split(source).folder
    exact = read_dataset(directory).objects.corners
    points = read_dataset(weaken(directory, to="point", jitter=20).folder).objects.corners[:, 0]
    errors = (points - exact.mean(1)) @ np.array([[0.8, 0.6], [-0.6, 0.8]]).T / [10, 5]
    assert np.abs(errors).max(0) == pytest.approx([0.2, 0.2], abs=0.005)
    assert errors.std(0) == pytest.approx([0.2 / 3**0.5] * 2, rel=0.1)
    hbox_corners = read_dataset(weaken(directory, to="hbox", jitter=10).folder).objects.corners
    assert np.abs(hbox_corners[:, 0] - exact.min(1)).max(0) == pytest.approx([1.1, 1], abs=0.03)


def test_split_rejects_objects_outside_images_even_if_it_would_drop_them(write_files):
    rows = "20 20 ship\n400 300 ship\n500 300 ship\n"
    directory = write_files({"labelTxt/a.txt": rows, "images/a.png": BLACK_PNG})
    with pytest.raises(SpwoodError, match="probably resized"):
        split(directory, sparse=10)
