"""Assigning each image to one subset, so that no held-out image can reach training.

Lists such as `ImageSets/Main/val.txt` and YOLO's YAML file come first, then directory names.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from spwood_data.formats.builder import ValidationIssue
from spwood_data.loading import directory_names
from spwood_data.loading.directory_names import (
    HELD_OUT_SUBSETS,
    UNASSIGNED_SUBSET,
    parse_subset_name,
)
from spwood_data.loading.pairing import ImageEntry, split_reference
from spwood_data.loading.subset_lists import ImageList
from spwood_data.structures.dataset import DEFAULT_SUBSET

_PRECEDENCE = ("val", "test", "train", "trainval", DEFAULT_SUBSET)


def assign_subsets(
    images: Sequence[ImageEntry], lists: Sequence[ImageList]
) -> list[ValidationIssue]:
    """Set each image's subset from lists and documents, else from directory names.

    Returns:
        An error for each image that is declared both for training and as held out.
    """
    declarations = _collect_declarations(lists)
    issues: list[ValidationIssue] = []
    unassigned = []
    for image in images:
        from_directory = directory_names.infer_subset(image.directories)
        declared = declarations[image]
        image.is_in_trainval = "trainval" in declared or from_directory == "trainval"
        for entry in image.labels:
            if entry.subset and entry.reference:
                declared[entry.subset] = entry.path
            elif entry.subset and from_directory in (None, "train", "trainval"):
                from_directory = entry.subset
        if "train" in declared:
            issues += _find_conflicts(image, declared, from_directory)
        subset = min(declared, key=_PRECEDENCE.index) if declared else None
        if subset in (None, "trainval", DEFAULT_SUBSET) and from_directory:
            subset = from_directory
        if subset:
            image.subset = subset
        else:
            unassigned.append(image)
    _exclude_ambiguous_images(images, declarations)
    _assign_remaining(images, unassigned, has_training_list=any(x.subset == "train" for x in lists))
    _exclude_stray_images(images)
    return issues


def _collect_declarations(lists: Sequence[ImageList]) -> dict[ImageEntry, dict[str, Path]]:
    """Return each image's listed subsets, each with the file that lists it."""
    training = [{*image_list.images} for image_list in lists if image_list.subset == "train"]
    declarations: dict[ImageEntry, dict[str, Path]] = defaultdict(dict)
    for image_list in lists:
        # Ultralytics requires `val:`, so a dataset without a validation set repeats `train:` there.
        if image_list.subset not in HELD_OUT_SUBSETS or {*image_list.images} not in training:
            for image in image_list.images:
                declarations[image][image_list.subset] = image_list.path
    return declarations


def _find_conflicts(
    image: ImageEntry, declared: dict[str, Path], from_directory: str | None
) -> Iterator[ValidationIssue]:
    held_out = {subset: path for subset, path in declared.items() if subset in HELD_OUT_SUBSETS}
    if from_directory in HELD_OUT_SUBSETS and image.path:
        held_out[from_directory] = image.path.parent
    for subset, path in held_out.items():
        yield ValidationIssue(
            f"{declared['train']} puts '{image.stem}' in train, but {path} puts it in {subset}. "
            "Remove it from one of them."
        )


def _exclude_ambiguous_images(
    images: Sequence[ImageEntry], declarations: Mapping[ImageEntry, dict[str, Path]]
) -> None:
    """Unassign images whose path names two subsets, as `training_data/ships_val` does."""
    subsets = {image.subset for image in images}
    ambiguous = set()
    for directories, subset in {(image.directories, image.subset) for image in images}:
        names = filter(None, map(parse_subset_name, reversed(directories)))
        inner = next(names, None)
        is_incompatible = not directory_names.are_subsets_compatible(inner, subset)
        if is_incompatible and (inner not in subsets or (inner, subset) == ("val", "train")):
            ambiguous.add(directories)
    for image in images:
        if image.directories in ambiguous and not declarations[image]:
            image.subset = UNASSIGNED_SUBSET


def _assign_remaining(
    images: Sequence[ImageEntry], unassigned: Sequence[ImageEntry], *, has_training_list: bool
) -> None:
    """Assign images without a subset to training, unless they could be held-out ones."""
    subsets = {image.subset for image in images} - {DEFAULT_SUBSET}
    if not subsets:
        return
    training = "trainval" if "trainval" in subsets and "train" not in subsets else "train"
    for image in unassigned:
        group = directory_names.compute_group_key(image.directories[:1])
        has_default_role = bool(image.directories) and not group
        if training in subsets:
            is_training = has_default_role and not (image.labels or subsets & {*HELD_OUT_SUBSETS})
        else:
            is_training = has_default_role and not has_training_list
        if not (is_training or _is_marked_for_training(image)):
            image.subset = UNASSIGNED_SUBSET
    divided_stems = {image.stem for image in images if image.subset in ("train", "val")}
    has_listed_val = any(image.subset == "val" and image.is_in_trainval for image in images)
    for image in images:
        if image.subset == DEFAULT_SUBSET:
            image.subset = training
        if image.subset == "trainval" and image.stem not in divided_stems:
            if training == "train":
                image.subset = UNASSIGNED_SUBSET
            elif has_listed_val:
                image.subset = "train"


def _is_marked_for_training(image: ImageEntry) -> bool:
    """Return whether `image` is in `unlabeled/`, or in CVAT's subset `default`."""
    prefixes = [name for entry in image.labels for name in split_reference(entry.reference)[:1]]
    if "default" in (*image.directories, *prefixes):
        return True
    return not image.labels and any(map(directory_names.is_unlabeled_directory, image.directories))


def _exclude_stray_images(images: Sequence[ImageEntry]) -> None:
    """Unassign unlabeled images outside `images/`, which may be previews with drawn boxes."""

    def is_in_image_directory(image: ImageEntry) -> bool:
        return any(map(directory_names.is_image_directory, image.directories))

    labeled = [image for image in images if image.path and image.labels]
    if labeled and all(map(is_in_image_directory, labeled)):
        for image in images:
            is_kept = (
                image.labels or image.subset in HELD_OUT_SUBSETS or is_in_image_directory(image)
            )
            if not (is_kept or _is_marked_for_training(image)):
                image.subset = UNASSIGNED_SUBSET
