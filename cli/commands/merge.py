"""`spwood merge`."""

from pathlib import Path
from typing import Annotated

from .. import options
from ..options import build_argument, build_option


def run_merge(
    detections: Annotated[
        Path, build_argument("DETECTIONS", "Task1 or Task2 files that name tiles.")
    ] = Path(),
    iou: Annotated[float, build_option("T", "IoU threshold of a duplicate (NMS).")] = 0.1,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Merge detections on tiles into detections on whole scenes."""
    import spwood_data

    from ..console import start_output
    from ..results import print_write_result

    output = start_output(as_json, "Merging", detections)
    result = spwood_data.merge(detections, iou=iou, out=out, force=force)
    print_write_result(output, result, "detection", "scene")
    if Path("val").is_dir():  # otherwise the ground truth's directory is unknown
        output.print_next_command(["eval", "--detections", result.folder])
