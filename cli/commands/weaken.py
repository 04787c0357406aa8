"""`spwood weaken`."""

from pathlib import Path
from typing import Annotated, Any

from spwood_data.errors import SpwoodError

from .. import options
from ..options import build_argument, build_option


def run_weaken(
    splits: Annotated[
        list[Path] | None,
        build_argument("SPLIT", "By default the newest split that is not weakened."),
    ] = None,
    to: Annotated[
        str | None, build_option("hbox|point", "The annotation type of every label.")
    ] = None,
    mix: Annotated[
        str | None, build_option("R:H:P", "Ratio of rotated boxes, horizontal boxes, points.")
    ] = None,
    jitter: Annotated[
        float, build_option("P", "Maximum click error, in percent of object size.")
    ] = 0,
    seed: Annotated[int, build_option("N", "Seed of the mix and the jitter.")] = 0,
    out: options.Out = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Turn a split's rotated boxes into horizontal boxes or points.

    --to also takes a list, such as hbox,point,1:1:1, and every split is written in every form.
    """
    import spwood_data
    from spwood_data.loading.default_split import find_default_split

    from ..console import start_output
    from ..results import print_split_results

    if not splits:
        if not (split := find_default_split(Path(), include_weakened=False)):
            raise SpwoodError("splits/ holds no split. Run spwood split, or name one.")
        splits = [split]
    if (to is None) == (mix is None):
        raise SpwoodError("Give one of --to hbox, --to point and --mix 1:1:1.")
    forms: list[Any] = [
        options.parse_values(form, int, "--mix" if mix else "--to", ":")
        if mix or ":" in form
        else form
        for form in options.parse_names(to or mix) or [""]
    ]
    output = start_output(as_json, "Split", *splits)
    results = spwood_data.weaken_grid(splits, forms, jitter=jitter, seed=seed, out=out, force=force)
    print_split_results(output, results)
