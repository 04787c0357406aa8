"""`spwood show`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from spwood_data.formatting import format_count
from spwood_data.visualization.defaults import DEFAULT_IMAGE_LIMIT

from .. import options
from ..next_steps import format_options, suggest_writing
from ..options import build_argument, build_option


def run_show(
    path: Annotated[
        Path, build_argument("PATH", "A dataset, a split, a run, or Task1 files.")
    ] = Path(),
    data: Annotated[Path | None, build_option("DIR", "The dataset to draw detections on.")] = None,
    limit: Annotated[
        int, build_option("N", "Maximum number of images.", ge=1)
    ] = DEFAULT_IMAGE_LIMIT,
    score: Annotated[
        float | None, build_option("S", "Score threshold. By default a run's own for each class.")
    ] = None,
    subset: options.Subset = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    device: options.Device = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Draw kept labels, dropped labels or detections on their images."""
    from spwood_data.formats.dota_results import find_detection_files
    from spwood_data.showing import show
    from spwood_data.storage.manifest import read_output_type

    from ..console import start_output

    output = start_output(as_json, "Showing", path)
    if is_run := read_output_type(path) == "run":
        from spwood_train import show_run
        from spwood_train.runtime.device import retain_freed_memory

        retain_freed_memory()
        draw = partial(show_run, data=data, device=device)
    else:
        draw = partial(show, data=data or Path())
    selection = {"labels": labels, "class_field": class_field, "crs": crs}
    draw = partial(draw, subset=options.parse_names(subset), **selection)
    with output.track_images() as on_progress:
        result = draw(path, limit=limit, score=score, out=out, force=force, on_progress=on_progress)
    if result.reference_description:
        output.print_line(f"Thin white outlines are {result.reference_description}.")
    output.print_line(f"Drew {format_count(result.image_count, 'image')}.")
    output.print_written(result.folder)
    output.print_json({"path": str(result.folder), "pictures": result.image_count})
    if is_run:
        output.print_next_command(suggest_writing("complete", path, device))
    elif not (path.is_dir() and find_detection_files(path, 1)):
        output.print_next_command(["stats", path, *format_options(subset=subset, **selection)])
