"""The options of an evaluation, which `eval` and `results` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from .next_steps import Command, format_options
from .options import build_option

if TYPE_CHECKING:
    from spwood_data import EvaluationProtocol

GroundTruth = Annotated[
    Path | None, build_option("DIR", "Ground truth. By default the run's validation set.")
]
Protocol = Annotated[
    Literal["dota", "mmrotate", "ultralytics", "probiou"],
    typer.Option(description="Whose rules apply. probiou is that of older Ultralytics releases."),
]
Iou = Annotated[float, build_option("T", "IoU threshold of a true positive.")]
Metric = Annotated[
    Literal["voc07", "all-point", "coco"] | None,
    typer.Option(
        description="AP from 11 recall points, from all, or from 101. By default from 11."
    ),
]
Difficult = Annotated[
    Literal["ignore", "count"] | None,
    typer.Option(
        description="DOTA-v1.0, the default, ignores difficult objects; v1.5 counts them."
    ),
]
Task = Annotated[int, build_option("1|2", "Rotated (1) or horizontal (2) boxes.")]

_NAMES = ("protocol", "iou", "metric", "difficult", "task")


def build_protocol(context: typer.Context) -> EvaluationProtocol:
    """Return the protocol that the options of the running command specify."""
    from spwood_data import EvaluationProtocol

    options = {name: context.params[name] for name in _NAMES}
    return EvaluationProtocol.from_name(options.pop("protocol"), **options)


def format_protocol(context: typer.Context) -> Command:
    """Return those options of the running command's protocol that differ from their defaults."""
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    values = {name: context.params[name] for name in _NAMES}
    return format_options(**{k: str(value) for k, value in values.items() if value != defaults[k]})
