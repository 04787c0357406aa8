from dataclasses import replace

import numpy as np
import pytest

from spwood_data import Instances, read_dataset
from spwood_data.completion.label_matching import LabelMatches
from spwood_data.images.codecs import write_image
from spwood_train.config.loader import load_preset
from spwood_train.data.training_set import MinedLabels
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.pseudo_labels.mining import mine_pseudo_labels, select_mined_labels

from train_helpers import build_blob_predictor


@pytest.mark.parametrize(
    ("budget", "transform_count", "scene_count"), [(1e9, 4, 3), (3e5, 1, 3), (1, 1, 1)]
)
def test_mine_pseudo_labels_covers_scenes_and_transforms_within_budget(
    tmp_path, budget, transform_count, scene_count
):
    scene = np.zeros((200, 400, 3), np.uint8)
    scene[40:60, 40:80] = scene[120:140, 240:280] = 255
    for name in "abcd":
        write_image(tmp_path / f"{name}.png", scene)
    (tmp_path / "c.txt").write_text("40 40 80 60 bar")
    (tmp_path / "background.txt").write_text("d")
    training_set = prepare_training_set(
        read_dataset(tmp_path), replace(load_preset("small").data, scale=0.5)
    )
    progress = []
    mined, metrics = mine_pseudo_labels(
        build_blob_predictor(0.5),
        training_set,
        budget / 4,
        [0],
        lambda *counts: progress.append(counts),
    )
    window_count = scene_count + (transform_count > 1)  # a large budget covers the background too
    assert progress == [(count, window_count) for count in range(window_count + 1)]
    assert (metrics["looks"], metrics["mined"]) == (transform_count, 2 * scene_count - 1)
    boxes = mined.boxes[mined.is_pseudo_label & (mined.instances.image_index == 2), :4]
    assert boxes == pytest.approx(np.array([[130, 65, 20, 10]]), abs=0.6)


def test_mine_pseudo_labels_takes_only_hard_negatives_from_complete_scenes(tmp_path):
    scene = np.zeros((200, 400, 3), np.uint8)
    scene[40:60, 40:80] = scene[120:140, 240:280] = 255
    for index in range(22):
        write_image(tmp_path / f"{index:02}.png", scene)
        if index < 20:
            (tmp_path / f"{index:02}.txt").write_text("40 40 80 60 bar")
    dataset = read_dataset(tmp_path)
    dataset = replace(dataset, is_complete=dataset.has_objects)
    training_set = prepare_training_set(dataset, replace(load_preset("small").data, scale=1))
    mined, _ = mine_pseudo_labels(build_blob_predictor(), training_set, 8 * 200 * 400, [0])
    assert sorted(mined.pseudo_labels.image_index) == [20, 20, 21, 21]
    # Complete scenes take only a fraction of the budget, however many there are.
    is_negative = ~mined.is_pseudo_label
    assert is_negative.sum() == 3
    assert (mined.instances.image_index[is_negative] < 20).all()
    assert np.allclose(mined.boxes[is_negative, :4], [260, 130, 40, 20])


def test_mine_pseudo_labels_spends_whole_budget_if_all_scenes_are_complete(tmp_path):
    scene = np.zeros((200, 400, 3), np.uint8)
    scene[40:60, 40:80] = scene[120:140, 240:280] = 255
    for index in range(10):
        write_image(tmp_path / f"{index}.png", scene)
        (tmp_path / f"{index}.txt").write_text("40 40 80 60 bar")
    dataset = replace(read_dataset(tmp_path), is_complete=np.ones(10, bool))
    training_set = prepare_training_set(dataset, replace(load_preset("small").data, scale=1))
    mined, _ = mine_pseudo_labels(build_blob_predictor(), training_set, 8 * 200 * 400, [0])
    assert mined.is_pseudo_label.tolist() == [False] * 8


def test_select_mined_labels_applies_relative_score_ranges():
    scores = [0.1, 0.2, 0.5, 0.6, 0.9]  # the threshold is 0.5
    detections = Instances.from_arrays(
        np.repeat([0, 1], 5), 0, np.zeros((10, 4, 2)), score=scores * 2
    )
    matches = LabelMatches(np.zeros(0, int), detections, np.array([0.5]))
    pseudo_labels, hard_negatives = select_mined_labels(matches, np.repeat([False, True], 5))
    assert pseudo_labels.image_index.tolist() == [0, 0]
    assert pseudo_labels.score == pytest.approx([0.84, 0.99])
    assert hard_negatives.image_index.tolist() == [0, 1, 1, 1]
    assert hard_negatives.score.tolist() == [0.2, 0.5, 0.6, 0.9]


@pytest.mark.parametrize("counts", [(5, 3), (0, 3), (0, 0)])
def test_mined_labels_round_trip_checkpoint_arrays_exactly(counts):
    rng = np.random.default_rng(0)
    arrays = [np.hstack([rng.integers(9, size=(n, 2)), rng.random((n, 6))]) for n in counts]
    mined = MinedLabels.from_arrays(*arrays)
    assert len(mined.pseudo_labels) == counts[0]
    assert all(map(np.array_equal, mined.to_arrays(), arrays, strict=True))
