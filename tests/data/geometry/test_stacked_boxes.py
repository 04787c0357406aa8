"""Overlap queries hold a bounded number of pairs, however densely boxes are stacked."""

import importlib
import tracemalloc

import numpy as np
import pytest

from spwood_data import Instances
from spwood_data.geometry.boxes import compute_corners
from spwood_data.geometry.nms import apply_rotated_nms
from spwood_data.geometry.spatial_index import find_best_overlaps, find_overlapping_pairs
from spwood_train.inference.postprocessing import fuse_detections


def create_boxes(count, spread):
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 30, 10, 0], [spread, spread, 40, 20, 0.5], (count, 5))
    return compute_corners(boxes), rng.random(count), rng.integers(2, size=count)


def test_overlap_queries_are_independent_of_batch_size(monkeypatch):
    corners, scores, groups = create_boxes(400, 150)

    def run_queries():
        arguments = corners[:200], groups[:200], corners[200:], groups[200:], 0.2
        detections = fuse_detections(
            [Instances.from_arrays(0, groups, corners, score=scores)], 0.3, box_voting=True
        )
        return [
            apply_rotated_nms(corners, scores, groups, 0.3),
            *find_overlapping_pairs(*arguments),
            *find_best_overlaps(*arguments),
            detections.corners,
        ]

    expected = run_queries()
    monkeypatch.setattr("spwood_data.geometry.spatial_index._MAX_BATCH_PAIRS", 200)
    for actual_array, expected_array in zip(run_queries(), expected, strict=True):
        assert np.array_equal(actual_array, expected_array)


@pytest.mark.parametrize("query", ["nms", "best"])
def test_overlap_queries_bound_memory_on_stacked_boxes(monkeypatch, query):
    monkeypatch.setattr("spwood_data.geometry.spatial_index._MAX_BATCH_PAIRS", 10_000)
    corners, scores, groups = create_boxes(3000 if query == "nms" else 700, 1)
    importlib.import_module("shapely")  # not while memory is traced
    tracemalloc.start()
    if query == "nms":
        assert len(apply_rotated_nms(corners, scores, groups, 0.1)) == 2
    else:
        best, _ = find_best_overlaps(corners, groups, corners, groups, 0.1)
        assert best.tolist() == list(range(len(corners)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10e6
