"""Layouts: every image and label file is used or reported, and held-out images stay held out."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from spwood_data import SpwoodError, check, convert, read_dataset, split, stats, tile, weaken
from spwood_data.images.codecs import encode_image
from spwood_data.loading.directory_names import parse_subset_name
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.reader import read_training_dataset

CORNERS = [[20, 10], [60, 40], [54, 48], [14, 18]]
ROW = "20 10 60 40 54 48 14 18 boat 0\n"
HBOX_ROW = "14 10 60 10 60 48 14 48 boat 0\n"
YOLO_ROW = "0 " + " ".join(str(v) for v in (np.array(CORNERS) / [96, 64]).ravel()) + "\n"
VOC_XML = (
    "<annotation><object><name>boat</name><robndbox><cx>37</cx><cy>29</cy><w>50</w><h>10</h>"
    "<angle>0.6435011</angle></robndbox></object></annotation>"
)


def create_png(seed):
    pixels = np.random.default_rng(list(str(seed).encode())).integers(256, size=(64, 96, 3))
    return encode_image(pixels.astype(np.uint8), ".png")


def create_images(*paths):
    return {path: create_png(path) for path in paths}


def create_labelme(count=1):
    shape = {"label": "boat", "shape_type": "rotation", "points": CORNERS}
    return json.dumps({"version": "2.4", "shapes": [shape] * count, "imagePath": "a.png"})


def create_coco(*references):
    polygon = [np.ravel(CORNERS).tolist()]
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name} for n, name in enumerate(references)],
            "categories": [{"id": 1, "name": "boat"}],
            "annotations": [
                {"id": n, "image_id": n, "category_id": 1, "segmentation": polygon}
                for n in range(len(references))
            ],
        }
    )


def create_cvat(*images):
    box = '<box label="boat" xtl="12" ytl="24" xbr="62" ybr="34" rotation="36.87"/>'
    entries = [f'<image name="{name}" subset="{subset}">{box}</image>' for subset, name in images]
    return f"<annotations>{''.join(entries)}</annotations>"


def count_objects(root, subset=None, labels=None):
    dataset = read_dataset(root, subset=subset, labels=labels)
    assert dataset.has_file.all()
    counts = np.bincount(dataset.objects.image_index, minlength=len(dataset.names))
    return dict(zip(dataset.names, counts.tolist(), strict=True))


@pytest.mark.parametrize(
    ("subset", "names"),
    [
        ("train", "Train training train_set train2017 trainimg trainlabelr DOTA-v1.5_train_hbb"),
        ("train", "trn obj_train_data ships_train TrainImages instances_train2017"),
        ("val", "validación valid Validation valset val-images dev holdout held_out eval"),
        ("trainval", "trainval train_val JPEGImages-trainval"),
        ("test", "testing test-dev JPEGImages-test"),
        (None, "images labelTxt day1 part1 trains valley contest interval development default"),
    ],
)
def test_parse_subset_name_recognizes_usual_spellings(subset, names):
    assert {name: parse_subset_name(name) for name in names.split()} == dict.fromkeys(
        names.split(), subset
    )


# Each layout holds t1 and t2 for training and v1 for validation, with one object each.
IMAGES = {"train": ["t1", "t2"], "val": ["v1"]}


def create_layout(image_pattern, label_pattern=None, content=None, extra_files=None):
    files = dict(extra_files or {})
    for subset, stems in IMAGES.items():
        for stem in stems:
            files[image_pattern.format(subset=subset, stem=stem)] = create_png(stem)
            if label_pattern:
                files[label_pattern.format(subset=subset, stem=stem)] = content
    return files


LISTS = {"ImageSets/Main/train.txt": "t1\nt2\n", "ImageSets/Main/val.txt": "v1\n"}
YAML = "train: images/train\nval: images/val\nnames: [boat]\n"
LAYOUTS = {
    "dota": create_layout("{subset}/images/{stem}.png", "{subset}/labelTxt/{stem}.txt", ROW),
    "dior": create_layout("JPEGImages/{stem}.png", "Annotations/{stem}.xml", VOC_XML, LISTS),
    "yolo": create_layout(
        "images/{subset}/{stem}.png", "labels/{subset}/{stem}.txt", YOLO_ROW, {"data.yaml": YAML}
    ),
    "yolo-lists": create_layout(
        "images/{stem}.png",
        "labels/{stem}.txt",
        YOLO_ROW,
        {
            "data.yaml": "path: /home/ana/boats\ntrain: a.txt\nval: [b.txt]\nnames: [boat]\n",
            "a.txt": "./images/t1.png\n/home/ana/boats/images/t2.png\n",
            "b.txt": "images\\v1.png\n",
        },
    ),
    "darknet": create_layout(
        "obj_train_data/{stem}.png",
        "obj_train_data/{stem}.txt",
        YOLO_ROW,
        {
            "obj.names": "boat\n",
            "train.txt": "data/obj_train_data/t1.png\ndata/obj_train_data/t2.png\n",
            "valid.txt": "data/obj_train_data/v1.png\n",
        },
    ),
    "labelme": create_layout("{subset}/{stem}.png", "{subset}/{stem}.json", create_labelme()),
    "labels-by-subset": create_layout(
        "Images/{stem}.png", "Annotations/{subset}/{stem}.xml", VOC_XML
    ),
    "coco": create_layout(
        "images/{stem}.png",
        extra_files={
            "annotations/instances_train.json": create_coco("t1.png", "t2.png"),
            "annotations/instances_val.json": create_coco("v1.png"),
        },
    ),
    "roboflow": create_layout(
        "{subset}/{stem}.png",
        extra_files={
            "train/_annotations.coco.json": create_coco("t1.png", "t2.png"),
            "val/_annotations.coco.json": create_coco("v1.png"),
        },
    ),
    "cvat": create_layout(
        "images/{subset}/{stem}.png",
        extra_files={
            "annotations.xml": create_cvat(
                ("train", "t1.png"), ("train", "t2.png"), ("val", "v1.png")
            )
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_separates_subsets(write_files, layout):
    root = write_files(LAYOUTS[layout])
    assert count_objects(root) == {"t1": 1, "t2": 1}
    assert count_objects(root, ["val"]) == {"v1": 1}
    assert (read_dataset(root).classes, check(root).issues) == (("boat",), [])


SYNONYMS = {
    "train": ["training", "train_set", "Train2024", "boats-train"],
    "val": ["validation", "valid", "holdout", "testing", "dev"],
}
ARBITRARY_NAMES = ["batch 2", "misc", "data", "old", "港", "images2", "labels_new"]
STRAY_FILES = {
    "notes.txt": "Flown on 3 May.\nThe wind was strong.\n",
    "run.log": "12:00 started\n",
    "README.md": "# Boats\n",
    "settings.json": '{"zoom": 2}',
    "preview.png": create_png("preview"),
    "t1.txt": HBOX_ROW,
    "t2.json": create_labelme(0),
    "areas.geojson": '{"type": "FeatureCollection", "features": []}',
    "test.txt": "hello there\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_never_drops_or_leaks_after_renames_and_stray_files(
    write_files, tmp_path, layout
):
    original = write_files({f"original/{k}": v for k, v in LAYOUTS[layout].items()}) / "original"
    outcomes = Counter()
    for seed in range(40):
        rng = random.Random(seed)
        root = shutil.copytree(original, tmp_path / "copies" / str(seed))
        # Once no name marks any subset, the dataset is an undivided one: so only one is erased.
        replacements = [ARBITRARY_NAMES, None, None]
        for _ in range(rng.randint(0, 3)):
            directory = rng.choice(sorted(path for path in root.rglob("*") if path.is_dir()))
            choices = replacements.pop(0) if rng.random() < 0.5 else None
            name = rng.choice(choices or SYNONYMS.get(directory.name) or [directory.name.upper()])
            if not directory.with_name(name).exists():
                directory.rename(directory.with_name(name))
        for name in rng.sample(sorted(STRAY_FILES), rng.randint(0, 2)):
            path = rng.choice([root, *sorted(p for p in root.rglob("*") if p.is_dir())]) / name
            if not path.exists():
                write_files({path: STRAY_FILES[name]})
        try:
            dataset, result = read_dataset(root), check(root)
        except SpwoodError:
            outcomes["error"] += 1
            continue
        if result.error_count:
            outcomes["error"] += 1
            assert "v1" not in dataset.names, seed
            continue
        outcomes["same"] += 1
        assert set(dataset.names) - {"preview"} == {"t1", "t2"}, seed
        assert dataset.objects.corners.round(2).tolist() == [CORNERS] * 2, seed
        assert result.object_count == 3, seed
    assert min(outcomes["same"], outcomes["error"]) >= 4


@pytest.mark.parametrize(
    ("training", "held_out", "subset"),
    [
        ("training", "validation", "val"),
        ("train_set", "val", "val"),
        ("training", "testing", "test"),
    ],
)
def test_read_dataset_trains_on_the_training_directory(write_files, training, held_out, subset):
    files = create_images(f"{training}/images/a.png", f"{held_out}/images/b.png")
    root = write_files(
        files | {f"{training}/labelTxt/a.txt": ROW, f"{held_out}/labelTxt/b.txt": ROW}
    )
    assert (count_objects(root), count_objects(root, [subset])) == ({"a": 1}, {"b": 1})


def test_read_dataset_holds_out_dior_test_images_without_lists(write_files):
    files = create_images("JPEGImages-trainval/1.png", "JPEGImages-test/2.png")
    labels = {f"Annotations/Oriented Bounding Boxes/{n}.xml": VOC_XML for n in (1, 2)}
    root = write_files(files | labels)
    assert (count_objects(root), count_objects(root, ["test"])) == ({"1": 1}, {"2": 1})


def test_read_dataset_takes_trainval_less_val_when_there_is_no_train_list(write_files):
    files = {key: value for key, value in LAYOUTS["dior"].items() if "train.txt" not in key}
    root = write_files(files | {"ImageSets/Main/trainval.txt": "t1\nt2\nv1\n"})
    assert count_objects(root).keys() == {"t1", "t2"}
    assert count_objects(root, ["trainval"]).keys() == {"t1", "t2", "v1"}


def test_read_dataset_reads_mmrotate_output(dataset_directory):
    labels = split(dataset_directory, partial=50).folder
    dataset = read_dataset(convert(labels, "mmrotate", size=160, gap=0).folder)
    assert (len(dataset.names), dataset.is_labeled.sum()) == (30, 15)
    converted = convert(dataset_directory, "mmrotate", size=160, gap=0).folder
    assert len(read_dataset(converted).objects) == len(read_dataset(dataset_directory).objects)
    assert all(name.startswith("train") for name in read_dataset(converted).names)


def test_read_dataset_selects_variants_of_the_dota_download(write_files):
    files = create_images("train/images/part1/a.png", "train/images/part2/b.png")
    files |= create_images("val/images/part1/c.png", "test/images/part1/d.png")
    for subset, stem in (("train", "a"), ("train", "b"), ("val", "c")):
        task2_directory = f"{subset.title()}_Task2_gt/{subset}set_reclabelTxt"
        files |= {
            f"{subset}/labelTxt-v1.0/labelTxt/{stem}.txt": ROW,
            f"{subset}/labelTxt-v1.0/{task2_directory}/{stem}.txt": HBOX_ROW,
            f"{subset}/labelTxt-v1.5/DOTA-v1.5_{subset}/{stem}.txt": ROW * 2,
            f"{subset}/labelTxt-v1.5/DOTA-v1.5_{subset}_hbb/{stem}.txt": HBOX_ROW * 2,
        }
    root = write_files(files)
    assert read_dataset(root).objects.corners.tolist() == [CORNERS] * 2
    both = read_dataset(root, subset=["train", "val"], labels="v1.5")
    assert both.objects.corners.tolist() == [CORNERS] * 6
    assert read_dataset(root, labels="hbb").is_box_type_ambiguous
    result = check(root)
    assert (result.image_count, result.object_count, result.issues, len(result.unused)) == (
        4,
        3,
        [],
        6,
    )
    assert read_dataset(split(root).folder).is_complete.all()


def test_read_dataset_trains_on_cvat_default_subset_with_repeated_frames(write_files):
    subsets = ("Train", "Validation", "default")
    files = create_images(*(f"images/{subset}/frame_0.png" for subset in subsets))
    root = write_files(
        files | {"annotations.xml": create_cvat(*((s, "frame_0.png") for s in subsets))}
    )
    assert [path.parent.name for path in read_dataset(root).paths] == ["default", "Train"]
    assert (check(root).image_count, check(root).object_count, check(root).issues) == (3, 3, [])


@pytest.mark.parametrize(
    "labels",
    [
        {"day1/a.json": create_labelme(), "day2/a.json": create_labelme(2)},
        {"labels/day1/a.txt": ROW, "labels/day2/a.txt": ROW * 2},
        {"day1/labelTxt/a.txt": ROW, "day2/a.json": create_labelme(2)},
    ],
)
def test_assign_image_names_keeps_equal_stems_distinct_in_every_command(
    write_files, tmp_path, labels
):
    files = create_images("day1/a.png", "day2/a.png") | labels
    root, expected = (
        write_files({f"d/{k}": v for k, v in files.items()}) / "d",
        {"day1_a": 1, "day2_a": 2},
    )
    assert count_objects(root) == expected
    weak = weaken(split(root).folder, to="point").folder
    assert count_objects(weak) == expected
    assert read_dataset(weak).paths == (root / "day1/a.png", root / "day2/a.png")
    for target in ("dota", "dior", "yolo-obb", "coco"):
        assert count_objects(convert(root, target, out=tmp_path / target).folder) == expected
    assert tile(root, out=tmp_path / "tiles").object_count == stats([root])[0].total.kept == 3


def test_pair_file_ignores_image_of_another_directory(write_files):
    root = write_files(create_images("day1/b.png", "day2/a.png") | {"day1/a.txt": ROW})
    assert "no image named" in check(root).issues[0].message


def test_read_dataset_rejects_conflicting_sources_without_labels(write_files):
    files = create_images("images/a.png") | {"labelTxt/a.txt": ROW}
    root = write_files(files | {"images/a.json": create_labelme(2)})
    with pytest.raises(SpwoodError, match=r"a\.json and .*a\.txt hold different .* `labels`"):
        read_dataset(root)
    assert count_objects(root, labels="labelTxt") == {"a": 1}
    assert count_objects(root, labels="json") == {"a": 2}
    assert count_objects(write_files({"images/a.json": create_labelme()})) == {"a": 1}


def test_read_dataset_merges_sources_for_different_images(write_files):
    files = create_images("a.png", "b.png", "c.png") | {"notes.txt": STRAY_FILES["notes.txt"]}
    labels = {
        "a.txt": ROW,
        "b.json": create_labelme(),
        "labels/b.txt": "",
        "x.json": create_coco("c.png"),
    }
    root = write_files(files | labels)
    assert count_objects(root) == {"a": 1, "b": 1, "c": 1}
    assert check(root).unused == {root / "notes.txt": "not a label file"}


def test_read_dataset_accepts_labels_outside_the_root(write_files):
    root = write_files(create_images("d/a.png") | {"d/a.txt": ROW, "newer/a.txt": ROW * 2}) / "d"
    assert count_objects(root, labels="../newer") == {"a": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (create_images("extra/x.png"), r"x\.png would be left out"),
        (create_images("train/drafts/t1.png"), r"t1\.png would be left out"),
        (create_images("tiles/train/images/t1__1024__0___0.png"), r"___0\.png would be left out"),
        ({"train/images/x.heic": "?"}, r"x\.heic would be left unread"),
        ({"clicks.kml": "<kml/>"}, r"clicks\.kml .* KML"),
        ({"annotations/val.json": ""}, r"val\.json: the file is empty"),
        ({"train/images/t1.xml": ""}, r"t1\.xml: the file is empty"),
        ({"background.txt": "t9.png\n"}, r"background\.txt: .* 't9\.png'"),
        ({"train.txt": "t1\nt2\nv1\n"}, "puts 'v1' in train, but .* in val"),
    ],
)
def test_read_dataset_rejects_files_that_would_be_ignored(write_files, files, message):
    root = write_files(LAYOUTS["dota"] | files)
    with pytest.raises(SpwoodError, match=message):
        split(root)
    with pytest.raises(SpwoodError, match=message):
        convert(root, "coco", out=root / "converted")
    assert check(root).error_count


def test_assign_subsets_adds_unlabeled_directory_to_training(write_files):
    root = write_files(LAYOUTS["dota"] | create_images("unlabeled/x.png"))
    assert count_objects(root) == {"t1": 1, "t2": 1, "x": 0}


def test_assign_subsets_ignores_val_that_repeats_train(write_files):
    yaml = "train: ../images\nval: ../images\nnames: [boat]\n"
    root = write_files(
        create_images("images/a.png") | {"labels/a.txt": YOLO_ROW, "data.yaml": yaml}
    )
    assert build_inventory(root).subset_names == ["train"]


def test_scan_file_tree_skips_symbolic_link_loops(write_files):
    root = write_files(LAYOUTS["dota"])
    (root / "train/images/up").symlink_to(root)
    assert count_objects(root) == {"t1": 1, "t2": 1}


def test_commands_name_unknown_parameters_and_values(dataset_directory):
    with pytest.raises(SpwoodError, match="no parameter 'sparce'"):
        split(dataset_directory, sparce=10)
    with pytest.raises(SpwoodError, match="`kind` must be rbox or hbox, not 'HBOX'"):
        read_dataset(dataset_directory, kind="HBOX")


TILE = "{subset}/{stem}__1024__0___0"
META = "acquisition dates:2016/5/4\nimagesource:GoogleEarth\ngsd:0.146\n"
ULTRALYTICS_RUNS = create_images(
    "runs/obb/train/val_batch0_labels.png", "runs/obb/predict/v1.png", "runs/val/exp2/P_curve.png"
) | {"runs/obb/predict/labels/t1.txt": YOLO_ROW * 2, "runs/obb/train/args.yaml": "task: obb\n"}


@pytest.mark.parametrize(
    ("layout", "files", "reason"),
    [
        ("dota", {"train/meta/t1.txt": META, "val/meta/v1.txt": META}, "not a label file"),
        ("yolo", ULTRALYTICS_RUNS, "a training tool's output"),
        (
            "yolo",
            create_images("ships/first/results.png")
            | {"ships/first/args.yaml": "task: obb\n", "ships/first/weights/best.pt": "?"},
            "a training tool's output",
        ),
        ("yolo", {"labels/train_original/t1.txt": ROW.replace("boat 0", "boat 1")}, "variant"),
        ("dota", create_images("train/images_with_boxes/t1.png", "vis/v1.png"), "a preview"),
        ("dota", create_layout("Full/AllImages/{stem}.png", "Full/labels/{stem}.txt", ROW), "copy"),
        (
            "dota",
            create_layout("split_ss/" + TILE + ".png", "split_ss/" + TILE + ".txt", ROW),
            "tile",
        ),
        (
            "dior",
            create_layout("Train/AllImages/{stem}.png", "Train/Annotations/{stem}.xml", VOC_XML)
            | {"ImageSets/Main/trainval.txt": "Train/AllImages/v1.png\n"},
            "a copy",
        ),
        ("dota", {"val_inshore/v1.png": create_png("v1"), "val_inshore/v1.txt": ROW}, "a copy"),
    ],
)
def test_build_inventory_lists_redundant_files_as_unused(write_files, layout, files, reason):
    root = write_files(LAYOUTS[layout] | files)
    assert count_objects(root) == {"t1": 1, "t2": 1}
    assert count_objects(root, ["val"]) == {"v1": 1}
    result = check(root)
    assert not result.error_count
    assert any(reason in text for text in result.unused.values())


def test_merge_redundant_images_compares_the_labels_of_a_copy(write_files):
    root = write_files(LAYOUTS["dota"] | {"full/t1.png": create_png("t1"), "full/t1.txt": ROW * 2})
    with pytest.raises(SpwoodError, match="different labels for 't1'"):
        read_dataset(root)


def test_read_dataset_accepts_labels_in_a_training_tool_output(write_files):
    root = write_files(LAYOUTS["yolo"] | ULTRALYTICS_RUNS)
    assert count_objects(root, labels="runs/obb/predict/labels") == {"t1": 2, "t2": 0}


@pytest.mark.parametrize("parent", ["training_data", "test_project", "dev_project"])
def test_assign_subsets_rejects_paths_that_name_two_subsets(write_files, parent):
    prefix = parent + "/ships_{subset}/"
    root = write_files(create_layout(prefix + "{stem}.png", prefix + "{stem}.txt", ROW))
    with pytest.raises(SpwoodError, match="would be left out"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.csv", 'file,site\n"v1.png",north\n'),
        ("valid.lst", "v1\n"),
        ("splits.json", '{"train": ["t1", "t2.png"], "val": ["v1"], "seed": 0}'),
        ("meta.csv", "site,file,Split\nn,t1.png,train\nn,t2.png,train\ns,v1.png,val\n"),
        ("subsets.csv", "subset,id\ntrain,t1\ntrain,t2\ntest,v1\n"),
    ],
)
def test_read_subset_lists_reads_tables_and_other_suffixes(write_files, name, content):
    files = create_layout("images/{stem}.png", "labelTxt/{stem}.txt", ROW, {name: content})
    assert count_objects(write_files(files)) == {"t1": 1, "t2": 1}


def test_pair_file_ignores_the_upload_prefix(write_files):
    root = write_files(create_images("images/a.png") | {"labels/0123abcd-a.txt": YOLO_ROW})
    assert count_objects(root) == {"a": 1}


def test_find_shared_scenes_rejects_a_tile_of_a_held_out_scene(write_files):
    root = write_files(LAYOUTS["dota"] | create_images("train/images/v1__1024__0___0.png"))
    with pytest.raises(SpwoodError, match="'v1' of val is the same scene as 'v1__1024__0___0'"):
        read_training_dataset(root)


def test_find_shared_scenes_accepts_tiles_of_subsets_numbered_alike(write_files):
    files = create_images("data/train/images/1.png", "data/val/images/1.png")
    root = write_files(files | {f"data/{name}/labelTxt/1.txt": ROW for name in IMAGES})
    tile(root / "data", out=root / "tiles")
    assert len(read_training_dataset(root / "tiles").objects) == 1


def test_describe_unassigned_images_names_a_remedy_for_training(write_files):
    root = write_files(LAYOUTS["dior"] | create_images("JPEGImages/unlisted.png"))
    with pytest.raises(SpwoodError, match=r"with `subset` \(to train, make a split"):
        read_training_dataset(root)
    directory = split(root, subset=["train"]).folder
    assert read_training_dataset(directory).names == ("t1", "t2")


def test_write_split_locates_an_image_that_keeps_a_repeated_stem(write_files):
    files = create_images("train/trainimg/1.png", "train/trainimgr/1.png")
    root = write_files(files | {"train/trainlabel/1.txt": ROW, "train/trainlabelr/1.txt": ROW * 2})
    assert count_objects(split(root).folder) == count_objects(root) == {"1": 1, "trainimgr_1": 2}
