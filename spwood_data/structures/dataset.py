"""The dataset type: image names, class names, and the instances in the images."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count, format_list
from spwood_data.images.reader import read_image_size
from spwood_data.structures.areas import ImageAreas, is_inside_areas
from spwood_data.structures.blocks import ImageBlocks, is_inside_blocks
from spwood_data.structures.class_names import index_classes
from spwood_data.structures.instances import AnnotationType, Instances, Origin

DEFAULT_SUBSET = "all"  # the only subset of a dataset that is not divided


@dataclass(frozen=True)
class Dataset:
    """Images and their labels or detections. `names` and the next three fields are per image."""

    names: tuple[str, ...]  # of the images, without suffix
    paths: tuple[Path | None, ...]  # None where there are labels but no image file
    is_labeled: np.ndarray  # the image has a label file, which may be empty
    is_complete: np.ndarray  # everything without a label in the image is background
    classes: tuple[str, ...]
    objects: Instances
    # Every "rotated" box of the source is axis-aligned, and no annotation type was declared.
    is_box_type_ambiguous: bool = False
    stated_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # in label files
    areas: ImageAreas = field(default_factory=dict)  # of images that are complete only in part
    # Not part of the dataset: training does not read their pixels, and nothing is detected there.
    excluded_blocks: ImageBlocks = field(default_factory=dict)

    @classmethod
    def from_instances(
        cls, names: Sequence[str], classes: Sequence[str], objects: Instances
    ) -> Self:
        """Create a dataset whose images are all labeled, are not complete, and have no files."""
        mask = np.ones(len(names), bool)
        return cls(tuple(names), (None,) * len(names), mask, ~mask, tuple(classes), objects)

    @property
    def has_file(self) -> np.ndarray:
        """(image count,) mask of the images that have a file."""
        return np.array([path is not None for path in self.paths], bool)

    @property
    def has_objects(self) -> np.ndarray:
        """(image count,) mask of the images that have at least one object."""
        return np.bincount(self.objects.image_index, minlength=len(self.names)) > 0

    def get_image_size(self, image_index: int) -> tuple[int, int] | None:
        """Return width and height from the image's header, else from its label file, else None."""
        path = self.paths[image_index]
        return read_image_size(path) if path else self.stated_sizes.get(self.names[image_index])

    def require_image_size(self, image_index: int) -> tuple[int, int]:
        """Return `get_image_size`, or raise `SpwoodError` if the size is unknown."""
        if (size := self.get_image_size(image_index)) is None:
            name = self.names[image_index]
            raise SpwoodError(f"The size of '{name}' is required, but it has no image file.")
        return size

    def get_file_name(self, image_index: int) -> str:
        """Return the image's name with the suffix of its file, or with `.png` if it has none."""
        path = self.paths[image_index]
        return self.names[image_index] + (path.suffix if path else ".png")

    def select_images(self, mask: np.ndarray) -> Self:
        """Return the images under a boolean `mask`, with their objects."""
        rows = np.flatnonzero(mask)
        objects = self.objects[mask[self.objects.image_index]]
        names = tuple(self.names[row] for row in rows)
        return replace(
            self,
            names=names,
            areas={name: self.areas[name] for name in names if name in self.areas},
            excluded_blocks={n: b for n in names if (b := self.excluded_blocks.get(n))},
            paths=tuple(self.paths[row] for row in rows),
            is_labeled=self.is_labeled[rows],
            is_complete=self.is_complete[rows],
            objects=replace(objects, image_index=(np.cumsum(mask) - 1)[objects.image_index]),
        )

    def align_classes(self, classes: Sequence[str]) -> Self:
        """Reindex the classes: `classes` first, as spelled there, and then any others."""
        merged, class_indices = index_classes(self.classes, classes)
        objects = replace(self.objects, class_index=class_indices[self.objects.class_index])
        return replace(self, classes=merged, objects=objects)

    def align_images(self, other: Dataset) -> Self:
        """Move the objects to the images of `other` by name, and drop those in other images."""
        index_by_name = {name: index for index, name in enumerate(other.names)}
        new_indices = np.array([index_by_name.get(name, -1) for name in self.names], np.int64)
        image_index = new_indices[self.objects.image_index]
        return replace(
            self,
            names=other.names,
            paths=other.paths,
            is_labeled=other.is_labeled,
            is_complete=other.is_complete,
            areas=other.areas,
            excluded_blocks=other.excluded_blocks,
            objects=replace(self.objects, image_index=image_index)[image_index >= 0],
        )

    def drop_complete_areas(self) -> Self:
        """Return the dataset without the areas that stop being true when labels are removed."""
        areas = {n: tuple(a for a in v if a.kind != "complete") for n, v in self.areas.items()}
        return replace(self, areas={name: kept for name, kept in areas.items() if kept})

    def is_completely_labeled(self, image_index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the (N, 2) pixel `points` in a complete image or in an area."""
        mask = self.is_complete[image_index]
        for index, name in enumerate(self.names) if self.areas else ():
            if name in self.areas:
                rows = np.flatnonzero(image_index == index)
                mask[rows] |= is_inside_areas(self.areas[name], points[rows])
        return mask

    def is_excluded(self, instances: Instances) -> np.ndarray:
        """Return the (N,) mask of the `instances` whose center is in one of `excluded_blocks`."""
        mask = np.zeros(len(instances), bool)
        for index, name in enumerate(self.names) if self.excluded_blocks else ():
            if blocks := self.excluded_blocks.get(name):
                rows = np.flatnonzero(instances.image_index == index)
                mask[rows] = is_inside_blocks(blocks, instances.corners[rows].mean(1))
        return mask

    def confirm_labels(self) -> Self:
        """Return the dataset with every object given, as when the user has reviewed them all."""
        mask = self.objects.origin != Origin.GIVEN
        return replace(self, objects=self.objects.confirm_labels(mask))

    def declare_complete(self) -> Self:
        """Return the dataset in which every labeled image is complete and every object given."""
        return replace(self.confirm_labels(), is_complete=self.is_labeled)

    def select_given_labels(self) -> Self:
        """Return only what a person drew or confirmed: a refined box becomes its weak label."""
        if not self.objects.origin.any():
            return self
        is_predicted = self.objects.origin == Origin.MODEL_LABELED
        objects = self.objects[~is_predicted].restore_weak_labels()
        is_complete = self.is_complete.copy()
        is_complete[self.objects.image_index[is_predicted]] = False
        is_ambiguous = self.is_box_type_ambiguous and AnnotationType.RBOX in objects.annotation_type
        return replace(
            self, objects=objects, is_complete=is_complete, is_box_type_ambiguous=is_ambiguous
        )

    def group_rows_by_image(self) -> list[np.ndarray]:
        """Return, for each image, the ascending indices of its rows in `objects`."""
        order = np.argsort(self.objects.image_index, kind="stable")
        counts = np.bincount(self.objects.image_index, minlength=len(self.names))
        return np.split(order, np.cumsum(counts))[:-1]

    def count_classes(self) -> dict[str, int]:
        """Return the object count by class name."""
        counts = np.bincount(self.objects.class_index, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def count_annotation_types(self) -> dict[str, int]:
        """Return the object counts under the keys `rbox`, `hbox` and `point`."""
        types = self.objects.annotation_type
        return {member.name.lower(): int((types == member).sum()) for member in AnnotationType}

    def count_origins(self) -> dict[str, int]:
        """Return the object count by `Origin.text`."""
        return {origin.text: int((self.objects.origin == origin).sum()) for origin in Origin}

    def compute_digest(self) -> str:
        """Hash the names, the labels and the per-image flags, independently of the file format."""
        text = "\n".join([*self.names, *self.classes])
        digest = hashlib.sha256(text.encode(errors="surrogateescape"))
        objects = self.objects
        # Stored splits and runs record this hash, so the columns and their order are fixed.
        columns = [objects.image_index, objects.class_index, objects.corners]
        columns += [objects.annotation_type, objects.difficult, objects.score]
        if (objects.origin != Origin.GIVEN).any():
            columns += [objects.origin, objects.weak_label]
        for column in (self.is_labeled, self.is_complete, *columns):
            digest.update(column.astype(column.dtype.newbyteorder("<")).tobytes())
        for index, name in enumerate(self.names):
            for area in self.areas.get(name, ()):
                digest.update(f"{index} {area.kind} {area.polygon.wkt}".encode())
            if blocks := self.excluded_blocks.get(name):
                digest.update(f"{index} {blocks}".encode())
        return digest.hexdigest()


def require_image_paths(dataset: Dataset) -> list[Path]:
    """Return the path of every image, or raise `SpwoodError` if one has no file."""
    if missing := [n for n, path in zip(dataset.names, dataset.paths, strict=True) if not path]:
        raise SpwoodError(
            f"There is no file for {len(missing):,} of {format_count(len(dataset.names), 'image')}"
            f": {format_list(missing)}. Put the files in the dataset's image directory; a split "
            "must move with its dataset."
        )
    return [path for path in dataset.paths if path]


def filter_by_score(detections: Dataset, min_score: float) -> Dataset:
    """Keep the objects that score at least `min_score`."""
    return replace(detections, objects=detections.objects[detections.objects.score >= min_score])
