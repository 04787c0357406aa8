"""Matching different spellings of a class name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np


def compute_class_key(name: str) -> str:
    """Normalize case and separators, so that `Tennis court` and `tennis-court` compare equal."""
    return re.sub(r"[\s_-]+", "-", unicodedata.normalize("NFC", name).casefold())


def index_classes(
    names: Sequence[str], declared: Iterable[str] = (), name_indices: np.ndarray | None = None
) -> tuple[tuple[str, ...], np.ndarray]:
    """Merge the spellings in `names` into a class list.

    Args:
        names: Class names as spelled in the labels, with repetitions.
        declared: Classes that come first, as spelled. The others follow in alphabetical order,
            each in its most frequent spelling.
        name_indices: (N,) index in `names` of each object; by default one object per name.

    Returns:
        The class list, and the (N,) class index of each object.
    """
    name_indices = np.arange(len(names)) if name_indices is None else name_indices
    counts: Counter[str] = Counter()
    name_counts = np.bincount(name_indices, minlength=len(names)).tolist()
    for name, count in zip(names, name_counts, strict=True):
        counts[name] += count
    spellings: dict[str, str] = {}
    for name in [*declared, *sorted(+counts, key=lambda n: (compute_class_key(n), -counts[n], n))]:
        spellings.setdefault(compute_class_key(name), name)
    index_by_key = {key: index for index, key in enumerate(spellings)}
    class_indices = [index_by_key.get(compute_class_key(name), -1) for name in names]
    return tuple(spellings.values()), np.array(class_indices, np.int64)[name_indices]
