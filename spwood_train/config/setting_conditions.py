"""The conditions under which each setting affects training, so that none is silently ignored."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType
from spwood_train.config.loader import flatten_config
from spwood_train.config.schema import RESNETS, Config


class LabelSummary(NamedTuple):
    """The properties of training data on which the conditions depend."""

    has_points: bool
    has_boxes: bool
    has_hboxes: bool
    has_sparse_labels: bool  # in an image that may also contain unlabeled objects
    has_complete_labels: bool
    has_complete_images: bool
    has_incomplete_images: bool
    has_pseudo_labels: bool  # model-labelled boxes in the data itself
    class_count: int

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        given = dataset.select_given_labels()
        is_point = given.objects.annotation_type == AnnotationType.POINT
        is_complete = given.is_complete[given.objects.image_index]
        return cls(
            has_points=bool(is_point.any()),
            has_boxes=not is_point.all(),
            has_hboxes=bool((given.objects.annotation_type == AnnotationType.HBOX).any()),
            has_sparse_labels=not is_complete.all(),
            has_complete_labels=bool(is_complete.any()),
            has_complete_images=bool(given.is_complete.any()),
            has_incomplete_images=not given.is_complete.all(),
            has_pseudo_labels=len(given.objects) < len(dataset.objects),
            class_count=len(np.unique(dataset.objects.class_index)),
        )


class Condition(NamedTuple):
    """A requirement on the config or the labels, without which a setting has no effect."""

    requirement: str  # completes "... has no effect without"
    is_satisfied: Callable[[Config, LabelSummary], object]


def _require_nonzero(key: str, requirement: str = " above 0") -> Condition:
    return Condition(key + requirement, lambda config, _: attrgetter(key)(config))


def _require_below_one(key: str) -> Condition:
    return Condition(f"{key} below 1", lambda config, _: attrgetter(key)(config) < 1)


def _trains_on_mined_labels(config: Config, data: LabelSummary) -> bool:
    return data.has_pseudo_labels or (bool(config.teacher.mine_at) and data.has_incomplete_images)


def _has_removable_blocks(config: Config, _: LabelSummary) -> bool:
    model = config.model
    block_counts = RESNETS.get(model.backbone, ())[: model.stages]
    return any(count > (model.max_blocks or 1) for count in block_counts)


_SPARSE_TEXT = "incomplete labels (spwood split --sparse, without `complete_labels=True`)"
_SPARSE_LABELS = Condition(_SPARSE_TEXT, lambda _, data: data.has_sparse_labels)
_POINTS = Condition("point labels (spwood weaken --to point)", lambda _, data: data.has_points)
_HBOXES = Condition("horizontal boxes (spwood weaken --to hbox)", lambda _, data: data.has_hboxes)
_SEGMENTED_LABELS = Condition(
    f"{_POINTS.requirement}, or data.fit_hboxes and horizontal boxes",
    lambda config, data: data.has_points or (config.data.fit_hboxes and data.has_hboxes),
)
_CLASSES = Condition("labels of two or more classes", lambda _, data: data.class_count > 1)
_COMPLETE_LABELS = Condition(
    "complete labels (`complete_labels=True`)", lambda _, data: data.has_complete_labels
)
_INCOMPLETE_IMAGES = Condition(
    "unlabelled or incompletely labelled images (spwood split --partial or --sparse)",
    lambda _, data: data.has_incomplete_images,
)
_INCOMPLETE_TILES = Condition(
    f"{_SPARSE_TEXT}, or teacher.mine_at and unlabelled images",
    lambda config, data: data.has_sparse_labels or _trains_on_mined_labels(config, data),
)
_RANDOM_CROPS = Condition(
    "data.random_crops above 0, or completely labelled images",
    lambda config, data: config.data.random_crops or data.has_complete_images,
)
_INFERRED_SIZES = Condition(
    "data.scale=null or point labels",
    lambda config, data: config.data.scale is None or data.has_points,
)
_SIZED_TARGETS = Condition(
    "box labels, teacher.mine_at, or loss.region or loss.watershed above 0",
    lambda config, data: (
        any((data.has_boxes, config.loss.region, config.loss.watershed))
        or _trains_on_mined_labels(config, data)
    ),
)
_STEP_DECAY = Condition("schedule.decay=steps", lambda config, _: config.schedule.decay == "steps")
_TRAINED_STAGES = Condition(
    "model.frozen_stages below model.stages",
    lambda config, _: config.model.frozen_stages < config.model.stages,
)
_REMOVABLE_BLOCKS = Condition(
    f"more blocks than that in a stage of one of {', '.join(RESNETS)}", _has_removable_blocks
)
_GROUP_NORM = Condition("model.norm=group", lambda config, _: config.model.norm == "group")
_BACKBONE_RATE = _require_nonzero("schedule.backbone_rate")
_TWO_VIEWS = _require_nonzero("data.two_views", "=true")
_MINING = _require_nonzero("teacher.mine_at", ", such as [0.5]")
_MUON = _require_nonzero("schedule.muon_rate")
_UNLABELED = (_require_nonzero("data.unlabelled_tiles", "=1 or more"), _INCOMPLETE_IMAGES)
_TEACHER_WEIGHT = _require_nonzero("teacher.weight")
_BURN_IN_ENDS = _require_below_one("teacher.burn_in")
_POINT_KEYS = ("overlap", "watershed", "region", "point_centre", "point_size")
_DENSE_LOSS = (*_UNLABELED, _TEACHER_WEIGHT, _BURN_IN_ENDS)
_MIXTURE = Condition(
    "teacher.filter=mpf or cpf", lambda config, _: config.teacher.filter in ("mpf", "cpf")
)
_VERIFIED_MINING = (_MIXTURE, _MINING, _require_nonzero("teacher.verified_boxes"))
_USES_FILTER = Condition(
    "data.unlabelled_tiles=1 or more, with teacher.weight above 0 and teacher.burn_in below 1; or, "
    "for mpf and cpf, teacher.mine_at and teacher.verified_boxes",
    lambda config, data: any(
        all(condition.is_satisfied(config, data) for condition in conditions)
        for conditions in (_DENSE_LOSS, _VERIFIED_MINING)
    ),
)
_MIXTURE_KEYS = ("em_rounds", "em_tolerance", "em_fits", "max_fractions", "min_peak", "min_score")

# A setting that is not listed always has an effect.
CONDITIONS: dict[str, tuple[Condition, ...]] = {
    "model.max_blocks": (_REMOVABLE_BLOCKS,),
    "model.train_norms": (_GROUP_NORM, _TRAINED_STAGES),
    "data.unlabelled_tiles": (_INCOMPLETE_IMAGES,),
    "data.object_size": (_INFERRED_SIZES,),
    "data.segmented_points": (_SEGMENTED_LABELS,),
    "data.fit_hboxes": (_HBOXES, _require_nonzero("data.segmented_points")),
    "data.class_balance": (_CLASSES,),
    "data.background": (_COMPLETE_LABELS,),
    "data.size_balance": (_require_nonzero("data.mosaic", "=true"),),
    "data.random_crops": (_INCOMPLETE_TILES,),
    "data.crop_candidates": (_RANDOM_CROPS,),
    "data.shrunk_to": (_SPARSE_LABELS,),
    "data.holdout": (_SPARSE_LABELS,),
    "loss.thr": (_INCOMPLETE_TILES, _require_below_one("loss.omega")),
    "loss.omega": (_INCOMPLETE_TILES, _require_below_one("loss.thr")),
    "loss.angle": (_TWO_VIEWS,),
    "loss.point_views": (_TWO_VIEWS, _POINTS),
    "loss.axis": (_SIZED_TARGETS,),
    **{f"loss.{key}": (_POINTS,) for key in _POINT_KEYS},
    "teacher.ema_horizon": (_require_below_one("teacher.ema_start"),),
    "teacher.burn_in": (*_UNLABELED, _TEACHER_WEIGHT),
    "teacher.weight": (*_UNLABELED, _BURN_IN_ENDS),
    **{f"teacher.{key}": _DENSE_LOSS for key in ("centerness", "box")},
    "teacher.filter": (_INCOMPLETE_IMAGES, _USES_FILTER),
    **{f"teacher.{key}": (*_DENSE_LOSS, _MIXTURE) for key in _MIXTURE_KEYS},
    "teacher.mining_effort": (_MINING,),
    "teacher.verified_boxes": (_MINING, _INCOMPLETE_IMAGES),
    "schedule.backbone_rate": (_TRAINED_STAGES,),
    "schedule.backbone_interval": (_MUON, _TRAINED_STAGES, _BACKBONE_RATE),
    "schedule.head_interval": (_MUON,),
    "schedule.decay_at": (_STEP_DECAY,),
}
# Set to 0 or [], these disable a stage, which is valid for any data.
_STAGE_SWITCHES = (
    "data.unlabelled_tiles",
    "data.segmented_points",
    "data.fit_hboxes",
    "data.holdout",
    "teacher.verified_boxes",
)


def check_settings_have_effect(keys: Iterable[str], config: Config, dataset: Dataset) -> None:
    """Raise if one of the dotted `keys` cannot affect a run of `config` on `dataset`."""
    values, data = flatten_config(config), LabelSummary.from_dataset(dataset)
    if not (data.has_points or data.has_boxes):
        return  # the missing labels are the error to report
    for key in keys:
        if key in _STAGE_SWITCHES and not values[key]:
            continue
        conditions = CONDITIONS.get(key, ())
        if unmet := [text for text, is_satisfied in conditions if not is_satisfied(config, data)]:
            raise SpwoodError(
                f"{key} has no effect without {' and '.join(unmet)}. Add that, or omit {key}."
            )
