import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset

from data_helpers import (
    BNDBOX_XML,
    BOX_CORNERS,
    CLEAN_ROWS,
    ROBNDBOX_XML,
    WIDE_PNG,
    build_coco_json,
    build_voc_xml,
    list_hboxes,
)


def test_read_dataset_pairs_images_with_labels_by_stem(write_files):
    ignored_files = ["images/Thumbs.db", "images/.DS_Store", "images/._a.jpg", "labelTxt/._a.txt"]
    files = dict.fromkeys(
        ["images/a.jpg", "images/b.PNG", "images/c.v2.tif", *ignored_files], b"\xff"
    )
    dataset = read_dataset(
        write_files(files | {"labelTxt/a.txt": "", "labelTxt/c.v2.txt": CLEAN_ROWS})
    )
    assert dataset.names == ("a", "b", "c.v2")
    assert dataset.is_labeled.tolist() == [True, False, True]
    assert not dataset.is_complete.any()


def test_read_dataset_reports_both_images_with_one_stem(write_files):
    with pytest.raises(SpwoodError, match=r"a\.jpg and .*a\.png"):
        read_dataset(write_files({"images/a.jpg": "", "images/a.png": ""}))


def test_read_dataset_marks_listed_background_as_complete(read_rows):
    dataset = read_rows(CLEAN_ROWS, **{"images/sea.png": "", "background.txt": "sea.png\n"})
    assert dataset.is_complete.tolist() == [False, True]
    with pytest.raises(SpwoodError, match="names a, which has labels"):
        read_rows(CLEAN_ROWS, **{"background.txt": "a\n"})


def test_read_dataset_selects_dota_subsets_and_label_versions(write_files):
    directory = write_files(
        {
            "train/labelTxt-v1.0/labelTxt/a.txt": f"{BOX_CORNERS} ship\n",
            "train/labelTxt-v1.5/a.txt": CLEAN_ROWS,
            "val/labelTxt-v1.0/b.txt": CLEAN_ROWS,
            "test/images/c.png": "",
        }
    )
    assert len(read_dataset(directory).objects) == 1
    assert len(read_dataset(directory, labels="v1.5").objects) == 2
    assert read_dataset(directory, subset=["train", "val"]).names == ("a", "b")
    with pytest.raises(SpwoodError, match="no subset 'dev'"):
        read_dataset(directory, subset=["dev"])
    with pytest.raises(SpwoodError, match=r"labels=.v9"):
        read_dataset(directory, labels="v9")
    with pytest.raises(SpwoodError, match=r"val has no label directory .*v1\.5"):
        read_dataset(directory, subset=["train", "val"], labels="v1.5")


def test_read_dataset_defaults_to_root_images_beside_val_directory(write_files):
    directory = write_files(
        {"images/a.png": "", "labelTxt/a.txt": CLEAN_ROWS, "val/labelTxt/b.txt": CLEAN_ROWS}
    )
    assert read_dataset(directory).names == ("a",)
    assert read_dataset(directory, subset=["val"]).names == ("b",)


def test_read_dataset_rejects_unassigned_images_beside_val_directory(write_files):
    with pytest.raises(SpwoodError, match="into train/"):
        read_dataset(write_files({"a.png": "", "a.txt": CLEAN_ROWS, "val/b.png": ""}))


def test_read_dataset_marks_axis_aligned_rows_ambiguous_without_kind(write_files):
    directory = write_files({"labelTxt/a.txt": "0 0 9 0 9 5 0 5 ship\n"})
    assert read_dataset(directory).is_box_type_ambiguous
    assert read_dataset(directory, kind="hbox").objects.annotation_type.tolist() == [
        AnnotationType.HBOX
    ]
    assert not read_dataset(directory, kind="rbox").is_box_type_ambiguous
    with pytest.raises(SpwoodError, match="has a rotated box"):
        read_dataset(write_files({"labelTxt/a.txt": CLEAN_ROWS}), kind="hbox")


def test_read_dataset_reads_dior_layout(write_files):
    files = {
        "JPEGImages-trainval/1.jpg": "",
        "JPEGImages-trainval/2.jpg": "",
        "JPEGImages-test/3.jpg": "",
    }
    for number, subset in enumerate(["train", "val", "test"], 1):
        files[f"ImageSets/Main/{subset}.txt"] = f"{number}\r\n"
        for version, shape in (("Oriented", ROBNDBOX_XML), ("Horizontal", BNDBOX_XML)):
            files[f"Annotations/{version} Bounding Boxes/{number}.xml"] = build_voc_xml(
                f"<name>a</name>{shape}"
            )
    directory = write_files(files)
    assert (read_dataset(directory).names, read_dataset(directory).objects.annotation_type[0]) == (
        ("1",),
        AnnotationType.RBOX,
    )
    assert (
        read_dataset(directory, labels="horizontal").objects.annotation_type[0]
        == AnnotationType.HBOX
    )
    assert read_dataset(directory, subset=["test"]).paths == (directory / "JPEGImages-test/3.jpg",)


def test_read_dataset_counts_objects_of_real_datasets(real_data_directory):
    assert len(read_dataset(real_data_directory / "vhr10").objects) == 2920
    assert read_dataset(real_data_directory / "dota").count_classes()["ship"] == 531
    assert read_dataset(real_data_directory / "formats/dior-r").count_classes() == {"golffield": 1}


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/{}.json", "images/{}"),
        ("{}.json", "images"),
        ("{}/_annotations.coco.json", "{}"),
    ],
)
def test_read_dataset_separates_coco_subsets(write_files, labels, images):
    files = {}
    for subset in ("train", "val"):
        files[labels.format(subset)] = build_coco_json(
            {"bbox": [1, 2, 3, 4]}, name=f"{subset}-1.png"
        )
        files[f"{images.format(subset)}/{subset}-1.png"] = WIDE_PNG
    directory = write_files(files)
    for subset, dataset in (
        ("train", read_dataset(directory)),
        ("val", read_dataset(directory, subset=["val"])),
    ):
        assert (dataset.names, dataset.has_file.all(), len(dataset.objects)) == (
            (f"{subset}-1",),
            True,
            1,
        )


def test_read_dataset_separates_subsets_with_one_label_directory(write_files):
    files = {"images/train/a.png": WIDE_PNG, "images/val/b.png": WIDE_PNG}
    directory = write_files(
        files | {"labelTxt/a.txt": "1 2 ship\n", "labelTxt/b.txt": "3 4 ship\n"}
    )
    assert list_hboxes(read_dataset(directory)) == [[1, 2, 1, 2]]


def test_read_dataset_requires_labels_for_conflicting_sources(write_files):
    directory = write_files(
        {"first.json": build_coco_json(), "second.json": build_coco_json({"bbox": [1, 2, 3, 4]})}
    )
    with pytest.raises(SpwoodError, match="Choose one with `labels`"):
        read_dataset(directory)
    assert len(read_dataset(directory, labels="second").objects) == 1
