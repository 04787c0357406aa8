from dataclasses import replace

import numpy as np
import pytest
from layer_helpers import write_raster

from spwood_data import Dataset, Instances
from spwood_data.completion.count_estimates import CountEstimate
from spwood_data.completion.label_completion import complete_labels
from spwood_data.geometry.boxes import compute_corners
from spwood_data.visualization.tables import build_completion_table

OBJECT_COUNT, CLUTTER_COUNT = 600, 300


def create_boxes(count, image_index=0, **fields):
    rows, columns = np.divmod(np.arange(count), 30)
    boxes = np.column_stack([20 + 30 * columns, 20 + 30 * rows, np.tile([16, 8, 0], (count, 1))])
    return Instances.from_arrays(image_index, 0, compute_corners(boxes.astype(float)), **fields)


def simulate_survey(seed, label_count):
    """Return a sample of the objects, and detections that miss a fifth and include clutter."""
    rng = np.random.default_rng(seed)
    scores = np.append(rng.uniform(0.1, 0.9, OBJECT_COUNT), rng.uniform(0.05, 0.2, CLUTTER_COUNT))
    detections = create_boxes(len(scores), score=scores)[rng.random(len(scores)) > 0.2]
    labels = create_boxes(OBJECT_COUNT)[np.sort(rng.permutation(OBJECT_COUNT)[:label_count])]
    return Dataset.from_instances(["a", "b"], ["ship"], labels), detections


def estimate_count(dataset, detections):
    return complete_labels(dataset, detections).count_estimates["ship"]


def test_estimate_is_unbiased_and_its_interval_covers_the_true_count():
    completions = [complete_labels(*simulate_survey(seed, 60)) for seed in range(40)]
    estimates = [completion.count_estimates["ship"] for completion in completions]
    assert np.mean([e.count for e in estimates]) == pytest.approx(OBJECT_COUNT, rel=0.05)
    assert np.mean([e.low <= OBJECT_COUNT <= e.high for e in estimates]) >= 0.8
    assert max(e.high / e.low for e in estimates) < 1.6
    assert np.mean([len(c.dataset.objects) for c in completions]) < 0.7 * OBJECT_COUNT


def test_estimate_does_not_depend_on_the_score_threshold():
    dataset, detections = simulate_survey(0, 60)
    estimates = complete_labels(dataset, detections, 0.85).count_estimates
    assert estimates == {"ship": estimate_count(dataset, detections)}


def test_estimate_is_exact_if_every_object_is_detected_with_one_score():
    dataset = Dataset.from_instances(["a"], ["ship"], create_boxes(20))
    completion = complete_labels(dataset, create_boxes(1200, score=0.5))
    assert completion.count_estimates == {"ship": CountEstimate(1200, 1200, 1200)}
    assert build_completion_table(completion)[1][0][-1] == "1,200 (1,200 to 1,200)"


def test_complete_image_adds_exactly_its_labels():
    dataset, detections = simulate_survey(0, 60)
    expected = estimate_count(dataset, detections).count + 50
    labels = Instances.concatenate([dataset.objects, create_boxes(50, image_index=1)])
    dataset = replace(dataset, objects=labels, is_complete=np.array([False, True]))
    detections = Instances.concatenate([detections, create_boxes(90, image_index=1, score=0.95)])
    assert estimate_count(dataset, detections).count == expected


def test_no_estimate_from_few_labels_or_mostly_undetected_ones():
    assert estimate_count(*simulate_survey(0, 19)) is None
    dataset, detections = simulate_survey(0, 60)
    assert estimate_count(dataset, detections[detections.score > 0.7]) is None
    assert estimate_count(dataset, detections[:0]) is None


def test_estimate_counts_an_object_in_overlapping_rasters_once(tmp_path):
    dataset, detections = simulate_survey(0, 60)
    expected = estimate_count(dataset, detections).count
    copies = replace(detections, image_index=detections.image_index + 1)
    paths = tuple(write_raster(tmp_path / f"{name}.tif", size=(950, 950)) for name in "ab")
    dataset, detections = replace(dataset, paths=paths), Instances.concatenate([detections, copies])
    assert estimate_count(dataset, detections).count == expected
