"""`spwood demo`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from spwood_data.visualization.defaults import DEFAULT_PREDICTION_THRESHOLD

from .. import options
from ..next_steps import suggest_writing
from ..options import build_option

_IMAGE_FILE = "detections.png"
_DEFAULT_DIRECTORY = Path("spwood-demo")


def run_demo(
    context: typer.Context,
    minutes: Annotated[float, build_option("M", "Training time.", ge=0.01)] = 2,
    weights: Annotated[
        Path | None, build_option("FILE", "ResNet-18 weights, instead of a download.", exists=True)
    ] = None,
    settings: options.Settings = None,
    out: Annotated[Path, build_option("DIR", "Output directory.")] = _DEFAULT_DIRECTORY,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Train and evaluate on synthetic scenes, in three minutes."""
    from spwood_data.storage.checksums import record_nested_outputs
    from spwood_data.storage.manifest import read_manifest, write_manifest
    from spwood_data.storage.output_directory import reserve_output, write_directory_atomically
    from spwood_data.synthetic import generate_dataset

    from ..console import NESTED_COMMAND, CommandOutput

    output = CommandOutput(as_json)
    train_options = [
        *("--minutes", f"{minutes:g}"),
        *(["--weights", str(weights.resolve())] if weights else []),
        *(f"--set={setting}" for setting in settings or ()),
    ]
    commands = [
        ["split", "--method", "overall", "--partial", "20", "--sparse", "10"],
        ["weaken", "--to", "point"],
        ["stats"],
        ["train", *train_options],
        ["eval", "--out", "scores"],
    ]
    app = context.find_root().command
    with reserve_output(out, "demo", force):
        output.print_line(f"Generating synthetic scenes in {out}")
        _download_models(settings or [], weights)  # first, so that a failure leaves nothing behind
        with write_directory_atomically(out) as staging:
            generate_dataset(staging)
            write_manifest(staging, "demo", {})
        with contextlib.chdir(out):
            for args in commands:
                output.print_line(f"\n$ spwood {' '.join(args)}", "bold cyan")
                stream = sys.stderr if as_json else sys.stdout
                with contextlib.redirect_stdout(stream), record_nested_outputs(Path()):
                    status = app.main(args, "spwood", standalone_mode=False, obj=NESTED_COMMAND)
                    if status:
                        raise typer.Exit(status)
            metrics = read_manifest(Path("scores"))
            run = options.find_newest_run()
            _write_detection_grid()
    output.print_line(f"\nWrote {out}, with an image of detections: {out / _IMAGE_FILE}", "green")
    output.print_json({**metrics, "path": str(out), "picture": str(out / _IMAGE_FILE)})
    output.print_next_command(suggest_writing("complete", out / run))


def _download_models(settings: list[str], weights: Path | None) -> None:
    from spwood_train.config.loader import apply_user_settings, load_preset
    from spwood_train.modeling.pretrained import download_weights
    from spwood_train.preprocessing.segmenter import fetch_segmenter

    config = apply_user_settings(load_preset("small"), None, settings)
    if not weights:
        download_weights(config.model.backbone)
    if config.data.segmented_points:
        fetch_segmenter()


def _write_detection_grid() -> None:
    from spwood_data import read_dataset
    from spwood_data.formats.dota_results import read_detections
    from spwood_data.images.codecs import write_image
    from spwood_data.storage.checksums import compute_checksum, update_checksums
    from spwood_data.structures.dataset import filter_by_score
    from spwood_data.visualization.drawing import draw_image_grid

    detections = read_detections(Path("scores")).align_images(read_dataset("val"))
    detections = filter_by_score(detections, DEFAULT_PREDICTION_THRESHOLD)
    write_image(Path(_IMAGE_FILE), draw_image_grid(detections))
    update_checksums(Path(), {_IMAGE_FILE: compute_checksum(_IMAGE_FILE)})
