"""`spwood convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE

from .. import options


def run_convert(
    to: Annotated[
        Literal["dota", "dior", "yolo-obb", "coco", "mmrotate", "geojson", "gpkg"],
        typer.Option(description="The format. mmrotate is the tiled layout of the paper's code."),
    ],
    data: options.Data = Path(),
    copy_images: Annotated[
        bool, typer.Option("--images/--no-images", description="Copy the images too.")
    ] = True,
    size: options.TileSize = DEFAULT_TILE_SIZE,
    gap: options.TileGap = DEFAULT_TILE_GAP,
    scales: options.TileScales = "1",
    subset: options.Subset = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a dataset or a split in another format."""
    import spwood_data

    from ..console import start_output
    from ..results import print_write_result

    output = start_output(as_json, "Converting", data)
    with output.track_images() as on_progress:
        result = spwood_data.convert(
            data,
            to,
            copy_images=copy_images,
            size=size,
            gap=gap,
            scales=options.parse_values(scales, float, "--scale"),
            subset=options.parse_names(subset),
            labels=labels,
            class_field=class_field,
            crs=crs,
            out=out,
            force=force,
            on_progress=on_progress,
        )
    print_write_result(output, result, "object", "tile" if to == "mmrotate" else "image")
    output.print_next_command(["check", result.folder])
