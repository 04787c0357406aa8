from dataclasses import replace

import numpy as np
import pytest

from spwood_data import AnnotationType, Dataset, Instances, SpwoodError
from spwood_data.geometry.boxes import compute_corners
from spwood_data.images.codecs import write_image
from spwood_data.structures.instances import Origin
from spwood_train.config.loader import load_preset
from spwood_train.data.training_set import MinedLabels
from spwood_train.preprocessing.prepare import prepare_training_set

GIVEN, REFINED, MODEL = Origin
CONFIG = replace(load_preset("small").data, segmented_points=0, round_classes=())
BOXES = np.array([(40 + 80 * k, 50, 40, 12, 0.3) for k in range(2)] + [(300, 200, 300, 40, 0.2)])


@pytest.fixture
def dataset(tmp_path):
    """Return a given box, a box refined from its horizontal box, and three model-labelled ones."""
    write_image(tmp_path / "a.png", np.zeros((500, 500, 3), np.uint8))
    boxes = np.vstack([BOXES, BOXES[2] + [0, 150, 0, 0, 0], BOXES[0]])
    objects = Instances.from_arrays(
        0,
        0,
        compute_corners(boxes),
        score=[1, 0.3, 0.25, 1, 0.9],
        origin=[GIVEN, REFINED, MODEL, MODEL, MODEL],
        weak_label=[0, 0, 1, 1],
    )
    return replace(Dataset.from_instances(["a"], ["ship"], objects), paths=(tmp_path / "a.png",))


def test_prepare_training_set_infers_from_given_labels_only(dataset):
    prepared = prepare_training_set(dataset, CONFIG)
    assert prepared.dataset.objects.annotation_type.tolist() == [
        AnnotationType.RBOX,
        AnnotationType.HBOX,
    ]
    assert prepared.dataset.objects.score.tolist() == [1, 1]
    assert prepared.image_cache.scale == 1  # the 300 px model-labelled boxes would have lowered it
    objects = prepared.add_mined_labels(MinedLabels.from_arrays()).dataset.objects
    assert objects.origin.tolist() == [
        GIVEN,
        GIVEN,
        MODEL,
        MODEL,
    ]  # without the given box's duplicate
    assert objects.score[2:] == pytest.approx([0.7, 0.99])


def test_add_mined_labels_replaces_only_duplicate_unreviewed_box(dataset):
    prepared = prepare_training_set(dataset, replace(CONFIG, scale=0.5))
    detections = replace(dataset.objects, corners=dataset.objects.corners * 0.5 + 1)
    merged = prepared.add_mined_labels(MinedLabels.from_instances(detections[2:3], detections[3:]))
    assert merged.boxes[2:, :2] == pytest.approx(np.array([[151, 101], [150, 175]]))
    assert merged.hard_negatives.corners.mean(1)[:, 0] == pytest.approx([21])


def test_prepare_training_set_rejects_data_without_reviewed_labels(dataset):
    with pytest.raises(SpwoodError, match=r"3 model-labelled boxes.*`complete_labels=True`"):
        prepare_training_set(replace(dataset, objects=dataset.objects[2:]), CONFIG)
