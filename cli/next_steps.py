"""The command to suggest after each command. A suggestion must succeed when pasted."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from spwood_data.errors import SpwoodError

if TYPE_CHECKING:
    from spwood_data import DatasetSummary, Split
    from spwood_train.checkpoint.run_directory import Run

type Command = list[str | Path]  # the arguments after "spwood"; empty for no suggestion


def format_options(**values: str | Path | None) -> Command:
    """Return ["--labels", "v1.5"] for labels="v1.5", omitting the values that are None."""
    options = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return [token for option in options.items() for token in option]


def suggest_writing(
    command: Literal["complete", "show"], path: Path, device: str | None = None
) -> Command:
    """Suggest `command` on `path`, unless its default output exists and would need --force."""
    parent = {"complete": "completed", "show": "shown"}[command]
    is_written = Path(parent, path.resolve().name).exists()
    return [] if is_written else [command, path, *format_options(device=device)]


def suggest_stats(
    path: Path, subset: str | None = None, labels: str | None = None, **layer_options: str | None
) -> Command:
    """Suggest `stats`, naming the first subset if the dataset has none to take by default."""
    from spwood_data.loading.inventory_builder import build_inventory
    from spwood_data.loading.reader import is_split, list_requested_subsets

    if not (subset or is_split(path)):
        inventory = build_inventory(path, labels, **layer_options)
        try:
            inventory.select_subsets(None)
        except SpwoodError:
            subset = list_requested_subsets(inventory, None)[0][0]
    return ["stats", path, *format_options(subset=subset, labels=labels, **layer_options)]


def suggest_after_split(splits: list[Split]) -> Command:
    """Suggest training on a single split that has images and a known box type, else `stats`."""
    from spwood_data.images.image_files import IMAGE_SUFFIXES
    from spwood_data.loading.split_reader import resolve_image_directories

    directories = resolve_image_directories(splits[0].folder, splits[0].manifest)
    paths = (path for directory in directories for path in directory.glob("*"))
    has_images = any(path.suffix.lower() in IMAGE_SUFFIXES for path in paths)
    is_trainable = has_images and len(splits) == 1 and not splits[0].manifest["kind_in_doubt"]
    return ["train" if is_trainable else "stats", *(split.folder for split in splits)]


def suggest_after_stats(
    summary: DatasetSummary, kind: str | None, **layer_options: str | None
) -> Command:
    """Suggest training on the last input if it is trainable, else `check`."""
    from spwood_data.structures.dataset import DEFAULT_SUBSET

    dataset = summary.dataset
    is_training_set = summary.is_split or summary.subset in (["train"], [DEFAULT_SUBSET])
    has_labeled_images = dataset.has_file.all() and len(dataset.objects) > 0
    selection = [] if summary.is_split else format_options(labels=summary.labels, **layer_options)
    if is_training_set and has_labeled_images and not dataset.is_box_type_ambiguous:
        return ["train", summary.path, *selection, *format_options(kind=kind)]
    return ["check", summary.path, *selection]


def suggest_after_training(run: Run, device: str | None) -> Command:
    """Suggest `eval` if the run has ground truth that it did not train on, else `complete`."""
    from spwood_train.engine.validation import select_held_out_set

    try:
        select_held_out_set(run, None, None)
    except SpwoodError:
        return suggest_writing("complete", run.folder, device)
    return ["eval", run.folder, *format_options(device=device)]
