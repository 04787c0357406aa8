"""Selecting ground truth that a run did not train on."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from spwood_data.concurrency import map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.images.fingerprints import compute_image_fingerprint, match_fingerprints
from spwood_data.images.image_files import find_sidecar_files
from spwood_data.images.vrt import iterate_vrt_sources
from spwood_data.loading.ground_truth import read_ground_truth, read_subset_ground_truth
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import LayerOptions, get_layer_options, resolve_labels
from spwood_data.loading.reader import is_split
from spwood_data.sampling.spatial_blocks import select_blocks
from spwood_data.storage.checksums import compute_file_digest
from spwood_data.storage.manifest import read_manifest, read_output_type, resolve_stored_path
from spwood_data.structures.blocks import parse_blocks
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_names import parse_tile_name
from spwood_train.checkpoint.run_directory import Run

SPLIT_HELD_OUT = "the scenes that its split held out"  # in place of a subset's name
SPLIT_BLOCKS = "the blocks that its split held out"


class HeldOutSet(NamedTuple):
    """Labelled images on which a run can be evaluated."""

    ground_truth: Dataset
    subset: str | None
    excluded_count: int  # of images that the run trained on


class NoHeldOutSetError(SpwoodError):
    """The data has no labelled image that the run did not train on."""


class GroundTruthCache:
    """Reads each dataset and image once for all the runs of one command."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, str] = {}  # by the digest of an image's files
        self.build_inventory = functools.cache(build_inventory)
        self._compute_digest = functools.cache(_compute_image_digest)
        self._ground_truths: dict[tuple, Dataset] = {}

    def read_subsets(self, inventory: Inventory, subsets: Sequence[str]) -> Dataset:
        """Return the ground truth in an `inventory` that `self.build_inventory` returned."""
        if (key := (id(inventory), *subsets)) not in self._ground_truths:
            self._ground_truths[key] = read_subset_ground_truth(inventory, subsets)
        return self._ground_truths[key]

    def compute_digests(self, paths: Sequence[Path]) -> list[str]:
        """Return a digest of the files of each image. No image is decoded."""
        return map_in_threads(self._compute_digest, paths)

    def compute_fingerprint(self, path: Path | None) -> str:
        """Return the fingerprint of an image, decoding it only if its digest is unknown."""
        if path is None:
            return ""
        if (digest := self._compute_digest(path)) not in self.fingerprints:
            self.fingerprints[digest] = compute_image_fingerprint(path)
        return self.fingerprints[digest]


def _compute_image_digest(path: Path) -> str:
    """Digest all the files that determine the pixels: the image, a VRT's sources, and masks."""
    images = [path, *iterate_vrt_sources(path)]
    files = [Path(f"{image}{suffix}") for image in images for suffix in ("", ".msk", ".MSK")]
    files += find_sidecar_files(path)  # the ground resolution determines the resampling
    return "".join(map(compute_file_digest, filter(Path.is_file, files)))


def select_validation_set(run: Run) -> Dataset:
    """Return the ground truth for validation during training: that of `evaluate_run`."""
    try:
        return select_held_out_set(run, None, None).ground_truth
    except NoHeldOutSetError:
        raise SpwoodError(
            f"{run.resolve_path('source')} has no labelled val or test scene to validate on. "
            "Hold some out with spwood split --val, or train without `validations`."
        ) from None


def has_validation_set(run: Run) -> bool:
    """Return whether the run's source has labels to evaluate on. No image is decoded."""
    root = run.resolve_path("source")
    try:
        candidates = _read_candidate_sets(run, root, {"labels": None}, GroundTruthCache(), True)
        return any(len(ground_truth.objects) for ground_truth, _ in candidates)
    except SpwoodError:
        return False


def select_held_out_set(
    run: Run,
    data: Path | str | None,
    labels: str | None = None,
    *,
    cache: GroundTruthCache | None = None,
    **layer_options: Unpack[LayerOptions],
) -> HeldOutSet:
    """Return the first candidate set that has unseen images, without the training images.

    Args:
        data: A dataset or a split. By default, the source dataset of the run.
        labels: The label source, if `data` has several.
        layer_options: `class_field` and `crs`, for GIS layers.
    """
    root = Path(data) if data else run.resolve_path("source")
    cache, has_candidates = cache or GroundTruthCache(), False
    options = {"labels": resolve_labels(root, labels), **get_layer_options(layer_options)}
    for ground_truth, subset in _read_candidate_sets(run, root, options, cache, not data):
        if subset == SPLIT_BLOCKS:  # of training images, whose other pixels the run saw
            return HeldOutSet(ground_truth, subset, 0)
        is_seen, has_candidates = _find_training_images(run, ground_truth, cache), True
        if not is_seen.all():
            return HeldOutSet(ground_truth.select_images(~is_seen), subset, int(is_seen.sum()))
    if data and has_candidates:
        raise NoHeldOutSetError(
            f"{run.folder} was trained on every labelled image in {root}, or on a copy of it. "
            "Pass other images as `data`. To evaluate on training images deliberately, use spwood "
            "predict and then spwood eval --detections."
        )
    raise NoHeldOutSetError(
        f"{root} has no labelled val or test scene that {run.folder} did not train on. Name a set "
        "with spwood eval --data, hold some scenes out with spwood split --val, or inspect the "
        "detections with spwood show. DOTA's test set is evaluated by DOTA's server."
    )


def _read_candidate_sets(
    run: Run, root: Path, options: dict[str, Any], cache: GroundTruthCache, is_run_source: bool
) -> Iterator[tuple[Dataset, str | None]]:
    """Yield each set that could be evaluated, in order of preference, with its subset's name."""
    if is_split(root):
        yield read_ground_truth(root, **options), None
        return
    manifest = run.manifest
    if is_run_source and not options["labels"]:
        options = {**get_layer_options(manifest), **options, "labels": manifest["labels"]}
    inventory = cache.build_inventory(root, **options)
    subsets = inventory.list_held_out_subsets()
    if is_run_source and (names := set(manifest.get("held_out", ()))):
        _check_held_out_labels_are_complete(run)
        source = cache.read_subsets(inventory, manifest["subset"])
        is_held_out = np.array([name in names for name in source.names])
        yield source.select_images(is_held_out), SPLIT_HELD_OUT
    if is_run_source and (blocks := parse_blocks(manifest.get("held_out_blocks", {}))):
        _check_held_out_labels_are_complete(run)
        source = select_blocks(cache.read_subsets(inventory, manifest["subset"]), blocks)
        if len(source.objects):
            yield source, SPLIT_BLOCKS
    for subset in subsets:
        yield cache.read_subsets(inventory, [subset]), subset
    if not (is_run_source or subsets):
        yield cache.read_subsets(inventory, inventory.select_subsets(None)), None


def _check_held_out_labels_are_complete(run: Run) -> None:
    split = run.resolve_path("data")
    # The split has precedence, so that its labels can be declared complete after training.
    manifest = read_manifest(split) if read_output_type(split) == "split" else run.manifest
    if not (manifest.get("source_complete", True) or run.manifest["complete_labels"]):
        raise SpwoodError(
            f"The scenes that {split} held out may have objects without a label, whose detections "
            "would count as false positives. If every object has one, split again with "
            "spwood split --complete-labels --force, and repeat any spwood weaken with --force. "
            "Otherwise, check the run with spwood show."
        )


def _find_training_images(run: Run, dataset: Dataset, cache: GroundTruthCache) -> np.ndarray:
    """Return the mask of the images that the run saw: by content, or as tiles of one scene."""
    training_paths: dict[str, str] = run.manifest["trained_on"]
    references = run.manifest.get("fingerprints")
    if references is None:  # 0.3.0 stored no fingerprints
        paths = (resolve_stored_path(run.folder, stored) for stored in training_paths.values())
        references = map_in_threads(cache.compute_fingerprint, list(filter(Path.is_file, paths)))
    queries = map_in_threads(cache.compute_fingerprint, dataset.paths)
    scenes = {name: parse_tile_name(name).scene for name in (*training_paths, *dataset.names)}
    tiled_scenes = {scenes[name] for name in training_paths if scenes[name] != name}

    def matches_by_name(name: str) -> bool:
        scene = scenes[name]
        if scene in tiled_scenes or (scene != name and scene in training_paths):
            return True
        # Subsets often number their images from 1, so an equal name counts only without pixels.
        if "fingerprints" in run.manifest or name not in training_paths:
            return False
        return not resolve_stored_path(run.folder, training_paths[name]).is_file()

    matches = zip(dataset.names, match_fingerprints(queries, references), strict=True)
    return np.array([match is not None or matches_by_name(name) for name, match in matches], bool)
