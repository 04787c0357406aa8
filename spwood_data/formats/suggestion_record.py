"""The layout and the manifest of the directory that `suggest` writes.

The directory holds no copy of the user's labels. It refers to the run's data, which may be an
earlier round of suggestions, and reading it adds the answers to those labels.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.storage.checksums import find_edited_files, read_checksums
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.storage.manifest import (
    list_outputs,
    read_manifest,
    read_output_type,
    resolve_stored_path,
)
from spwood_data.structures.class_names import index_classes
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances, Origin

SUGGESTIONS_TYPE = "suggestions"
SUGGESTIONS_DIRECTORY = Path("suggested")  # the default parent of the outputs
SUGGESTION_LAYER_FILE = "suggestions.gpkg"
PICTURE_DIRECTORY = "review"


@dataclass(frozen=True)
class Suggestion:
    """A model-labelled box at which a label is asked for, and the picture that shows it."""

    image: str
    class_name: str
    corners: np.ndarray  # (4, 2) in the image's pixels
    reason: str
    score: float  # 0 where the model detected nothing
    picture: str  # the stem of its files in `PICTURE_DIRECTORY`
    window: tuple[int, ...]  # the picture's left, top, right and bottom in the image's pixels
    scale: float  # picture pixels per image pixel

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        left, top, right, bottom = map(int, record["window"])
        return cls(
            str(record["image"]),
            str(record["class"]),
            np.array(record["corners"], float).reshape(4, 2),
            str(record["reason"]),
            float(record["score"]),
            Path(record["picture"]).name,
            (left, top, right, bottom),
            float(record["scale"]),
        )

    @property
    def picture_file(self) -> str:
        return f"{self.picture}.jpg"

    def to_json(self) -> dict[str, Any]:
        return {
            "image": self.image,
            "class": self.class_name,
            "corners": self.corners.tolist(),
            "reason": self.reason,
            "score": self.score,
            "picture": self.picture,
            "window": list(self.window),
            "scale": self.scale,
        }

    def to_picture(self, points: np.ndarray) -> np.ndarray:
        """Transform (..., 2) `points` from the image's pixels to the picture's."""
        return (points - self.window[:2]) * self.scale

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """Transform (..., 2) `points` from the picture's pixels to the image's."""
        return points / self.scale + self.window[:2]


def convert_to_dataset(suggestions: Sequence[Suggestion]) -> Dataset:
    """Return the suggestions as model-labelled boxes in their order, without image files."""
    names, image_index = np.unique([item.image for item in suggestions], return_inverse=True)
    classes, class_index = index_classes([item.class_name for item in suggestions])
    corners, scores = [item.corners for item in suggestions], [item.score for item in suggestions]
    objects = Instances.from_arrays(
        image_index, class_index, corners, score=scores, origin=Origin.MODEL_LABELED
    )
    return Dataset.from_instances(names.tolist(), classes, objects)


def read_suggestions(directory: Path) -> list[Suggestion]:
    """Return the suggestions as spwood wrote them to `directory`, best first."""
    records = read_manifest(directory, SUGGESTIONS_TYPE)["suggestions"]
    try:
        return list(map(Suggestion.from_json, records))
    except KeyError, TypeError, ValueError:
        path = directory / MANIFEST_FILE
        raise SpwoodError(f"{path}: the key 'suggestions' is damaged. Restore the file.") from None


def list_suggestion_rounds(data: Path) -> tuple[Path, list[Path]]:
    """Return the dataset or split that `data` builds on, and its suggestions, oldest first.

    If `data` holds no suggestions, it is returned with an empty list.
    """
    rounds: list[Path] = []
    while read_output_type(data) == SUGGESTIONS_TYPE:
        rounds.insert(0, data)
        data = resolve_stored_path(data, read_manifest(data)["data"])
        if not data.exists() or data in rounds:
            raise SpwoodError(
                f"{rounds[0]} adds its answers to the labels in {data}, which has been moved or "
                "replaced. Restore it."
            )
    return data, rounds


def find_unused_answers(parent: Path, data: Path) -> list[Path]:
    """Return the edited suggestions in `parent` that share the source of `data`, but are not in it.

    They are in the order in which they were written.
    """
    base, rounds = list_suggestion_rounds(data.resolve())
    unused = []
    for path in list_outputs(parent, SUGGESTIONS_TYPE):
        with contextlib.suppress(SpwoodError):  # about suggestions for other data
            is_unused = path.resolve() not in rounds and list_suggestion_rounds(path)[0] == base
            if is_unused and find_edited_files(path, read_checksums(path) or {}):
                unused.append(path)
    return unused
