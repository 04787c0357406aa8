"""The split that a command takes when none is named."""

from pathlib import Path
from typing import cast

from spwood_data.errors import SpwoodError
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import get_layer_options
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.reader import declare_box_type
from spwood_data.storage.file_tree import scan_file_tree
from spwood_data.storage.manifest import (
    list_outputs,
    read_manifest,
    read_output_type,
    resolve_stored_path,
)
from spwood_data.storage.manifest_schema import SplitManifest


def find_default_split(directory: Path, *, include_weakened: bool) -> Path | None:
    """Return the newest split in `directory`/splits, if it has any. A stale one is an error."""
    splits = list_outputs(directory / "splits", "split")
    splits = [path for path in splits if include_weakened or "weakened" not in read_manifest(path)]
    if splits and _is_stale(splits[-1]):
        raise SpwoodError(
            f"The dataset's images or labels have changed since {splits[-1]} was made. Run spwood "
            f"split --force again, or name the input: {splits[-1]} for the old labels, or . "
            "for all current ones."
        )
    return splits[-1] if splits else None


def select_training_directory(directory: Path) -> Path:
    """Return the default split, or else `directory`, unless that would ignore a split below it."""
    if split := find_default_split(directory, include_weakened=True):
        return split
    outputs = scan_file_tree(directory).outputs
    if splits := [path for path in outputs if read_output_type(path) == "split"]:
        raise SpwoodError(
            f"{splits[-1]} is a split, but not in ./splits. Name the input: spwood train "
            f"{splits[-1]} for its labels, or spwood train . for every label and image here."
        )
    return directory.resolve()


def _is_stale(split: Path) -> bool:
    manifest = cast(SplitManifest, read_manifest(split))
    options, source = manifest["options"], resolve_stored_path(split, manifest["source"])
    try:
        inventory = build_inventory(source, options["labels"], **get_layer_options(options))
        subsets = options["subset"]
        if not set(subsets) <= set(inventory.subset_names):
            return True
        # A split is self-contained, so its source's labels may have been removed on purpose.
        if not any(image.labels for image in inventory.get_images(subsets)):
            return False
        dataset = parse_subsets(inventory, subsets).require_valid()
        dataset = declare_box_type(dataset, options["kind"])
    except SpwoodError:
        return source.is_dir()
    digests = dataset.compute_digest(), dataset.confirm_labels().compute_digest()
    return manifest["source_hash"] not in digests
