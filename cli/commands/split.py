"""`spwood split`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from .. import options
from ..options import build_argument, build_option

if TYPE_CHECKING:
    from spwood_data.sampling.sparse_labels import SamplingMethod


def run_split(
    data: Annotated[Path, build_argument("DATA", "A dataset in any format.")] = Path(),
    method: Annotated[
        str,
        build_option(
            "single|overall", "Sample each class within each scene, or over all labelled scenes."
        ),
    ] = "single",
    partial: Annotated[str, build_option("P", "Percent of scenes to label.")] = "100",
    sparse: Annotated[str, build_option("S", "Percent of their objects to keep.")] = "100",
    seed: Annotated[str, build_option("N", "Seed of the random choices.")] = "0",
    images: Annotated[
        Path | None, build_option("FILE", "Label the scenes in this JSON or text file.")
    ] = None,
    val: Annotated[
        float | None,
        build_option("P", "Percent of scenes, or of one mosaic, to hold out for eval."),
    ] = None,
    subset: options.Subset = None,
    labels: options.LabelSource = None,
    class_field: options.ClassField = None,
    crs: options.Crs = None,
    kind: options.BoxType = None,
    complete_labels: options.CompleteLabels = False,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Keep the labels of some objects in some scenes.

    --method, --partial, --sparse and --seed each take a list, such as 10,20,30, and one split is
    written for every combination.
    """
    import spwood_data

    from ..console import start_output
    from ..results import print_split_results

    output = start_output(as_json, "Dataset", data.resolve())
    splits = spwood_data.split_grid(
        data,
        cast("list[SamplingMethod]", options.parse_values(method, str, "--method")),
        options.parse_values(partial, float, "--partial"),
        options.parse_values(sparse, float, "--sparse"),
        options.parse_values(seed, int, "--seed"),
        images=images,
        val=val,
        subset=options.parse_names(subset),
        labels=labels,
        class_field=class_field,
        crs=crs,
        kind=kind,
        complete_labels=complete_labels,
        out=out,
        force=force,
    )
    print_split_results(output, splits)
