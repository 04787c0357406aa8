from dataclasses import replace

import numpy as np
import pytest

from spwood_data import AnnotationType, SpwoodError, read_dataset
from spwood_data.images.codecs import write_image
from spwood_data.sampling.weak_labels import weaken_labels
from spwood_train.config.loader import apply_overrides
from spwood_train.data.batch_dataset import BatchDataset
from spwood_train.preprocessing.prepare import prepare_training_set

from train_helpers import SMALL_CONFIG, create_box_dataset


@pytest.mark.parametrize("mix", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_prepare_training_set_infers_round_classes_from_any_annotation_type(synthetic_dataset, mix):
    dataset = read_dataset(synthetic_dataset)
    classes = dataset.objects.class_index
    rows = np.concatenate([np.flatnonzero(classes == index)[:8] for index in np.unique(classes)])
    dataset = weaken_labels(replace(dataset, objects=dataset.objects[rows]), mix)
    prepared = prepare_training_set(dataset, SMALL_CONFIG.data)
    assert prepared.resolve_config(SMALL_CONFIG.data).round_classes == ("storage-tank",)


@pytest.mark.parametrize("size_ratio", [1, 1.2, 2**0.5])
def test_prepare_training_set_tightens_hbox_of_round_object(tmp_path, size_ratio):
    y, x = np.indices((100, 100, 3))[:2] + 0.5
    write_image(tmp_path / "a.png", np.uint8(40 + 150 * (np.hypot(x - 50, y - 50) < 15)))
    low, high = 50 - 15 * size_ratio, 50 + 15 * size_ratio
    (tmp_path / "a.txt").write_text(f"{low} {low} {high} {high} tank")
    prepared = prepare_training_set(read_dataset(tmp_path), SMALL_CONFIG.data)
    assert prepared.boxes[0, 2:4] == pytest.approx([30, 30], rel=0.1)


@pytest.mark.parametrize(
    ("lengths", "scale"), [([14, 14, 40, 40, 40], 2), ([7, 7, 68, 68, 68], 2**0.5)]
)
def test_prepare_training_set_enlarges_small_objects_within_the_limit_of_the_median(
    tmp_path, lengths, scale
):
    boxes = [(60 + 90 * k, 250, length, length / 4, 0.5) for k, length in enumerate(lengths)]
    prepared = prepare_training_set(
        create_box_dataset(tmp_path, boxes, (500, 500)), SMALL_CONFIG.data
    )
    assert prepared.image_cache.scale == pytest.approx(scale)


@pytest.mark.parametrize(("length", "scale"), [(10, 2**1.5), (40, 1), (142, 2**-0.5), (400, 0.25)])
def test_prepare_training_set_scales_images_by_object_size(tmp_path, length, scale):
    dataset = create_box_dataset(tmp_path, [(250, 250, length, length / 4, 0.5)], (500, 500))
    assert prepare_training_set(dataset, SMALL_CONFIG.data).image_cache.scale == pytest.approx(
        scale
    )


def test_prepare_training_set_accepts_named_round_classes(synthetic_dataset):
    config = apply_overrides(SMALL_CONFIG, {"data": {"round_classes": ["Storage Tank", "pool"]}})
    dataset = weaken_labels(read_dataset(synthetic_dataset), (0, 1, 0))
    targets = (
        BatchDataset(prepare_training_set(dataset, config.data), config).build_batch(0).targets
    )
    assert set(targets.class_index[targets.is_round].tolist()) == {0, 2}
    assert (targets.boxes[targets.is_round][:, 4] == 0).all()
    assert (
        targets.annotation_type[targets.is_visible & ~targets.is_round] == AnnotationType.HBOX
    ).all()
    with pytest.raises(SpwoodError, match="names 'silo'"):
        prepare_training_set(
            dataset, apply_overrides(SMALL_CONFIG, {"data": {"round_classes": ["silo"]}}).data
        )
