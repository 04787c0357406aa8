"""The subset, role and group that a directory's name denotes."""

import functools
import re

from spwood_data.storage.file_tree import Directories
from spwood_data.structures.dataset import DEFAULT_SUBSET

UNASSIGNED_SUBSET = "other"  # images that the layout leaves out of every subset
HELD_OUT_SUBSETS = ("val", "test")  # in order of preference
SUBSET_ORDER = ("train", "val", "trainval", "test", DEFAULT_SUBSET, UNASSIGNED_SUBSET)


_SUBSET_WORDS = (
    r"(?P<trainval>train(?:ing)?(?:and)?val(?:id(?:ation)?)?)"
    r"|(?P<train>train(?:ing)?|trn)"
    r"|(?P<test>test(?:ing)?(?:dev|challenge)?|tst)"
    r"|(?P<val>val(?:id(?:ation|ate|ating|a[cz]\w+|ierung)?)?|dev|eval(?:uation)?|h[eo]ldout)"
)
_IMAGE_WORDS = r"(?:jpeg|png|all)?(?:images?|imgs?)"
_LABEL_WORDS = r"(?:rec)?labels?(?:txt|xml)?|annotations?|annfiles"
_FILLER_WORDS = r"dataset|data|subset|sets?|split|obj|instances|coco|dota|task|gt|hbb|obb|[rv]"
_ANY_ROLE = rf"(?:{_IMAGE_WORDS}|{_LABEL_WORDS}|{_FILLER_WORDS})*"
_EXACT_SUBSET = re.compile(rf"{_ANY_ROLE}(?:{_SUBSET_WORDS}){_ANY_ROLE}")
_ROLE_WORDS = re.compile(
    rf"v\d+\.\d+|{_IMAGE_WORDS}|{_LABEL_WORDS}|(?:oriented|horizontal) bounding boxes|[\W_]"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PREVIEW_WORD = re.compile(
    r"vis(uali[sz]\w+)?|previews?|drawn?|plots?|overlays?|gt|boxes|annotated"
)
# Where Ultralytics, YOLOv5, mmrotate and Weights & Biases write by default.
_TOOL_OUTPUT = re.compile(
    r"(?:.*?/)??(?:runs/(?:detect|obb|segment|pose|classify|\w+/exp\d*)|work_dirs|wandb)(?=/)"
)


@functools.lru_cache(maxsize=4096)
def parse_subset_name(name: str, *, exact: bool = False) -> str | None:
    """Return the subset that a directory or file name denotes, or None.

    Args:
        name: A name without suffix, such as `training`, `val2017` or `JPEGImages-test`.
        exact: Reject a name with unknown words, such as `ships_val`.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    for candidate in ["".join(words), *([] if exact else words)]:
        if match := _EXACT_SUBSET.fullmatch(candidate):
            return match.lastgroup
    return None


@functools.lru_cache(maxsize=4096)
def infer_subset(directories: Directories) -> str | None:
    """Return the subset that a path denotes. An exact inner name refines an outer one."""
    subset = None
    for name in directories:
        subset = parse_subset_name(name, exact=subset is not None) or subset
    return subset


@functools.cache
def are_subsets_compatible(first: str | None, second: str | None) -> bool:
    """Return whether one image can be in both. None stands for an unknown subset."""
    subsets = {first, second} - {None}
    return len(subsets) < 2 or subsets in ({"trainval", "train"}, {"trainval", "val"})


@functools.lru_cache(maxsize=4096)
def compute_group_key(directories: Directories) -> tuple[str, ...]:
    """Return a path without role and subset words: `images/day1` equals `day1/labels`."""
    remainders = (
        re.sub(_SUBSET_WORDS, "", remainder) if parse_subset_name(name) else remainder
        for name in directories
        for remainder in [_ROLE_WORDS.sub("", name.casefold())]
    )
    return tuple(filter(None, remainders))


def is_image_directory(name: str) -> bool:
    return bool(re.search(_IMAGE_WORDS, name.lower()))


def is_label_directory(name: str) -> bool:
    return bool(re.search(_LABEL_WORDS, name.lower()))


def is_unlabeled_directory(name: str) -> bool:
    return name.lower().startswith("unlabel")


def is_preview_directory(name: str) -> bool:
    return any(_PREVIEW_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


def find_tool_output(directories: Directories) -> str | None:
    """Return the leading part of a path that is a training tool's default output directory."""
    match = _TOOL_OUTPUT.match("/".join([*directories, ""]))
    return match[0] if match else None


def is_mask_directory(name: str) -> bool:
    """Return whether the name is one under which VOC, CVAT or HRSC2016 store rendered masks."""
    return bool(re.fullmatch(r"segmentation(class|object|s)\w*|(land)?masks?", name.lower()))
