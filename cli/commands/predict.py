"""`spwood predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count

from .. import options
from ..next_steps import format_options
from ..options import build_argument, build_option
from .export import Int8

if TYPE_CHECKING:
    from spwood_train.commands.predict import PredictResult

    from ..console import CommandOutput

_SCORE_HELP = "Score threshold. By default the run's own for each class, or 0 for dota."


def run_predict(
    run: Annotated[Path, build_argument("RUN", "A finished run, or an ONNX file from export.")],
    images: Annotated[Path, build_argument("IMAGES", "An image, or a directory of images.")],
    formats: Annotated[
        list[str] | None,
        build_option(
            "LIST",
            "One or more of dota (the default), gpkg, geojson, csv, coco, yolo-obb, pictures.",
            "--format",
        ),
    ] = None,
    score: Annotated[float | None, build_option("S", _SCORE_HELP, ge=0, le=1)] = None,
    zones: Annotated[
        str | None, build_option("LAYER", "Also count in each polygon of this GIS layer.")
    ] = None,
    zone_field: Annotated[str | None, build_option("NAME", "The field that names a zone.")] = None,
    crs: options.Crs = None,
    tta: options.Tta = False,
    skip_empty: options.SkipEmpty = False,
    int8: Int8 = None,
    device: options.Device = None,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Detect and count objects in new images or whole scenes."""
    from ..console import start_output

    output = start_output(as_json, "Predicting", images)
    import spwood_train
    from spwood_train.runtime.device import retain_freed_memory

    retain_freed_memory()
    format_names: Any = options.parse_names(",".join(formats or ["dota"])) or ()
    with output.track_images() as on_progress:
        result = spwood_train.predict(
            run,
            images,
            formats=format_names,
            score=score,
            zones=zones,
            zone_field=zone_field,
            crs=crs,
            tta=tta,
            skip_empty=skip_empty,
            int8=int8,
            device=device,
            out=out,
            force=force,
            on_progress=on_progress,
        )
    for message in result.unreadable.values():
        output.print_warning(f"Skipped: {message}")
    image_count, object_count = len(result.detections.names), len(result.detections.objects)
    _print_counts(output, result)
    output.print_written(result.folder)
    skipped = [*map(str, result.unreadable)]
    output.print_json(
        {
            "path": str(result.folder),
            "images": image_count,
            "objects": object_count,
            "unreadable": skipped,
            "counts": result.counts.total,
            "counts_by_image": result.counts.by_image,
            "counts_by_zone": result.counts.by_zone,
            "score_thresholds": result.score_thresholds,
        }
    )
    if skipped:
        raise SpwoodError(
            f"Skipped {len(skipped):,} of {format_count(len(skipped) + image_count, 'image')} as "
            f"unreadable. {result.folder} holds the detections in the others."
        )
    next_out = Path("predictions", f"{result.folder.resolve().name}-pictures")
    if "pictures" not in format_names and not next_out.exists():
        next_options = format_options(format="pictures", device=device, out=next_out)
        output.print_next_command(["predict", run, images, *next_options])


def _print_counts(output: CommandOutput, result: PredictResult) -> None:
    from spwood_data.visualization import count_tables

    counts = result.counts
    output.print_table(*count_tables.build_class_count_table(counts.total, result.score_thresholds))
    if len(counts.by_image) > 1:
        output.print_table(
            *count_tables.build_group_count_table("image", counts.by_image, counts.total)
        )
    if counts.by_zone:
        output.print_table(
            *count_tables.build_group_count_table("zone", counts.by_zone, counts.total)
        )
    total, written_count = sum(counts.total.values()), len(result.detections.objects)
    line = f"{format_count(total, 'object')} in {format_count(len(counts.by_image), 'image')}"
    if counts.duplicate_count:
        line += f", without {format_count(counts.duplicate_count, 'duplicate')} where they overlap"
    if written_count > total + counts.duplicate_count:
        line += f". The Task1 files hold all {written_count:,} detections, as AP needs"
    output.print_line(f"{line}.")
