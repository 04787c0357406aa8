"""`spwood tile`."""

from pathlib import Path

from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE

from .. import options
from ..next_steps import suggest_stats


def run_tile(
    data: options.Data = Path(),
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
    """Write scenes and their labels as overlapping tiles, losslessly."""
    import spwood_data

    from ..console import start_output
    from ..results import print_write_result

    output = start_output(as_json, "Tiling", data)
    with output.track_images() as on_progress:
        result = spwood_data.tile(
            data,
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
    print_write_result(output, result, "object", "tile")
    output.print_next_command(suggest_stats(result.folder))
