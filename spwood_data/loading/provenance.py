"""Whether a directory's labels are complete, according to its manifests and its layout."""

from collections.abc import Sequence
from pathlib import Path

from spwood_data.formats.registry import DOTA, VOC
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.label_sources import LabelSource
from spwood_data.storage.manifest import Manifest, read_manifest, read_output_type
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Origin

_MAX_OUTPUT_DEPTH = 3  # as in <output>/train/labelTxt


def find_enclosing_manifest(path: Path) -> Manifest:
    """Return the manifest of the spwood output that is or holds `path`; empty if there is none."""
    for directory in (path, *path.resolve().parents[:_MAX_OUTPUT_DEPTH]):
        if read_output_type(directory):
            return read_manifest(directory)
    return {}


def is_sparse_or_weak(path: Path) -> bool:
    """Return whether these labels come from a split that is incomplete, weak or lacks blocks."""
    manifest = find_enclosing_manifest(path)
    if manifest.get("type") == "split":
        return not manifest["complete"] or "weakened" in manifest or "excluded_blocks" in manifest
    return bool(manifest.get("sparse_or_weak"))


def is_dataset_release(inventory: Inventory, subsets: Sequence[str], dataset: Dataset) -> bool:
    """Return whether the labels can be taken as complete without the user saying so.

    That needs DOTA's or DIOR's layout, only boxes that people drew, a label file for every image,
    and no manifest that says otherwise.
    """
    manifest, objects = find_enclosing_manifest(inventory.root), dataset.objects
    sources = {entry.source for image in inventory.get_images(subsets) for entry in image.labels}
    return bool(
        all(map(_has_release_layout, sources))
        and dataset.is_labeled.all()
        and (objects.annotation_type != AnnotationType.POINT).all()
        and (objects.origin == Origin.GIVEN).all()
        and manifest.get("type") not in ("completion", "prediction")
        and manifest.get("complete", True)
        and not is_sparse_or_weak(inventory.root)
    )


def _has_release_layout(source: LabelSource) -> bool:
    if source.format is DOTA:
        return source.is_in_dota_directory
    return source.format is VOC and "annotations" in map(str.lower, source.directories)
