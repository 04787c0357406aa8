"""`split`: save a dataset's labels for some objects in some scenes."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress, product
from pathlib import Path
from typing import Any, Unpack, get_args

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count, format_list
from spwood_data.images.georeferencing import read_georeference
from spwood_data.loading.directory_names import parse_subset_name
from spwood_data.loading.duplicates import digest_copied_images
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.layer_options import (
    LayerOptions,
    get_dataset_directory,
    get_layer_options,
    resolve_labels,
)
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.provenance import is_dataset_release
from spwood_data.loading.reader import (
    BoxTypeName,
    declare_box_type,
    find_held_out_copies,
    get_checked_dataset,
    is_split,
    validate_dataset,
)
from spwood_data.sampling.sparse_labels import (
    SamplingMethod,
    keep_image_labels,
    sample_instances,
    sample_labeled_scenes,
    sample_scenes,
)
from spwood_data.sampling.spatial_blocks import exclude_blocks, sample_blocks
from spwood_data.sampling.split_io import Split, write_split
from spwood_data.storage.files import normalize_image_name, read_lines
from spwood_data.storage.manifest import read_output_type
from spwood_data.storage.output_directory import reserve_output
from spwood_data.storage.parsers import read_json
from spwood_data.structures.dataset import Dataset
from spwood_data.tiling.tile_names import parse_tile_name


class SplitOptions(LayerOptions, total=False):
    images: Path | str | None  # a file that lists the scenes to label, in place of `partial`
    val: (
        float | None
    )  # percent of the scenes, or of the blocks of a few, to hold out for validation
    subset: Sequence[str] | None
    labels: str | None
    kind: BoxTypeName | None
    complete_labels: bool  # every object in a labeled image has a label
    out: Path | str | None
    force: bool


@dataclass(frozen=True)
class _Recipe:
    method: SamplingMethod
    partial: float
    sparse: float
    seed: int

    def __post_init__(self) -> None:
        if self.method not in get_args(SamplingMethod):
            raise SpwoodError(f"`method` must be single or overall, not '{self.method}'.")
        _parse_percent(self.partial, "partial")
        _parse_percent(self.sparse, "sparse")

    def format_name(self, options: SplitOptions) -> str:
        """Return a directory name with every option, so that different splits never collide."""
        images, val = options.get("images"), options.get("val")
        tokens = [self.method, Path(images).stem if images else f"{self.partial:.10g}"]
        tokens += [f"{self.sparse:.10g}", *(options.get("subset") or ())]
        tokens += [options.get("labels") or "", options.get("class_field") or ""]
        tokens += [options.get("kind") or ""]
        tokens += [f"val{val:g}" if val else "", f"seed{self.seed}" if self.seed else ""]
        return "-".join(Path(token).name.replace(":", "-") for token in tokens if token)


@dataclass(frozen=True)
class _Source:
    root: Path
    subsets: list[str]
    dataset: Dataset
    digest: str
    is_complete: bool
    image_directories: list[Path]
    is_listed: np.ndarray | None  # the mask of the images that the `images` option names


def split(
    data: Path | str = ".",
    *,
    method: SamplingMethod = "single",
    partial: float = 100,
    sparse: float = 100,
    seed: int = 0,
    **options: Unpack[SplitOptions],
) -> Split:
    """Save a split that labels some objects in some scenes.

    Args:
        data: The directory of a dataset, or one raster with its labels beside it.
        method: Sample each class within each scene ("single") or over all scenes ("overall").
        partial: The percent of scenes to label.
        sparse: The percent of their objects to keep.
        seed: The seed of all sampling.
        options: See `SplitOptions`. `out` defaults to `<data>/splits/<method>-<partial>-<sparse>`.
    """
    return split_grid(data, [method], [partial], [sparse], [seed], **options)[0]


def split_grid(
    data: Path | str,
    methods: Sequence[SamplingMethod],
    partials: Sequence[float],
    sparses: Sequence[float],
    seeds: Sequence[int],
    **options: Unpack[SplitOptions],
) -> list[Split]:
    """Save one split per combination of `split`'s parameters, reading the dataset once.

    With several combinations, `out` is the parent of their directories.
    """
    root = Path(data)
    _validate_options(root, partials, options)
    options["labels"] = resolve_labels(root, options.get("labels"))
    if isinstance(subset := options.get("subset"), str):
        options["subset"] = subset.split(",")
    recipes = [_Recipe(*row) for row in dict.fromkeys(product(methods, partials, sparses, seeds))]
    directories = _select_output_directories(root, recipes, options)
    inventory = build_inventory(root, options["labels"], **get_layer_options(options))
    force = options.get("force", False)
    with contextlib.ExitStack() as stack:
        for directory in directories.values():
            stack.enter_context(reserve_output(directory, "split", force, [root]))
        source = _read_source(root, inventory, options)
        return [_create_split(source, recipe, options, directories[recipe]) for recipe in recipes]


def _validate_options(root: Path, partials: Sequence[float], options: SplitOptions) -> None:
    if unknown := options.keys() - SplitOptions.__optional_keys__:
        known = ", ".join(["method, partial, sparse, seed", *SplitOptions.__annotations__])
        raise SpwoodError(f"There is no parameter '{min(unknown)}'. Choose from {known}.")
    if is_split(root):
        raise SpwoodError(f"{root} is a spwood {read_output_type(root)}. Name the dataset itself.")
    if options.get("images") and set(partials) != {100}:
        raise SpwoodError("`images` selects the labelled scenes, so omit `partial`.")


def _select_output_directories(
    root: Path, recipes: list[_Recipe], options: SplitOptions
) -> dict[_Recipe, Path]:
    if (out := options.get("out")) and len(recipes) == 1:
        return {recipes[0]: Path(out)}
    directory = get_dataset_directory(root)
    parent, prefix = out or directory / "splits", "" if directory == root else f"{root.stem}-"
    return {recipe: Path(parent, prefix + recipe.format_name(options)) for recipe in recipes}


def _read_source(root: Path, inventory: Inventory, options: SplitOptions) -> _Source:
    subsets = inventory.select_subsets(options.get("subset"))
    result = parse_subsets(inventory, subsets)
    # Training sees only the kept labels, and those may pass although the images were resized.
    read = validate_dataset if any(result.dataset.paths) else get_checked_dataset
    dataset = read(result, find_held_out_copies(inventory, subsets))
    dataset = declare_box_type(dataset, options.get("kind"))
    if not len(dataset.objects):
        raise SpwoodError(f"{root.resolve()} has no labelled object, so there is nothing to split.")
    list_path, is_declared_complete = options.get("images"), options.get("complete_labels", False)
    return _Source(
        root,
        subsets,
        dataset.confirm_labels() if is_declared_complete else dataset,
        dataset.compute_digest(),
        is_declared_complete or is_dataset_release(inventory, subsets, dataset),
        _list_image_directories(inventory, subsets),
        _read_scene_list(dataset, Path(list_path)) if list_path else None,
    )


def _list_image_directories(inventory: Inventory, subsets: Sequence[str]) -> list[Path]:
    """Return the images' directories; for labels without images, where those would be added."""
    directories = {
        image.directories if image.path else tuple(filter(parse_subset_name, image.directories[:1]))
        for image in inventory.get_images(subsets)
    }
    parents = {image.directories: image.path for image in inventory.images if image.path}
    return [
        parents[names].parent if names in parents else inventory.root.joinpath(*names)
        for names in sorted(directories)
    ]


def _create_split(source: _Source, recipe: _Recipe, options: SplitOptions, out: Path) -> Split:
    dataset, is_listed, seed = source.dataset, source.is_listed, recipe.seed
    percent = options.get("val")
    blocks: dict[str, Any] = {}
    if percent is not None and is_listed is None and _has_too_few_scenes(dataset, percent):
        dataset, blocks = _hold_out_blocks(dataset, percent, seed)
    is_held_out = _sample_held_out_images(dataset, None if blocks else percent, is_listed, seed)
    available = _remove_held_out_ground(dataset, is_held_out)
    if available.excluded_blocks:
        blocks["excluded_blocks"] = available.excluded_blocks
    if is_listed is None:
        labeled = sample_labeled_scenes(available, _parse_percent(recipe.partial, "partial"), seed)
    else:
        labeled = keep_image_labels(available, is_listed[~is_held_out])
    kept = sample_instances(labeled, recipe.method, _parse_percent(recipe.sparse, "sparse"), seed)
    kept = kept.drop_complete_areas() if recipe.sparse < 100 else kept
    counts = {"source": available.count_classes(), "in_labelled_scenes": labeled.count_classes()}
    record = _build_record(source, recipe, options) | {
        "held_out": np.array(dataset.names, object)[is_held_out & dataset.is_labeled].tolist(),
        "counts": counts,
        **blocks,
    }
    return write_split(out, kept, source.root, source.image_directories, record)


def _build_record(source: _Source, recipe: _Recipe, options: SplitOptions) -> dict[str, Any]:
    """Return the manifest entries that describe the source and the options."""
    list_path = options.get("images")
    return {
        "options": {
            "method": recipe.method,
            "partial": float(recipe.partial),
            "sparse": float(recipe.sparse),
            **{key: options.get(key) for key in ("labels", "kind", "val")},
            **get_layer_options(options),
            "subset": source.subsets,
            "images": Path(list_path).name if list_path else None,
        },
        "seed": recipe.seed,
        "source_hash": source.digest,
        "source_complete": source.is_complete,
        "complete": source.is_complete and recipe.sparse == 100,
    }


def _parse_percent(percent: float, parameter: str) -> Fraction:
    if not 0 < percent <= 100:
        raise SpwoodError(
            f"`{parameter}` is a percentage above 0 and at most 100, not {percent:g}."
        )
    return Fraction(str(percent)) / 100  # exact in decimal: 29% of 100 is 29, where floats give 28


def _has_too_few_scenes(dataset: Dataset, percent: float) -> bool:
    """Return whether there is one labeled scene, or `percent` of some rasters is less than one."""
    labeled = dataset.select_images(dataset.is_labeled)
    names, paths = labeled.names, labeled.paths
    if len(names) * _parse_percent(percent, "val") >= 1 or not all(paths):
        return False
    if any(parse_tile_name(name).scene != name for name in names):  # tiles overlap
        return False
    return len(names) == 1 or all(path and read_georeference(path) for path in paths)


def _hold_out_blocks(dataset: Dataset, percent: float, seed: int) -> tuple[Dataset, dict[str, Any]]:
    """Return the dataset without a sample of blocks, and the manifest entry that lists them."""
    blocks = sample_blocks(dataset, _parse_percent(percent, "val"), f"val {seed}")
    remaining = exclude_blocks(dataset, blocks, digest_copied_images(dataset.paths))
    if not 0 < len(remaining.objects) < len(dataset.objects):
        raise SpwoodError(
            f"`val={percent:g}` must leave labelled scenes, or labelled blocks of a large scene, "
            "for both training and evaluation. Label more scenes, or objects that are far apart."
        )
    return remaining, {"held_out_blocks": blocks}


def _remove_held_out_ground(dataset: Dataset, is_held_out: np.ndarray) -> Dataset:
    """Return the other images, without the parts that overlap a held-out one on the map."""
    images = compress(zip(dataset.names, dataset.paths, strict=True), is_held_out)
    blocks = {name: ((0, 0, *g.size),) for name, p in images if p and (g := read_georeference(p))}
    if not blocks:
        return dataset.select_images(~is_held_out)
    available = exclude_blocks(dataset, blocks, {}).select_images(~is_held_out)
    if available.excluded_blocks and not len(available.objects):
        raise SpwoodError(
            "Every label lies on the ground of a scene that `val` holds out: "
            f"{format_list([*blocks])}. Label rasters that do not overlap, or omit `val`."
        )
    return available


def _sample_held_out_images(
    dataset: Dataset, percent: float | None, is_listed: np.ndarray | None, seed: int
) -> np.ndarray:
    """Return the mask of the validation images, including every copy of one."""
    if percent is None:
        return np.zeros(len(dataset.names), bool)
    is_eligible = dataset.is_labeled if is_listed is None else dataset.is_labeled & ~is_listed
    is_held_out = sample_scenes(dataset, is_eligible, _parse_percent(percent, "val"), f"val {seed}")
    digests_by_path = digest_copied_images(dataset.paths)
    digests = [path and digests_by_path.get(path) for path in dataset.paths]
    held_out_digests = set(filter(None, compress(digests, is_held_out)))
    is_held_out |= [digest in held_out_digests for digest in digests]
    if not is_held_out.any() or is_held_out[dataset.is_labeled].all():
        raise SpwoodError(
            f"`val={percent:g}` must leave labelled scenes for both training and evaluation."
        )
    return is_held_out


def _read_scene_list(dataset: Dataset, path: Path) -> np.ndarray:
    """Return the mask of the images whose scene is in a JSON array, or a text file of names."""
    entries = read_json(path) if path.suffix.lower() == ".json" else read_lines(path)
    if not entries or not isinstance(entries, list) or not all(isinstance(e, str) for e in entries):
        raise SpwoodError(f"{path} must list image names: as a JSON array, or one on each line.")
    listed = {parse_tile_name(normalize_image_name(entry)).scene for entry in entries}
    scenes = np.array([parse_tile_name(name).scene for name in dataset.names], object)
    if missing := listed - set(scenes[dataset.is_labeled]):
        names = format_list(sorted(map(repr, missing)))
        raise SpwoodError(
            f"The dataset has no labels for {len(missing):,} of the "
            f"{format_count(len(listed), 'scene')} in {path}: {names}. "
            'If the list covers both subsets, add `subset=["train", "val"]`.'
        )
    return np.array([scene in listed for scene in scenes])
