from dataclasses import replace

import numpy as np
import pytest
import tifffile

from spwood_data import SpwoodError
from spwood_data.images.reader import read_image
from spwood_train import Predictor, predict

from train_helpers import build_blob_predictor


@pytest.fixture(scope="module")
def predictor(trained_run):
    return Predictor.from_run(trained_run, device="cpu")


@pytest.fixture(scope="module")
def pixels(synthetic_dataset):
    return read_image(min((synthetic_dataset / "val/images").iterdir()))


@pytest.mark.parametrize(
    ("dtype", "gain", "is_gray"),
    [
        ("u1", 1, False),
        ("u1", 1, True),
        ("u2", 200, False),
        ("f4", 1 / 255, False),
        ("i8", 1, True),
    ],
)
def test_predict_image_equals_predict(
    predictor, trained_run, pixels, tmp_path, dtype, gain, is_gray
):
    array = ((pixels[..., 1] if is_gray else pixels) * float(gain)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="minisblack" if is_gray else "rgb")
    written = predict(trained_run, tmp_path / "a.tif", score=0, device="cpu", out=tmp_path / "out")
    expected, result = written.detections.objects, predictor.predict_image(array, score=0)
    assert len(result) == len(expected) > 0
    assert result.corners == pytest.approx(expected.corners)
    assert result.scores == pytest.approx(expected.score)
    assert [*result.class_names] == [predictor.classes[i] for i in expected.class_index]


def test_predict_image_applies_threshold_of_each_class(predictor, pixels):
    everything = predictor.predict_image(pixels, score=0)
    name = everything.class_names[0]
    thresholds = np.where(np.array(predictor.classes) == name, everything.scores[0], 1)
    result = replace(predictor, score_thresholds=thresholds).predict_image(pixels)
    assert result.class_names.tolist() == [name]
    assert predictor.predict_image(pixels, score=1).boxes.shape == (0, 5)


def test_predict_image_resamples_and_leaves_out_masked_pixels():
    image = np.ma.zeros((120, 400), np.uint8)
    image[30:60, 30:120] = image[30:60, 240:330] = 255
    image[:, 200:] = np.ma.masked
    result = replace(build_blob_predictor(), resolution=0.3).predict_image(image, resolution=0.1)
    assert result.boxes == pytest.approx(np.array([[75, 45, 90, 30, 0]]))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 64, 64), "u1"), "channels first"),
        (np.zeros((1, 64, 64), "f4"), "channels first"),
        (np.zeros((1, 64, 64, 3), "u1"), "must have the shape"),
        (np.zeros((64, 64), bool), "not of bool"),
        ("a.png", "For a file"),
    ],
)
def test_predict_image_refuses_other_layouts(image, message):
    with pytest.raises(SpwoodError, match=message):
        build_blob_predictor().predict_image(image)
