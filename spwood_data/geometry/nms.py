"""Non-maximum suppression of rotated boxes."""

from itertools import pairwise

import numpy as np

from spwood_data.geometry.spatial_index import PairIndex, filter_pairs_by_iou


def apply_rotated_nms(
    corners: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou_threshold: float
) -> np.ndarray:
    """Apply greedy NMS within each group, and return the kept indices by descending score.

    Args:
        corners: (N, 4, 2) quadrilaterals.
        scores: (N,) scores. Ties keep their order.
        groups: (N,) non-negative integers, such as `Instances.compute_group_keys`.
        iou_threshold: A box is suppressed above this IoU with a higher-scoring kept box.
    """
    order = np.argsort(-scores, kind="stable")
    if not len(order):
        return order
    corners, groups = corners.take(order, 0), groups[order]
    index, is_kept = PairIndex(corners, groups), np.ones(len(order), bool)
    # A box that an earlier batch suppressed is never queried, so stacked boxes cost one batch.
    for rows in index.iterate_batches(is_kept):
        pairs = index.find_candidates(rows, iou_threshold)
        # A box without a higher-scoring candidate is always kept. Applying those first leaves few
        # IoUs to compute.
        is_maximum = np.bincount(pairs[1], minlength=len(order))[pairs[0]] == 0
        for is_selected in (is_maximum, ~is_maximum):
            undecided = pairs[:, is_selected & is_kept[pairs[0]] & is_kept[pairs[1]]]
            (higher, lower), _ = filter_pairs_by_iou(corners, corners, undecided, iou_threshold)
            # The index returns pairs sorted by their first member.
            suppressors, starts = np.unique(higher, return_index=True)
            spans = pairwise([*starts.tolist(), len(lower)])
            for suppressor, (start, end) in zip(suppressors.tolist(), spans, strict=True):
                if is_kept[suppressor]:
                    is_kept[lower[start:end]] = False
    return order[is_kept]
