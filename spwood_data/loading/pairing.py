"""Pairing label files, and the image references in documents and lists, with image files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spwood_data.loading.directory_names import (
    are_subsets_compatible,
    compute_group_key,
    infer_subset,
    parse_subset_name,
)
from spwood_data.loading.label_sources import LabelSource
from spwood_data.storage.file_tree import Directories, FileEntry
from spwood_data.storage.files import normalize_image_name
from spwood_data.structures.areas import Area
from spwood_data.structures.dataset import DEFAULT_SUBSET

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to each uploaded file


class LabelEntry(NamedTuple):
    """The labels that one source holds for one image."""

    source: LabelSource
    file: FileEntry
    reference: str  # the image's path as a document writes it; empty for a per-image file
    subset: str | None  # according to the label file's path and the reference

    @property
    def path(self) -> Path:
        return self.file.path


@dataclass(eq=False, slots=True)
class ImageEntry:
    """An image of a dataset, with its labels from every source."""

    stem: str
    directories: Directories
    path: Path | None  # None for labels without an image file
    labels: list[LabelEntry] = field(default_factory=list)
    subset: str = DEFAULT_SUBSET
    is_in_trainval: bool = False
    is_background: bool = False
    areas: tuple[Area, ...] = ()  # that GIS layers mark in it


class ImageIndex:
    """Finds the images that a label file or a reference may mean."""

    def __init__(self, files: Iterable[FileEntry]) -> None:
        self.images: list[ImageEntry] = []
        self.by_stem: dict[str, list[ImageEntry]] = defaultdict(list)
        self._by_group: dict[tuple[str, tuple[str, ...]], list[ImageEntry]] = defaultdict(list)
        self._group_names: set[str] = set()
        self._missing: dict[object, ImageEntry] = {}
        for file in files:
            group = compute_group_key(file.directories)
            image = self._add_image(file.stem, file.directories, file.path)
            self._by_group[file.stem, group].append(image)
            self._group_names.update(group)

    def find_closest(
        self, stem: str, directories: Directories, subset: str | None
    ) -> list[ImageEntry]:
        """Return the images named `stem` whose paths are most like `directories`.

        Args:
            stem: The image's file name without suffix.
            directories: Of the label file or list, then of the reference within it.
            subset: Excludes images in another subset's directory.
        """
        named = self.by_stem.get(stem, ())
        if len(named) == 1 and not self._group_names:  # a shortcut for the usual case
            is_compatible = are_subsets_compatible(subset, infer_subset(named[0].directories))
            return [named[0]] if is_compatible else []
        group = compute_group_key(directories)
        # `day1/labels/a.txt` never labels `day2/a.jpg`, even if `day1/a.jpg` is missing.
        required = self._group_names.intersection(group)
        for candidates in (self._by_group.get((stem, group), ()), named):
            matches = [
                image
                for image in candidates
                if are_subsets_compatible(subset, infer_subset(image.directories))
                and (not image.path or required.issubset(compute_group_key(image.directories)))
            ]
            if len(matches) > 1:
                distances = [_compute_distance(image, directories, subset) for image in matches]
                shortest = min(distances)
                return [m for m, d in zip(matches, distances, strict=True) if d == shortest]
            if matches:
                return matches
        return []

    def find_referenced(
        self, reference: str, directories: Directories, subset: str | None
    ) -> list[ImageEntry]:
        """As `find_closest`, for a path in a document or list, which may override a directory."""
        stem = normalize_image_name(reference)
        if stem != reference:
            directories += split_reference(reference)
        return (
            self.find_closest(stem, directories, subset)
            or self.find_closest(stem, directories, None)
            or self.find_closest(stem := _UPLOAD_PREFIX.sub("", stem), directories, subset)
            or self.find_closest(stem, directories, None)
        )

    def pair_file(self, source: LabelSource, file: FileEntry) -> list[ImageEntry]:
        """Attach a per-image label file to its image. More than one result is an ambiguity."""
        subset = infer_subset(file.directories)
        matches = []
        if self._by_group:
            stem = file.stem if file.stem in self.by_stem else normalize_image_name(file.stem)
            stem = stem if stem in self.by_stem else _UPLOAD_PREFIX.sub("", stem)
            matches = self.find_closest(stem, file.directories, subset)
        return self._attach(LabelEntry(source, file, "", subset), matches, file.stem, ())

    def pair_reference(self, source: LabelSource, reference: str) -> list[ImageEntry]:
        """As `pair_file`, for one image of a document."""
        directories = split_reference(reference)
        subset = infer_subset((*source.directories, source.files[0].stem))
        # CVAT's subset comes first. Later directories may describe the machine that exported it.
        subset = subset or (parse_subset_name(directories[0], exact=True) if directories else None)
        matches = self.find_referenced(reference, source.directories, subset)
        entry = LabelEntry(source, source.files[0], reference, subset)
        return self._attach(entry, matches, normalize_image_name(reference), directories)

    def _attach(
        self, entry: LabelEntry, matches: list[ImageEntry], stem: str, directories: Directories
    ) -> list[ImageEntry]:
        if not (matches := [image for image in matches if image.path]):
            key = stem, directories, entry.subset
            if (image := self._missing.get(key)) is None:
                directories = directories or entry.file.directories
                image = self._missing[key] = self._add_image(stem, directories, None)
            matches = [image]
        matches[0].labels.append(entry)
        return matches

    def _add_image(self, stem: str, directories: Directories, path: Path | None) -> ImageEntry:
        image = ImageEntry(stem, directories, path)
        self.images.append(image)
        self.by_stem[stem].append(image)
        return image


def split_reference(reference: str) -> Directories:
    """Return the directories of a path as a document or list writes it."""
    *directories, _ = reference.replace("\\", "/").split("/")
    return tuple(name for name in directories if name not in (".", ".."))


def _compute_distance(
    image: ImageEntry, directories: Directories, subset: str | None
) -> tuple[int, ...]:
    """Return a sort key that is lowest for the image that `directories` most likely means."""
    image_group, group = (set(compute_group_key(path)) for path in (image.directories, directories))
    return (
        image.directories != directories,
        -len(image_group & group),
        subset is not None and infer_subset(image.directories) != subset,
        len(image_group - group),
        -len({*image.directories} & {*directories}),
        infer_subset(image.directories) != subset,
    )
