"""Sampling which scenes are labeled, and which of their instances."""

from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np

from spwood_data.sampling.hashing import hash_names, hash_objects, rank_objects
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_names import parse_tile_name

SamplingMethod = Literal["single", "overall"]


def sample_labeled_scenes(dataset: Dataset, fraction: Fraction, seed: int) -> Dataset:
    """Keep the labels of `fraction` of the labeled scenes, and of at least one."""
    is_sampled = sample_scenes(dataset, dataset.is_labeled, fraction, f"scene {seed}")
    return keep_image_labels(dataset, is_sampled)


def sample_instances(
    dataset: Dataset, method: SamplingMethod, fraction: Fraction, seed: int
) -> Dataset:
    """Keep `fraction` of the instances of each class, rounded down, and at least one.

    Args:
        dataset: Scenes or tiles. The copies of an object in overlapping tiles are sampled as one.
        method: "single" samples within each scene, and "overall" across the dataset.
        fraction: From 0 to 1. With one `seed`, a smaller fraction gives a subset of a larger one.
        seed: The key of the hashes.
    """
    objects = dataset.objects
    groups = objects.class_index
    if method == "single":
        scene_names = [parse_tile_name(name).scene for name in dataset.names]
        scene_index = np.unique(scene_names, return_inverse=True)[1][objects.image_index]
        groups = replace(objects, image_index=scene_index).compute_group_keys(len(dataset.classes))
    ranks, group_sizes = rank_objects(hash_objects(dataset, f"object {seed}"), groups)
    unique_sizes, inverse = np.unique(group_sizes, return_inverse=True)
    quotas = np.array([_compute_sample_size(size, fraction) for size in unique_sizes.tolist()])
    return replace(dataset, objects=objects[ranks < quotas[inverse]])


def _compute_sample_size(count: int, fraction: Fraction) -> int:
    return max(1, int(count * fraction))


def sample_scenes(
    dataset: Dataset, is_candidate: np.ndarray, fraction: Fraction, key: str
) -> np.ndarray:
    """Return a per-image mask of `fraction` of the scenes, and of at least one.

    Args:
        dataset: Scenes or tiles. The tiles of a scene are sampled together.
        is_candidate: Per-image mask of the scenes to sample from.
        fraction: From 0 to 1.
        key: The purpose and the seed, as for `hash_names`.
    """
    hashes = hash_names((parse_tile_name(name).scene for name in dataset.names), key)
    ranked = np.unique(hashes[is_candidate])
    return np.isin(hashes, ranked[: _compute_sample_size(len(ranked), fraction)])


def keep_image_labels(dataset: Dataset, mask: np.ndarray) -> Dataset:
    """Make the images outside the boolean `mask` unlabeled."""
    return replace(
        dataset,
        is_labeled=dataset.is_labeled & mask,
        is_complete=dataset.is_complete & mask,
        objects=dataset.objects[mask[dataset.objects.image_index]],
    )
