"""Random sampling by keyed 64-bit hashes.

A sample depends only on the seed and on the sampled items: not on the platform, the order of files
or rows, or a library's generator. Taking the lowest-ranked fraction also nests smaller samples in
larger ones. Changing these hashes changes every published split.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from spwood_data.structures.class_names import compute_class_key
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_labels import map_tiles_to_scenes

_STEPS_PER_PIXEL = 20  # fine enough to tell objects apart, and one-decimal labels lie mid-step


def hash_names(names: Iterable[str], key: str) -> np.ndarray:
    """Return one uint64 per name. Each `key` gives an independent set of hashes."""
    digests = (hashlib.blake2b(f"{key}\n{name}".encode(), digest_size=8) for name in names)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8").astype(np.uint64)


def hash_objects(dataset: Dataset, key: str) -> np.ndarray:
    """Return one uint64 per object. Its copies in overlapping tiles of a scene get equal hashes."""
    objects, scenes = dataset.objects, map_tiles_to_scenes(dataset)
    shape_hashes = hash_shapes(scenes.objects.corners)
    scene_hashes = hash_names(scenes.names, key)[scenes.objects.image_index]
    class_hashes = hash_names(map(compute_class_key, dataset.classes), key)[objects.class_index]
    hashes = mix_hashes(mix_hashes(scene_hashes + shape_hashes) + class_hashes)
    # Identical rows in one file are separate objects.
    duplicate_groups = mix_hashes(hashes + objects.image_index.astype(np.uint64))
    occurrences, _ = rank_within_groups(duplicate_groups, objects.difficult)
    return mix_hashes(hashes + occurrences.astype(np.uint64))


def hash_shapes(corners: np.ndarray) -> np.ndarray:
    """Return one uint64 for each of (N, 4, 2) corners, independent of the corner order."""
    steps = np.round(corners * _STEPS_PER_PIXEL).astype(np.int64).view(np.uint64)
    return mix_hashes(mix_hashes(steps[..., 0]) + steps[..., 1]).sum(1)


def rank_objects(hashes: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `rank_within_groups` by hash, counting rows with equal hashes as one object."""
    unique_hashes, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    ranks, group_sizes = rank_within_groups(groups[first_rows], unique_hashes)
    return ranks[inverse], group_sizes[inverse]


def rank_within_groups(groups: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's zero-based rank by `keys` within its group, and the size of that group."""
    order = np.lexsort((keys, groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    ranks, group_sizes = np.empty((2, len(order)), np.int64)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, sizes)
    group_sizes[order] = np.repeat(sizes, sizes)
    return ranks, group_sizes


def draw_uniform(hashes: np.ndarray, count: int) -> np.ndarray:
    """Return (N, count) uniform values in [-1, 1), determined by the (N,) `hashes`."""
    draws = mix_hashes(hashes[:, None] + np.arange(count, dtype=np.uint64))
    return (draws >> np.uint64(11)) / 2**52 - 1


def mix_hashes(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64, a bijection that scatters uint64 values."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
