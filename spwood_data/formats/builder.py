"""The builder that every reader fills, and the types that the dataset writers share."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formats.shapes import Shape
from spwood_data.formats.tokenizer import find_separator_errors, normalize_separators
from spwood_data.limits import MAX_COORDINATE
from spwood_data.storage.files import CONTROL_CHARACTER, read_text
from spwood_data.structures.class_names import index_classes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import BOX_CENTER, Instances, Origin

type Subsets = dict[str, Dataset]
type ImageDirectories = dict[str, list[Path]]  # by subset name, the directory of each image
type Losses = dict[tuple[str, str], np.ndarray]  # by noun and description, the affected items

_DIFFICULTIES = {"": 0, "none": 0, "0": 0, "false": 0, "1": 1, "true": 1, "2": 2}


class LabelFrame(Enum):
    """The pixel frame of a label file's coordinates, in an image with an EXIF orientation."""

    DISPLAYED = auto()  # the orientation is applied, as `read_image` does
    STORED = auto()  # the tool that wrote the file ignores the orientation
    UNKNOWN = auto()


class OriginEvidence(Enum):
    """What a label file says about the origins of its objects."""

    STATED = auto()  # it names them, but an edited box may still carry its old origin
    VERIFIED = auto()  # the reader has compared each box with its record


@dataclass(frozen=True)
class ValidationIssue:
    """An error or a warning about a label file."""

    message: str
    file: Path | None = None  # None if the message names the files itself
    location: str = ""  # such as "line 3"; empty for the file as a whole
    is_error: bool = True

    def __str__(self) -> str:
        prefix = ", ".join(str(item) for item in (self.file, self.location) if item)
        return f"{prefix}: {self.message}" if prefix else self.message


@dataclass(frozen=True)
class ParseResult:
    """A dataset without its invalid objects, with the source location of each valid one."""

    dataset: Dataset
    label_files: Mapping[str, Path]
    locations: np.ndarray  # for each object, the number of its line, shape or annotation
    location_unit: str  # which of those three
    issues: list[ValidationIssue]
    frames: Mapping[Path, LabelFrame] = field(default_factory=dict)  # DISPLAYED if not listed
    origin_evidence: Mapping[Path, OriginEvidence] = field(default_factory=dict)

    def create_issue(self, row: int, message: str, is_error: bool = True) -> ValidationIssue:
        """Return an issue at the file and location of the object with index `row`."""
        file = self.label_files[self.dataset.names[self.dataset.objects.image_index[row]]]
        location = f"{self.location_unit} {self.locations[row]}"
        return ValidationIssue(message, file, location, is_error)

    def require_valid(self) -> Dataset:
        """Return the dataset, or raise its first error."""
        errors = [issue for issue in self.issues if issue.is_error]
        if not errors:
            return self.dataset
        raise SpwoodError(summarize_issues(errors))


class DatasetBuilder:
    """Collects what a reader parses.

    Args:
        images: The image files by name.
        declared_classes: The class names that a class list gives, in its order.
    """

    def __init__(self, images: Mapping[str, Path], declared_classes: Sequence[str] = ()) -> None:
        self.images = images
        self.declared_classes = [normalize_class_name(name) for name in declared_classes]
        self.location_unit = "line"
        self.counts_only = False  # the caller needs no true geometry
        self.issues: list[ValidationIssue] = []
        self.label_files: dict[str, Path] = {}
        self.sizes: dict[str, tuple[int, int]] = {}
        self.frames: dict[Path, LabelFrame] = {}  # by label file; DISPLAYED if not listed
        self.origin_evidence: dict[Path, OriginEvidence] = {}  # by label file, if it has any
        self._class_indices: dict[str, int] = {}  # in order of first occurrence
        self._rows: list[tuple[Any, ...]] = []  # `Instances.from_arrays` arguments, then location
        self._batches: list[tuple[Instances, np.ndarray]] = []

    def add_image(self, name: str, file: Path, size: Sequence[object] = ()) -> int:
        """Register an image that `file` labels, and return its index for `add_instance`.

        Args:
            name: The image's name, or its path as a document writes it.
            file: The label file.
            size: The width and height that `file` states. Invalid values are ignored.
        """
        if name in self.label_files:
            raise ValueError(f"two images are named '{name}'. Rename one")
        if not name or CONTROL_CHARACTER.search(name):
            raise ValueError(f"{name!r} cannot be an image's name")
        self.label_files[name] = file
        if parsed_size := _parse_image_size(*map(str, size)):
            self.sizes[name] = parsed_size
        return len(self.label_files) - 1

    def add_instance(
        self,
        image_index: int,
        location: int,
        name: object,
        shape: Shape,
        difficulty: object = 0,
        *,
        score: float = 1.0,
        origin: Origin = Origin.GIVEN,
        weak_label: Sequence[float] = BOX_CENTER,
    ) -> None:
        """Add one object.

        Args:
            image_index: The index that `add_image` returned.
            location: The number of the object's line, shape or annotation, for messages.
            name: The class name, as written.
            shape: The annotation type and the corners, in pixels.
            difficulty: The difficulty, as written.
            score: The model's score; 1 for a given label.
            origin: Who made the label.
            weak_label: See `Instances.weak_label`.
        """
        if isinstance(name, (list, dict)):
            raise ValueError(f"the class name is {str(name)[:40]}; expected text")
        class_name, difficult = parse_class("" if name is None else str(name), str(difficulty))
        class_index = self._class_indices.setdefault(class_name, len(self._class_indices))
        annotation_type, corners = shape
        row = image_index, class_index, corners, annotation_type, difficult, score, origin
        self._rows.append((*row, weak_label, location))

    def add_instances(
        self, objects: Instances, names: Sequence[str], locations: np.ndarray
    ) -> None:
        """Add `objects`, whose class indices refer to `names`, with their (N,) `locations`."""
        known = self._class_indices
        indices = np.array([known.setdefault(name, len(known)) for name in names], int)
        objects = replace(objects, class_index=indices[objects.class_index])
        self._batches.append((objects, locations))

    @contextlib.contextmanager
    def capture_errors(self, file: Path, location: int | None = None) -> Iterator[None]:
        """Record a ValueError, KeyError or SpwoodError as an issue of `file`, and continue.

        Readers validate structure themselves, so any other exception is a bug and propagates.
        """
        try:
            yield
        except SpwoodError as error:
            self.issues.append(ValidationIssue(str(error)))
        except (ValueError, KeyError) as error:
            message = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            self.add_error(file, location, message.rstrip(".") + ".")

    def read_rows(self, file: Path) -> str:
        """Return a file's text with spaces as separators, or "" after recording why it cannot."""
        text = read_text(file)
        for line_number, message in (errors := find_separator_errors(text)).items():
            self.add_error(file, line_number, message)
        return "" if errors else normalize_separators(text)

    def add_error(self, file: Path, location: int | None, message: str) -> None:
        text = "" if location is None else f"{self.location_unit} {location}"
        self.issues.append(ValidationIssue(message, file, text))

    def skip_shape(self, file: Path, location: int, description: str) -> None:
        """Record a shape that is not an object, such as "a polyline", as a warning."""
        text = f"{self.location_unit} {location}"
        self.issues.append(ValidationIssue(f"skipped {description}.", file, text, is_error=False))

    def build(self, names: Sequence[str]) -> ParseResult:
        """Return the dataset of the images `names`, which must include every labeled one."""
        *columns, row_locations = [*zip(*self._rows, strict=True)] or [()] * 9
        batches = [(Instances.from_arrays(*columns), np.array(row_locations, int)), *self._batches]
        objects = Instances.concatenate([batch for batch, _ in batches])
        locations = np.concatenate([values for _, values in batches])
        indices = {name: index for index, name in enumerate(names)}
        image_index = np.array([indices[n] for n in self.label_files], int)[objects.image_index]
        parsed = list(self._class_indices)
        classes, class_index = index_classes(parsed, self.declared_classes, objects.class_index)
        dataset = Dataset(
            tuple(names),
            tuple(self.images.get(name) for name in names),
            np.array([name in self.label_files for name in names], bool),
            np.zeros(len(names), bool),
            classes,
            replace(objects, image_index=image_index, class_index=class_index),
            stated_sizes=self.sizes,
        )
        metadata = self.location_unit, self.issues, self.frames, self.origin_evidence
        result = ParseResult(dataset, self.label_files, locations, *metadata)
        is_valid = (np.abs(dataset.objects.corners.reshape(-1, 8)) <= MAX_COORDINATE).all(1)
        message = f"a coordinate is not a number within {MAX_COORDINATE:,.0f} of zero."
        self.issues += [result.create_issue(int(r), message) for r in np.flatnonzero(~is_valid)]
        rows = np.flatnonzero(is_valid)[np.argsort(image_index[is_valid], kind="stable")]
        dataset = replace(dataset, objects=dataset.objects[rows])
        return replace(result, dataset=dataset, locations=result.locations[rows])


@functools.lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return a class name from any source in the form that a label row can hold."""
    return " ".join(normalize_separators(name).split())


def summarize_issues(issues: Sequence[ValidationIssue]) -> str:
    """Return the first issue, and the count of the others."""
    others = f" Run spwood check to see {len(issues) - 1:,} more." if issues[1:] else ""
    return f"{issues[0]}{others}"


@functools.lru_cache(maxsize=4096)
def parse_class(name: str, difficulty: str) -> tuple[str, int]:
    """Return the normalized class name and the difficulty, or raise ValueError."""
    class_name = normalize_class_name(name)
    if not class_name:
        raise ValueError("the object has no class name")
    if CONTROL_CHARACTER.search(class_name):
        raise ValueError("the class name holds control characters")
    difficult = _DIFFICULTIES.get(difficulty.strip().lower().removesuffix(".0"))
    if difficult is None:
        raise ValueError(f"difficult is '{difficulty}', not 0 or 1")
    return class_name, difficult


@functools.lru_cache(maxsize=4096)
def _parse_image_size(*sides: str) -> tuple[int, int] | None:
    """Return a positive width and height, or None: a stated size is optional."""
    try:
        width, height = (int(float(side)) for side in sides)
    except ValueError, OverflowError:
        return None
    return (width, height) if width > 0 and height > 0 else None
