"""The manifest of each output type, and its validation. Keys that are not declared are ignored.

The check is derived from the annotations, without pydantic, whose import would slow every command.
"""

import typing
from collections.abc import Iterator
from types import UnionType
from typing import Any, Literal, NotRequired, TypedDict

_Number = int | float
_BoxType = Literal["rbox", "hbox"] | None
_Blocks = dict[str, list[list[int]]]  # by image name: left, top, right and bottom
_Weakening = TypedDict(
    "_Weakening", {"from": str, "mix": list[_Number], "jitter": _Number, "seed": int}
)


class ManifestHeader(TypedDict):
    format: int
    type: str


class _SplitOptions(TypedDict):
    method: str
    partial: _Number
    sparse: _Number
    labels: str | None
    kind: _BoxType
    class_field: NotRequired[str]
    crs: NotRequired[str]
    val: NotRequired[_Number | None]
    subset: list[str]
    images: str | None


class _SplitCounts(TypedDict):
    source: dict[str, int]
    in_labelled_scenes: dict[str, int]
    kept: dict[str, int]
    kinds: dict[str, int]
    images: int
    labelled_images: int
    degenerate: int


class SplitManifest(ManifestHeader):
    options: _SplitOptions
    seed: int
    source: str
    source_hash: str
    source_complete: NotRequired[bool]
    complete: bool
    held_out: list[str]
    held_out_blocks: NotRequired[_Blocks]
    excluded_blocks: NotRequired[_Blocks]  # those, and their ground in other images
    counts: _SplitCounts
    image_folders: list[str]
    image_files: NotRequired[dict[str, str]]
    classes: list[str]
    background: list[str]
    kind_in_doubt: bool
    weakened: NotRequired[_Weakening]
    areas: NotRequired[dict]


class _TrainingLabels(TypedDict):
    kinds: dict[str, int]
    scenes: str
    split: NotRequired[dict]
    edited: NotRequired[bool]


class RunManifest(ManifestHeader):
    preset: str
    kind: _BoxType
    complete_labels: bool
    weights: str | None
    data: str
    data_hash: str
    source: str
    labels: str | None
    subset: list[str] | None
    held_out: list[str]
    held_out_blocks: NotRequired[_Blocks]
    init: NotRequired[str]  # the run whose weights it started from
    classes: list[str]
    versions: dict[str, str]
    source_complete: NotRequired[bool | None]
    revisions: NotRequired[dict[str, str]]
    trained_on: dict[str, str]
    fingerprints: NotRequired[list[str]]
    class_field: NotRequired[str]
    crs: NotRequired[str]
    requested: NotRequired[dict]
    training_labels: NotRequired[_TrainingLabels]


class _DerivedDatasetManifest(ManifestHeader):
    sparse_or_weak: bool
    complete: NotRequired[bool]


class ConversionManifest(_DerivedDatasetManifest):
    to: str
    losses: list[str]


class TilingManifest(_DerivedDatasetManifest):
    size: int
    gap: int
    scales: list[_Number]


class MergeManifest(ManifestHeader):
    iou: _Number


class PredictionManifest(ManifestHeader):
    scores: dict[str, _Number]
    tta: bool
    skip_empty: bool
    unreadable: list[str]


class EvaluationManifest(ManifestHeader):
    mAP: _Number
    classes: dict
    protocol: dict
    images: int


class CompletionManifest(ManifestHeader):
    objects: dict
    cuts: dict
    hash: NotRequired[str]
    areas: NotRequired[dict]
    layer_hash: NotRequired[str]


class _DataOptions(TypedDict):
    labels: str | None
    kind: _BoxType
    complete_labels: bool
    class_field: NotRequired[str]
    crs: NotRequired[str]


class SuggestionsManifest(_DerivedDatasetManifest):
    data: str  # the dataset, split or earlier suggestions that the answers add to
    options: _DataOptions  # with which `data` is read
    suggestions: list[dict]


MANIFEST_TYPES: dict[str, type] = {
    "split": SplitManifest,
    "run": RunManifest,
    "conversion": ConversionManifest,
    "tiling": TilingManifest,
    "merge": MergeManifest,
    "prediction": PredictionManifest,
    "evaluation": EvaluationManifest,
    "completion": CompletionManifest,
    "suggestions": SuggestionsManifest,
}


def find_schema_errors(content: dict[str, Any], schema: Any, prefix: str = "") -> Iterator[str]:
    """Describe each key of the TypedDict `schema` that is missing from `content` or mistyped."""
    for key, hint in typing.get_type_hints(schema).items():
        expected = dict if typing.is_typeddict(hint) else hint
        if key not in content:
            if key in schema.__required_keys__:
                yield f"the key '{prefix}{key}' is missing"
        elif not _has_type(content[key], expected):
            type_name = expected.__name__ if type(expected) is type else expected
            yield f"the key '{prefix}{key}' must be {type_name}".replace("typing.", "")
        elif expected is not hint:
            yield from find_schema_errors(content[key], hint, f"{prefix}{key}.")


def _has_type(value: Any, expected: Any) -> bool:
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if origin in (typing.Union, UnionType):
        return any(_has_type(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin and isinstance(value, origin):  # list[T] or dict[str, T]
        items = value.values() if origin is dict else value
        return all(_has_type(item, arguments[-1]) for item in items)
    return type(value) is expected
