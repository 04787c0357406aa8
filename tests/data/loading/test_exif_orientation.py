import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from spwood_data import AnnotationType, SpwoodError, convert, read_dataset
from spwood_data.completion.completion_io import write_completion
from spwood_data.completion.label_completion import complete_labels
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.images.reader import read_exif_orientation, read_image

STORED_BOX = [8, 16, 40, 24]
X_ANYLABELING = {"version": "4.2.1", "checked": False}
LABELME = {"version": "5.5.0"}


def write_oriented_image(path, orientation, size=(96, 64)):
    image, exif = Image.new("RGB", size), Image.Exif()
    image.paste("white", STORED_BOX)
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif, quality=100, lossless=True)


def write_label(path, box, size, tool):
    shape = {"label": "boat", "shape_type": "rectangle", "points": [box[:2], box[2:]]}
    sizes = {"imageWidth": size[0], "imageHeight": size[1]}
    path.write_text(json.dumps({"shapes": [shape], "imagePath": path.stem, **sizes, **tool}))


def locate_object(path):
    y, x = np.nonzero(read_image(path)[..., 0] > 127)
    return [int(v) for v in (x.min(), y.min(), x.max() + 1, y.max() + 1)]


def assert_labels_cover_objects(dataset):
    expected = [locate_object(dataset.paths[image]) for image in dataset.objects.image_index]
    assert expected and compute_hboxes(dataset.objects.corners).tolist() == expected
    for image, name in enumerate(dataset.names):
        assert dataset.stated_sizes.get(
            name, dataset.get_image_size(image)
        ) == dataset.get_image_size(image)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_align_labels_with_exif_transforms_x_anylabeling_labels(tmp_path, suffix):
    for orientation in range(1, 9):
        write_oriented_image(tmp_path / f"{orientation}{suffix}", orientation)
        write_label(tmp_path / f"{orientation}.json", STORED_BOX, (96, 64), X_ANYLABELING)
    dataset = read_dataset(tmp_path)
    assert_labels_cover_objects(dataset)
    assert set(dataset.objects.annotation_type) == {AnnotationType.HBOX}
    assert np.array_equal(dataset.objects.corners[:, 0], dataset.objects.corners.min(1))


@pytest.mark.parametrize(("orientation", "size"), [(3, (96, 64)), (6, (64, 96))])
def test_align_labels_with_exif_keeps_labelme_labels(tmp_path, orientation, size):
    write_oriented_image(tmp_path / "a.jpg", orientation)
    write_label(tmp_path / "a.json", locate_object(tmp_path / "a.jpg"), size, LABELME)
    assert_labels_cover_objects(read_dataset(tmp_path))


@pytest.mark.parametrize("tool", [LABELME, {}])
def test_align_labels_with_exif_follows_the_stated_size(tmp_path, tool):
    write_oriented_image(tmp_path / "a.jpg", 6)
    write_label(tmp_path / "a.json", STORED_BOX, (96, 64), tool)
    assert_labels_cover_objects(read_dataset(tmp_path))


@pytest.mark.parametrize(("orientation", "size"), [(3, (96, 64)), (6, (64, 64))])
def test_align_labels_with_exif_needs_evidence_for_an_unknown_tool(tmp_path, orientation, size):
    write_oriented_image(tmp_path / "a.jpg", orientation, size)
    write_label(tmp_path / "a.json", STORED_BOX, size, {})
    with pytest.raises(SpwoodError, match=f"a.jpg has the EXIF orientation {orientation}"):
        read_dataset(tmp_path)
    write_oriented_image(tmp_path / "b.jpg", 8)
    write_label(tmp_path / "b.json", STORED_BOX, (96, 64), {})
    assert_labels_cover_objects(read_dataset(tmp_path))


@pytest.fixture
def rotated_directory(tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    write_oriented_image(directory / "a.jpg", 3)
    write_label(directory / "a.json", STORED_BOX, (96, 64), X_ANYLABELING)
    return directory


@pytest.mark.parametrize("target", ["dota", "dior", "coco"])
def test_convert_output_is_not_transformed_twice(rotated_directory, tmp_path, target):
    convert(rotated_directory, target, out=tmp_path / "out")
    assert_labels_cover_objects(read_dataset(tmp_path / "out"))


def test_write_completion_rotates_the_pixels_of_review_images(rotated_directory, tmp_path):
    dataset = read_dataset(rotated_directory)
    write_completion(complete_labels(dataset, dataset.objects[:0]), tmp_path / "out")
    review = read_dataset(tmp_path / "out/review")
    assert_labels_cover_objects(review)
    assert read_exif_orientation(review.paths[0]) == 1
