"""`show`: draw kept labels, dropped labels or detections on their images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formats.dota_results import find_detection_files, read_detections
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import LayerOptions, get_layer_options
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.reader import is_split, list_requested_subsets, read_dataset
from spwood_data.storage.manifest import read_manifest, read_output_type, resolve_stored_path
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import Dataset, filter_by_score
from spwood_data.visualization.defaults import DEFAULT_DISPLAY_THRESHOLD, DEFAULT_IMAGE_LIMIT
from spwood_data.visualization.drawing import sample_images, write_annotated_images


@dataclass(frozen=True)
class ShowResult:
    folder: Path
    image_count: int
    reference_description: str | None  # what the white outlines are


def show(
    path: Path | str = ".",
    *,
    data: Path | str = ".",
    limit: int = DEFAULT_IMAGE_LIMIT,
    score: float | None = None,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> ShowResult:
    """Write one JPEG per image, with its labels or detections drawn by class.

    Args:
        path: A dataset; a split, drawn over its source's labels; or a directory of Task1 files.
        data: The dataset whose images and labels are drawn under Task1 detections.
        limit: The maximum number of images.
        score: The score threshold of detections; by default 0.2.
        subset: The subsets to draw from.
        labels: Chooses among label directories or files, by a substring of the path.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        out: The output directory; by default `shown/<name>`.
        force: Replace an earlier output of `show` at `out`.
        on_progress: Called with the count of written images and the total.
    """
    root = Path(path)
    directory = Path(out or Path("shown", root.resolve().name))
    with write_output(directory, "pictures", force, [root]) as (staging, _):
        dataset, reference, description = _read_layers(
            root, Path(data), score, subset, labels, class_field=class_field, crs=crs
        )
        mask = sample_images(dataset, limit)
        reference = reference and reference.select_images(mask)
        write_annotated_images(staging, dataset.select_images(mask), reference, on_progress)
    return ShowResult(directory, int(mask.sum()), description)


def _read_layers(
    root: Path,
    data: Path,
    score: float | None,
    subset: Sequence[str] | None,
    labels: str | None,
    **layer_options: Unpack[LayerOptions],
) -> tuple[Dataset, Dataset | None, str | None]:
    """Return the layer drawn in color, the reference layer drawn in white, and its description."""
    if root.is_dir() and find_detection_files(root, 1):
        subsets = _read_all_subsets(data, subset, labels, **layer_options)
        detections = read_detections(root, image_names=[n for d in subsets for n in d.names])
        reference = max(subsets, key=lambda d: len(set(d.names) & set(detections.names)))
        score = DEFAULT_DISPLAY_THRESHOLD if score is None else score
        return filter_by_score(detections.align_images(reference), score), reference, "the labels"
    if data != Path() or score is not None:
        raise SpwoodError(
            f"`data` and `score` have no effect on {root}, which holds no detections. Omit them, "
            "or name a run or a directory of Task1 files."
        )
    dataset = read_dataset(root, subset=subset, labels=labels, **layer_options)
    if read_output_type(root) != "split":
        return dataset, None, None
    manifest = read_manifest(root)
    selection = {key: manifest["options"][key] for key in ("subset", "labels")}
    selection |= get_layer_options(manifest["options"])
    source = read_dataset(resolve_stored_path(root, manifest["source"]), **selection)
    return dataset, source.align_images(dataset), "the source's labels, dropped or weakened"


def _read_all_subsets(
    data: Path,
    subset: Sequence[str] | None,
    labels: str | None,
    **layer_options: Unpack[LayerOptions],
) -> list[Dataset]:
    """Read each subset without geometric validation, so that invalid labels can be drawn."""
    if is_split(data):
        return [read_dataset(data, subset=subset, labels=labels, **layer_options)]
    inventory = build_inventory(data, labels, **layer_options)
    names, _ = list_requested_subsets(inventory, subset)
    return [parse_subsets(inventory, [name]).require_valid() for name in names]
