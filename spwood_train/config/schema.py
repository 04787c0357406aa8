"""The training settings. Defaults are the `paper` preset, and other presets override them.

The sections are standard dataclasses, which `config.loader` validates with pydantic. The
error message of each value type completes the sentence "<key> must be ...".
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    StrictBool,
    StringConstraints,
    with_config,
)
from pydantic_core import CoreSchema, core_schema

from spwood_data.errors import SpwoodError

_MIN_POSITIVE = 1e-9


def _limit_range(low: float, high: float = math.inf) -> GetPydanticSchema:
    """Return the annotation of a finite `int` or `float` with inclusive limits."""

    def build_schema(number_type: type, handler: Any) -> CoreSchema:
        # Parsing the value as text accepts 5e-5, a string in YAML 1.1, and rejects a boolean.
        to_text = core_schema.no_info_plain_validator_function(str)
        to_float = core_schema.float_schema(ge=low, le=high, allow_inf_nan=False)
        expected = f"a {'whole ' if number_type is int else ''}number "
        expected += "above 0" if low == _MIN_POSITIVE else f"from {low:.10g}"
        expected += f" up to {high:.10g}" if high < math.inf else ""
        schema = core_schema.chain_schema([to_text, to_float, handler(number_type)])
        return core_schema.custom_error_schema(schema, "setting", custom_error_message=expected)

    return GetPydanticSchema(build_schema)


def _describe(expected: str) -> GetPydanticSchema:
    """Return an annotation that replaces every error of its type with `expected`."""

    def build_schema(source_type: Any, handler: Any) -> CoreSchema:
        schema = handler(source_type)
        return core_schema.custom_error_schema(schema, "setting", custom_error_message=expected)

    return GetPydanticSchema(build_schema)


def _check_ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError(pair)
    return pair


FiniteFloat = Annotated[float, _limit_range(-math.inf)]
UnitInterval = Annotated[float, _limit_range(0, 1)]
NonNegativeFloat = Annotated[float, _limit_range(0)]
PositiveFloat = Annotated[float, _limit_range(_MIN_POSITIVE)]
NonNegativeInt = Annotated[int, _limit_range(0)]
PositiveInt = Annotated[int, _limit_range(1)]
ClassName = Annotated[str, BeforeValidator(str)]  # YAML reads a name such as 747 as a number
ZoomRange = Annotated[tuple[PositiveFloat, PositiveFloat], _describe("a pair [low, high] above 0")]
_AscendingPair = Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_check_ascending)]
_PIXEL_RANGE = "a pair [low, high] with low < high, image or null"
PixelRange = Annotated[_AscendingPair | Literal["image", "legacy"] | None, _describe(_PIXEL_RANGE)]
_RESOLUTION = "metres per pixel above 0, native or null"
GroundResolution = Annotated[PositiveFloat | Literal["native"] | None, _describe(_RESOLUTION)]
_BandList = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
BandNumbers = Annotated[_BandList | None, _describe("a list of band numbers from 1, as in [4,3,2]")]
_MODULE = r"\w+(\.\w+)*"
BackboneName = Annotated[
    str,
    StringConstraints(pattern=rf"^({_MODULE}:)?\w[\w.-]*$"),
    _describe("the name of a timm model, such as convnext_tiny, or module:function"),
]
# An import path, or the description of a Python object that `config.extensions` records.
_Extension = Annotated[str, StringConstraints(pattern=rf"^({_MODULE}:\w+|<.+>)$")]
FilterName = Annotated[Literal["mpf", "cpf"] | _Extension, _describe("mpf, cpf or module:Class")]
LossName = Annotated[_Extension | None, _describe("module:function or null")]

Preset = Literal["paper", "small", "large"]
_PAPER_STEPS = 180_000
# The backbones that take torchvision's weights, not timm's default, with each stage's block count.
RESNETS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


@dataclass(frozen=True)
class ModelConfig:
    """The network architecture."""

    backbone: BackboneName = "resnet50"
    stages: Annotated[int, _limit_range(2, 4)] = 4
    max_blocks: PositiveInt | None = None
    frozen_stages: Annotated[int, _limit_range(0, 4)] = 1
    channels: Annotated[int, _limit_range(32)] = 256
    tower_depth: PositiveInt = 4
    norm: Literal["group", "batch"] = "group"
    train_norms: StrictBool = True
    box_coding: Literal["distances", "offsets"] = "distances"
    aligned: StrictBool = False
    refine: StrictBool = False
    min_probability: Annotated[float, _limit_range(0.001, 0.5)] | None = None
    fine_limit: PositiveFloat | None = None
    level_limits: tuple[PositiveFloat, ...] = (64, 128, 256, 512)

    @property
    def strides(self) -> list[int]:
        """The stride of each level in pixels, finest first."""
        first_level = 0 if self.fine_limit else 1
        return [4 << level for level in range(first_level, len(self.level_limits) + 2)]

    @property
    def all_level_limits(self) -> tuple[float, ...]:
        """The upper limit of each level but the coarsest, including the fine level's."""
        return (self.fine_limit, *self.level_limits) if self.fine_limit else self.level_limits


@dataclass(frozen=True)
class DataConfig:
    """Preprocessing, tile sampling and augmentation. Sizes are in pixels."""

    tile: Annotated[int, _limit_range(64, 4096)] = 1024
    labelled_tiles: PositiveInt = 2
    two_views: StrictBool = True
    unlabelled_tiles: NonNegativeInt = 1
    scale: Annotated[float, _limit_range(1 / 64, 8)] | None = 1.0
    object_size: PositiveFloat | None = None
    segmented_points: Annotated[int, _limit_range(0, 10**6)] = 0
    fit_hboxes: StrictBool = False
    round_classes: tuple[ClassName, ...] | None = None
    sampling: Literal["tiles", "labels"] = "tiles"
    mosaic: StrictBool = False
    class_balance: UnitInterval = 0.0
    size_balance: UnitInterval = 1.0
    background: UnitInterval = 0.2
    random_crops: UnitInterval = 0.0
    crop_candidates: Annotated[int, _limit_range(1, 16)] = 1
    min_visible: UnitInterval = 0.0
    rotate: StrictBool = False
    zoom: ZoomRange = (0.5, 1.5)
    zoom_sampling: Literal["uniform", "log"] = "uniform"
    fit_zoom: StrictBool = False
    zoomed_length: ZoomRange | None = None
    antialias: StrictBool = False
    shrunk_to: PositiveFloat | None = None
    labelled_colour: UnitInterval = 0.0
    crop_colour: UnitInterval = 0.0
    holdout: Annotated[float, _limit_range(0, 0.5)] | None = 0.0
    value_range: PixelRange = None
    bands: BandNumbers = None
    resolution: GroundResolution = None

    @property
    def channel_count(self) -> int:
        """The network's input channels. One or two bands are expanded to three."""
        return max(3, len(self.bands or ()))


@dataclass(frozen=True)
class LossConfig:
    """The weights and parameters of the supervised loss terms."""

    thr: UnitInterval = 0.2
    omega: UnitInterval = 0.2
    angle: NonNegativeFloat = 0.2
    overlap: NonNegativeFloat = 10.0
    watershed: NonNegativeFloat = 5.0
    region: NonNegativeFloat = 0.0
    point_centre: NonNegativeFloat = 0.01
    point_views: NonNegativeFloat = 1.0
    axis: NonNegativeFloat = 0.0
    point_size: Literal["prediction", "region"] = "prediction"
    extra: LossName = None


@dataclass(frozen=True)
class TeacherConfig:
    """The EMA teacher and its pseudo-labels. Times are fractions of the run."""

    ema_start: UnitInterval = 3_200 / _PAPER_STEPS
    ema_horizon: Annotated[float, _limit_range(_MIN_POSITIVE, 1)] = 2_500 / _PAPER_STEPS
    burn_in: UnitInterval = 12_800 / _PAPER_STEPS
    filter: FilterName = "mpf"
    em_rounds: PositiveInt = 30
    em_tolerance: NonNegativeFloat = 1e-3
    em_fits: PositiveInt = 2
    max_fractions: tuple[UnitInterval, ...] = (0.12, 0.24)
    min_peak: UnitInterval = 0.2
    min_score: UnitInterval = 0.0
    weight: NonNegativeFloat = 1.0
    centerness: NonNegativeFloat = 1.0
    box: NonNegativeFloat = 0.2
    mine_at: tuple[UnitInterval, ...] = ()
    mining_effort: PositiveFloat = 1.0
    verified_boxes: Annotated[int, _limit_range(0, 10**6)] = 0


@dataclass(frozen=True)
class ScheduleConfig:
    """The run's length and the optimizers. Milestones are fractions of the run."""

    steps: PositiveInt | None = _PAPER_STEPS
    minutes: PositiveFloat | None = None
    accumulation: PositiveInt = 2
    fixed_batch: StrictBool = True
    learning_rate: PositiveFloat = 5e-5
    muon_rate: NonNegativeFloat = 0.0
    backbone_rate: NonNegativeFloat = 1.0
    backbone_interval: PositiveInt = 1
    head_interval: PositiveInt = 1
    weight_decay: NonNegativeFloat = 0.05
    gradient_norm: PositiveFloat = 35.0
    warm_up: UnitInterval = 500 / _PAPER_STEPS
    decay: Literal["steps", "cosine"] = "steps"
    decay_at: tuple[UnitInterval, ...] = (120_000 / _PAPER_STEPS, 160_000 / _PAPER_STEPS)
    validations: NonNegativeInt = 0


@dataclass(frozen=True)
class DetectionConfig:
    """The postprocessing of detections."""

    nms_iou: UnitInterval = 0.1
    voting: StrictBool = False
    windows: Literal["tiles", "minimal"] = "tiles"
    pyramid_levels: Annotated[int, _limit_range(1, 5)] = 1
    pyramid_blur: Annotated[float, _limit_range(0, 2)] = 0.0


@with_config(extra="forbid")  # the sections inherit it
@dataclass(frozen=True)
class Config:
    """All settings of a run. docs/configuration.md explains each one."""

    seed: Annotated[int, _limit_range(0, 2**32)] = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    detection: DetectionConfig = field(default_factory=DetectionConfig)

    def validate(self) -> None:
        """Raise if settings that are valid individually are invalid in combination."""
        model, tile, max_stride = self.model, self.data.tile, self.model.strides[-1]
        if tile % max_stride or tile < 2 * max_stride:
            raise SpwoodError(
                f"data.tile must be a multiple of the coarsest stride, {max_stride}, and at least "
                f"{2 * max_stride}, not {tile}."
            )
        if model.channels % 32:
            raise SpwoodError(f"model.channels must be a multiple of 32, not {model.channels}.")
        if model.frozen_stages > model.stages:
            raise SpwoodError(
                f"model.frozen_stages must be at most model.stages, {model.stages}, not "
                f"{model.frozen_stages}."
            )
        limits = list(model.level_limits)
        if limits != sorted(set(limits)) or len(limits) < model.stages - 2:
            raise SpwoodError(
                "model.level_limits must be strictly ascending, with at least model.stages - 2 "
                f"entries, not {limits}."
            )
        if not (self.schedule.steps or self.schedule.minutes):
            raise SpwoodError("schedule.steps or schedule.minutes must be set.")
