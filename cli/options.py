"""Options that several commands share, their parsers, and the default run."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from spwood_data.errors import SpwoodError


def build_option(metavar: str, description: str, *names: str, **constraints: Any) -> Any:
    """Return an option that takes a value. Without `names`, it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, description=description, **constraints)


def build_argument(metavar: str, description: str) -> Any:
    return typer.Argument(metavar=metavar, description=description)


Data = Annotated[Path, build_argument("DATA", "A dataset in any format, or a split.")]
Run = Annotated[Path | None, build_argument("RUN", "A finished run. By default the newest.")]

Report = Annotated[Path | None, build_option("FILE.html", "Also write a report.")]
Out = Annotated[Path | None, build_option("DIR", "Output directory.")]
Force = Annotated[bool, typer.Option("--force", description="Replace an earlier spwood output.")]
Json = Annotated[
    bool, typer.Option("--json", description="Print one JSON object, and text on stderr.")
]
Device = Annotated[
    str | None, build_option("NAME", "cpu, cuda, cuda:N or mps. By default the best available.")
]
Tta = Annotated[
    bool, typer.Option("--tta", description="Test-time augmentation: slower, but more accurate.")
]
SkipEmpty = Annotated[
    bool,
    typer.Option("--skip-empty", description="Skip empty regions: faster, but less accurate."),
]
Settings = Annotated[
    list[str] | None,
    build_option("KEY=VALUE", "A setting, as loss.omega=0.4. Repeatable.", "--set"),
]

Subset = Annotated[str | None, build_option("LIST", "Subsets to read, such as train,val.")]
LabelSource = Annotated[
    str | None,
    build_option("NAME", "Label directory, file or GIS layer, or part of its name, as v1.5."),
]
ClassField = Annotated[
    str | None, build_option("NAME", "The field of a GIS layer that holds the class.")
]
Crs = Annotated[
    str | None, build_option("CRS", "The CRS of a CSV table or a layer without one, as EPSG:32633.")
]
CompleteLabels = Annotated[
    bool,
    typer.Option("--complete-labels", description="Every object in a labelled image has a label."),
]
BoxType = Annotated[
    Literal["rbox", "hbox"] | None,
    typer.Option(
        description="Whether four-corner boxes are rotated or horizontal, if all are axis-aligned."
    ),
]

TileSize = Annotated[int, build_option("PX", "Side of a tile.")]
TileGap = Annotated[int, build_option("PX", "Overlap of adjacent tiles.")]
TileScales = Annotated[
    str, build_option("LIST", "Such as 0.5,1,1.5. Each divides --size.", "--scale")
]


def parse_names(text: str | None) -> list[str] | None:
    return [name.strip().lower() for name in text.split(",")] if text else None


def parse_values[Value](
    text: str, value_type: Callable[[str], Value], option: str, separator: str = ","
) -> list[Value]:
    try:
        return [value_type(token.strip()) for token in text.split(separator)]
    except ValueError:
        expected = "integers" if value_type is int else "numbers"
        message = f"'{text}' is not a list of {expected} separated by '{separator}'"
        raise typer.BadParameter(message, param_hint=f"'{option}'") from None


def find_newest_run() -> Path:
    from spwood_data.storage.manifest import list_outputs

    if runs := list_outputs(Path("runs"), "run"):
        return runs[-1]
    raise SpwoodError("runs/ holds no run. Run spwood train, or name one.")
