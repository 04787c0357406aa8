"""Printing of the results that several commands share."""

from typing import TYPE_CHECKING

from spwood_data.formatting import format_count
from spwood_data.visualization.tables import format_annotation_counts

from .console import CommandOutput
from .messages import translate_parameters
from .next_steps import suggest_after_split

if TYPE_CHECKING:
    from spwood_data import Split
    from spwood_data.commands.results import WriteResult
    from spwood_data.storage.manifest import Manifest


def print_split_results(output: CommandOutput, splits: list[Split]) -> None:
    for split in splits:
        manifest = split.manifest
        counts, held_out = manifest["counts"], _describe_held_out(manifest)
        kept, available = (sum(counts[key].values()) for key in ("kept", "in_labelled_scenes"))
        output.print_line(
            f"Labelled {counts['labelled_images']:,} of {format_count(counts['images'], 'image')}, "
            f"with {format_annotation_counts(counts['kinds'])} for "
            f"{format_count(available, 'object')} ({kept / max(available, 1):.1%})."
            + (f" Held out {held_out}." if held_out else "")
        )
        if not manifest.get("source_complete", True) and "weakened" not in manifest:
            output.print_warning(
                "The source's labels count as incomplete"
                + (", so eval will not score the held-out images" if held_out else "")
                + ". If every object has one, add --complete-labels."
            )
        if count := counts["degenerate"]:
            output.print_warning(f"Training will skip {format_count(count, 'box')} without area.")
        output.print_written(split.folder)
    results = [{"path": str(split.folder), **split.manifest} for split in splits]
    output.print_json({"splits": results} if len(results) > 1 else results[0])
    output.print_next_command(suggest_after_split(splits))


def _describe_held_out(manifest: Manifest) -> str:
    if blocks := manifest.get("held_out_blocks"):
        count = sum(map(len, blocks.values()))
        return f"{format_count(count, 'block')} of {format_count(len(blocks), 'image')}"
    names = manifest.get("held_out")
    return format_count(len(names), "more image") if names else ""


def print_write_result(
    output: CommandOutput, result: WriteResult, object_noun: str, image_noun: str
) -> None:
    losses = [*map(translate_parameters, result.information_losses)]
    for loss in losses:
        output.print_warning(f"Note: {loss}.")
    objects = format_count(result.object_count, object_noun)
    output.print_line(f"{objects} in {format_count(result.image_count, image_noun)}.")
    output.print_written(result.folder)
    counts = {"images": result.image_count, "objects": result.object_count}
    output.print_json({"path": str(result.folder), **counts, "losses": losses})
