import numpy as np
import pytest
import torch

from spwood_data import read_dataset
from spwood_data.geometry.boxes import compute_corners, compute_enclosing_boxes
from spwood_data.images.codecs import write_image
from spwood_train.config.loader import apply_overrides
from spwood_train.inference import sharding
from spwood_train.inference.predictor import Predictor
from spwood_train.inference.torch_network import TorchNetwork, detect_candidates
from spwood_train.inference.tta import TTA_TRANSFORMS
from spwood_train.modeling.detector import Detector

from train_helpers import SMALL_CONFIG, BlobDetector, build_blob_predictor


def detect_image(predictor, pixels):
    return predictor.detect_windows(predictor.iterate_windows(0, pixels))


@pytest.mark.parametrize("scale", [1, 0.5, 2])
@pytest.mark.parametrize("shape", [(90, 130), (1300, 2500)])
def test_detect_windows_returns_each_object_once_and_untruncated(shape, scale):
    pixels, expected = np.zeros((*shape, 3), np.uint8), []
    for row, y in enumerate(range(0, shape[0] - 20, 50)):
        for x in range(6 * row % 100, shape[1] - 79, 100):  # seams cross objects at every offset
            pixels[y : y + 20, x : x + 80] = 255
            expected.append((x + 40, y + 10, 80, 20, 0))
    detections = detect_image(build_blob_predictor(scale), pixels)
    assert len(detections) == len(expected)
    boxes = compute_enclosing_boxes(detections.corners)
    boxes = boxes[np.lexsort(boxes[:, :2].round().T)]
    assert compute_corners(boxes) == pytest.approx(compute_corners(np.array(expected)), abs=0.6)


def test_detect_windows_merges_object_longer_than_window_overlap():
    pixels = np.zeros((100, 1848, 3), np.uint8)
    pixels[40:60, 500:1400] = 255
    assert len(detect_image(build_blob_predictor(), pixels)) == 1


@pytest.mark.parametrize("transform", TTA_TRANSFORMS)
def test_detect_windows_inverts_each_tta_transform(transform):
    pixels = np.zeros((92, 132, 3), np.uint8)
    pixels[8:28, 20:80] = 255
    detections = detect_image(build_blob_predictor(transforms=[transform]), pixels)
    assert compute_enclosing_boxes(detections.corners)[0] == pytest.approx(
        [50, 18, 60, 20, 0], abs=0.5
    )


@pytest.mark.parametrize("batch_pixel_count", [1, 100_000, 10**8])
def test_detect_windows_is_independent_of_batch_size(batch_pixel_count, monkeypatch):
    monkeypatch.setattr(TorchNetwork, "batch_pixel_count", batch_pixel_count)
    rng, windows, expected = np.random.default_rng(0), [], []
    predictor = build_blob_predictor(transforms=TTA_TRANSFORMS)
    shapes = 4 * rng.integers(20, 40, (70, 2))
    shapes[30] = 1500, 1900
    for index, (height, width) in enumerate(shapes.tolist()):
        scene = np.zeros((height, width, 3), np.uint8)
        left, top = 4 * rng.integers([(width - 60) // 4, (height - 20) // 4])
        scene[top : top + 20, left : left + 60] = 255
        windows += predictor.iterate_windows(index, scene)
        expected.append((left + 30, top + 10, 60, 20, 0))
    detections = predictor.detect_windows(windows)
    assert detections.image_index.tolist() == list(range(len(shapes)))
    assert compute_enclosing_boxes(detections.corners) == pytest.approx(np.array(expected), abs=0.5)


def test_submit_batch_shares_forward_passes_and_matches_single_images():
    torch.manual_seed(0)
    model = Detector(SMALL_CONFIG.model, 2).eval()
    model.mixed_precision = False
    model.class_tower.set_bias(0)  # so that the padding has candidates too
    rng, batch_sizes = np.random.default_rng(0), []
    shapes = [(33, 64), (90, 40), (64, 35), (50, 50), (70, 64)]
    images = [rng.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    with torch.no_grad():
        expected = [detect_candidates(model, torch.tensor(image[None]))[:2] for image in images]
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    results = TorchNetwork(model).submit_batch(images)()
    assert batch_sizes == [3, 2]
    for (boxes, scores), (expected_boxes, expected_scores) in zip(results, expected, strict=True):
        weights, expected_weights = scores.sum(1), expected_scores[0].sum(1).numpy()
        assert np.count_nonzero(weights) == np.count_nonzero(expected_weights) < len(weights)
        # A sum, since locations with nearly equal scores may swap.
        expected_sums = expected_weights @ expected_boxes[0, :, :4].numpy()
        assert weights @ boxes[:, :4] == pytest.approx(expected_sums, rel=1e-4)


def test_from_config_reads_inferred_settings():
    overrides = {"scale": 0.5, "round_classes": ["tank"], "value_range": [0, 4000]}
    config = apply_overrides(SMALL_CONFIG, {"data": overrides})
    predictor = Predictor.from_config(BlobDetector(), ["ship", "tank"], config)
    assert predictor.is_round.tolist() == [False, True]
    assert (predictor.scale, predictor.value_range) == (0.5, (0, 4000))


def test_detect_dataset_sharded_reads_one_shard_and_gathers_in_image_order(tmp_path, monkeypatch):
    for index in range(3):
        pixels = np.zeros((64, 96, 3), np.uint8)
        pixels[20:40, 10 * index : 10 * index + 40] = 255
        write_image(tmp_path / f"{index}.png", pixels)
    (tmp_path / "0.txt").write_text("0 20 40 40 bar")
    dataset, predictor = read_dataset(tmp_path), build_blob_predictor()
    monkeypatch.setattr("spwood_train.runtime.distributed.get_world_size", lambda: 2)
    expected = predictor.detect_dataset(dataset).objects
    assert expected.image_index.tolist() == [0, 1, 2]  # the predictor itself does not shard
    monkeypatch.setattr(sharding, "gather_objects", lambda local: [local, expected[1:2]])
    gathered = sharding.detect_dataset_sharded(predictor, dataset).objects
    assert np.array_equal(gathered.corners, expected.corners)
