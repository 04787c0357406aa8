"""Building an inventory: classifying a dataset's files, pairing them and assigning subsets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import DatasetBuilder, ValidationIssue
from spwood_data.formats.layer_fields import LAYER_NAME_FIELD
from spwood_data.formats.layer_io import LAYER_SUFFIXES
from spwood_data.formats.origin_table import ORIGIN_TABLE_FILE, is_origin_table
from spwood_data.formats.registry import LAYER
from spwood_data.formats.suggestion_record import SUGGESTIONS_TYPE
from spwood_data.formats.unsupported import describe_unsupported_labels
from spwood_data.formatting import format_list
from spwood_data.images.image_files import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    list_vrt_sources,
)
from spwood_data.loading import directory_names
from spwood_data.loading.completion_sources import COMPLETION_LAYER_FILE, select_completion_source
from spwood_data.loading.duplicates import merge_redundant_images
from spwood_data.loading.inventory import Inventory
from spwood_data.loading.label_sources import LabelSource, find_label_sources, match_label_sources
from spwood_data.loading.layer_options import (
    LayerOptions,
    get_dataset_directory,
    resolve_labels,
    split_layer_names,
)
from spwood_data.loading.pairing import ImageEntry, ImageIndex
from spwood_data.loading.subset_lists import read_image_list, read_subset_lists
from spwood_data.loading.subsets import assign_subsets
from spwood_data.storage.file_tree import FileEntry, describe_name_collision, scan_file_tree
from spwood_data.storage.files import MANIFEST_FILE
from spwood_data.storage.manifest import read_output_type
from spwood_data.structures.dataset import DEFAULT_SUBSET

# What spwood writes beside a dataset's own files, by the type of the output.
_DERIVED_NAMES = {"demo": {"detections.png"}, "completion": {"review", "cvat.xml"}}
_DERIVED_NAMES["completion"].add(COMPLETION_LAYER_FILE)
_RUN_FILES = ("args.yaml", "opt.yaml")
_NOT_CHOSEN = 'not chosen by `labels="{}"`'
_METADATA_NAMES = {"classes.txt", "background.txt", MANIFEST_FILE}


def build_inventory(
    root: Path, labels: str | None = None, *, class_field: str | None = None, crs: str | None = None
) -> Inventory:
    """Classify every file below `root`, pair labels with images, and assign subsets.

    Args:
        root: A dataset's directory, whose spwood outputs are not entered; or one image, whose
            labels are found from its directory.
        labels: Chooses among label sources: a path from `root`, or a part of one, such as `v1.5`.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
    """
    data, root = root, get_dataset_directory(root)
    if read_output_type(parent := root.resolve().parent) == SUGGESTIONS_TYPE:
        raise SpwoodError(
            f"{root} holds only pictures of suggestions. Name {parent}, which adds the answers to "
            "your labels."
        )
    only_image = None if data == root else data
    labels, layer_names = split_layer_names(resolve_labels(root, labels) or "")
    if read_output_type(root) == "completion" and not labels.lower().endswith(LAYER_SUFFIXES):
        selected = select_completion_source(root)
        root, labels = (root, selected.name) if selected.is_file() else (selected, labels)
    inventory, tree = Inventory(root, labels or None), scan_file_tree(root)
    inventory.unused |= dict.fromkeys(tree.outputs, "an output of spwood")
    files = _exclude_derived_files(inventory, tree.files)
    external_files = _list_external_files(root, labels, files)
    index = ImageIndex(_select_image_files(inventory, files))
    sources, other_files = find_label_sources(
        [*files, *external_files], index.by_stem, labels, class_field
    )
    if external_files:
        chosen = [source for source in sources if source.files[0] in external_files]
    else:
        chosen = match_label_sources(sources, labels) if labels else sources
    if labels and not chosen:
        raise SpwoodError(
            f'{root} has no label directory or file that matches `labels="{labels}"`.'
        )

    # Sources that are not chosen still say which images are held out.
    for source in (source for source in sources if source.format is not LAYER):
        errors = _pair_source(inventory, index, source)
        inventory.errors += errors if source in chosen else []
    layers = {source: source in chosen for source in sources if source.format is LAYER}
    _pair_layer_sources(inventory, index, layers, layer_names, class_field=class_field, crs=crs)
    lists = read_subset_lists(root, other_files, index)
    inventory.errors += assign_subsets(index.images, lists)
    for image_list in lists:
        if image_list.missing:
            issue = _describe_missing_entries(image_list.path, image_list.missing)
            inventory.subset_errors.setdefault(image_list.subset, []).append(issue)
    index.images[:] = [i for i in index.images if not only_image or i.path == only_image]
    inventory.unused |= (redundant := merge_redundant_images(index.images))
    images = [image for image in index.images if not redundant or image.path not in redundant]
    _drop_unchosen_sources(inventory, images, sources, set(chosen))
    inventory.images = [image for image in images if image.path or image.labels]
    list_paths = {image_list.path for image_list in lists}
    other_files = [f for f in other_files if f.suffix not in IMAGE_SUFFIXES]
    _classify_other_files(inventory, index, [f for f in other_files if f.path not in list_paths])
    if not inventory.images:
        message = f"{root.resolve()} holds no images and no labels in a known format. Run in a "
        message += "dataset's directory, or name one."
        raise SpwoodError(str(inventory.errors[0]) if inventory.errors else message)
    return inventory


def _exclude_derived_files(inventory: Inventory, files: Sequence[FileEntry]) -> list[FileEntry]:
    """Return `files` without the previews and predictions that spwood or a training tool wrote."""
    root = inventory.root
    outputs = {
        name: directory_names.find_tool_output(name) for name in {f.directories for f in files}
    }
    # A YOLO run under any name stores its arguments beside its weights.
    runs = [f.directories for f in files if f.file_name in _RUN_FILES and f.directories]
    for run in (run for run in runs if root.joinpath(*run, "weights").is_dir()):
        outputs |= {name: "/".join(run) for name in outputs if name[: len(run)] == run}
    inventory.unused |= {
        root / name: "a training tool's output" for name in outputs.values() if name
    }
    derived_names = _DERIVED_NAMES.get(read_output_type(root) or "", set()) - {inventory.labels}
    files = [f for f in files if (f.directories or [f.file_name])[0] not in derived_names]
    return [file for file in files if not outputs[file.directories]]


def _list_external_files(
    root: Path, labels: str | None, files: Sequence[FileEntry]
) -> list[FileEntry]:
    """Return the files that `labels` names if it is a path that leads outside of `files`."""
    if not labels or not (path := root / labels).exists():
        return []
    target, parents = path.resolve(), {file.parent for file in files}
    directory = target if target.is_dir() else target.parent
    is_listed = any(parent.resolve().is_relative_to(directory) for parent in parents)
    if is_listed and target.is_relative_to(root.resolve()):
        return []
    if path.is_dir():
        return scan_file_tree(path).files
    return [FileEntry(path.parent, (), path.name, path.stem, path.suffix.lower())]


def _select_image_files(inventory: Inventory, files: Sequence[FileEntry]) -> list[FileEntry]:
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    mosaics = {
        source: file.path
        for file in images
        if file.suffix == ".vrt"
        for source in list_vrt_sources(file.path)
    }
    selected = []
    for file in images:
        file.check_name()
        if file.directories and directory_names.is_mask_directory(file.directories[-1]):
            inventory.unused[file.parent] = "segmentation masks, not images"
        elif mosaics and (mosaic := mosaics.get(file.path.resolve())):
            inventory.unused[file.path] = f"read through {mosaic}"
        else:
            selected.append(file)
    return selected


def _pair_source(
    inventory: Inventory, index: ImageIndex, source: LabelSource
) -> list[ValidationIssue]:
    """Attach a source's labels to their images, and return the errors."""
    if not source.format.is_single_file:
        pairs = ((file, index.pair_file(source, file)) for file in source.files)
        return [_describe_ambiguity(file.path, images) for file, images in pairs if images[1:]]
    builder = DatasetBuilder({})
    source.format.read({str(source.path): source.path}, builder)
    document = inventory.documents[source] = builder.build(list(builder.label_files))
    matches = [index.pair_reference(source, reference) for reference in document.dataset.names]
    errors = [_describe_ambiguity(source.path, images) for images in matches if images[1:]]
    return errors if matches else document.issues


def _pair_layer_sources(
    inventory: Inventory,
    index: ImageIndex,
    is_chosen: dict[LabelSource, bool],
    layer_names: Sequence[str],
    **options: Unpack[LayerOptions],
) -> None:
    """Attach the chosen layers, and any other that names a subset, to their images."""
    if not is_chosen:
        return
    from spwood_data.loading.layer_pairing import pair_layers  # which imports shapely

    for source, value in is_chosen.items():
        if not value and directory_names.infer_subset((source.files[0].stem,)):
            discarded = Inventory(inventory.root, None)
            pair_layers(
                discarded, index, [source], class_field=LAYER_NAME_FIELD, crs=options["crs"]
            )
    for image in index.images:
        image.areas = ()
    chosen = [source for source, value in is_chosen.items() if value]
    inventory.has_layers = bool(chosen)
    pair_layers(inventory, index, chosen, layer_names, **options)


def _drop_unchosen_sources(
    inventory: Inventory,
    images: Sequence[ImageEntry],
    sources: Iterable[LabelSource],
    chosen: set[LabelSource],
) -> None:
    """Keep the labels of the chosen sources, less the non-default variants of a release."""
    reason = _NOT_CHOSEN.format(inventory.labels)
    reasons = {source: reason for source in sources if source not in chosen}
    ranks = {source: source.variant_rank for source in chosen}
    contested = (image.labels for image in images if len(image.labels) > 1)
    groups = {tuple(e.source for e in labels if e.source in chosen) for labels in contested}
    for group in filter(None, groups):
        best = min(group, key=ranks.__getitem__)
        reason = f"another variant of {best.path}; choose it with `labels`"
        reasons |= {source: reason for source in group if ranks[source] > ranks[best]}
    for source in chosen:
        # mmrotate needs an empty file for each unlabeled image.
        is_unlabeled = any(map(directory_names.is_unlabeled_directory, source.directories))
        if is_unlabeled and not any(file.path.stat().st_size for file in source.files):
            reasons[source] = "empty placeholders for unlabeled images"
    inventory.unused |= {source.path: reason for source, reason in reasons.items()}
    labeled_subsets = {image.subset for image in images if image.labels}
    for image in images if reasons else ():
        image.labels = [entry for entry in image.labels if entry.source not in reasons]
    if inventory.labels:
        inventory.unmatched_subsets = labeled_subsets - {i.subset for i in images if i.labels}


def _classify_other_files(
    inventory: Inventory, index: ImageIndex, files: Iterable[FileEntry]
) -> None:
    unsupported: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if file.file_name == "background.txt":
            background = read_image_list(file.path, file.directories, DEFAULT_SUBSET, index)
            for image in background.images:
                image.is_background = True
            if background.missing:
                inventory.errors.append(_describe_missing_entries(file.path, background.missing))
        elif file.file_name in _METADATA_NAMES or (
            file.file_name == ORIGIN_TABLE_FILE and is_origin_table(file.path)
        ):
            continue
        elif file.suffix in UNSUPPORTED_IMAGE_SUFFIXES:
            if file.stem in index.by_stem:
                inventory.unused[file.path] = "an unsupported copy of an image"
            else:
                unsupported[f"{file.suffix} images. Convert them to TIFF or PNG"].append(file.path)
        elif name := describe_unsupported_labels(file.path):
            if inventory.labels:
                inventory.unused[file.path] = _NOT_CHOSEN.format(inventory.labels)
            else:
                remedy = "Convert the labels, choose others with `labels`"
                columns = " without the columns x and y, lon and lat, or wkt" * (
                    file.suffix == ".csv"
                )
                unsupported[f"{name} labels{columns}. {remedy}"].append(file.path)
        elif file.suffix in (".xml", ".json") and not (
            inventory.labels or file.path.stat().st_size
        ):
            message = "the file is empty, as after a failed export. Export it again, or remove it."
            inventory.errors.append(ValidationIssue(message, file.path))
        elif file.suffix in (".txt", ".xml", ".json", ".csv"):
            inventory.unused[file.path] = "not a label file"
    inventory.errors += [
        ValidationIssue(
            f"{format_list(paths)} would be left unread: spwood does not read {description}, "
            "or move them out of the dataset."
        )
        for description, paths in unsupported.items()
    ]


def _describe_ambiguity(label_path: Path, images: Sequence[ImageEntry]) -> ValidationIssue:
    message = describe_name_collision(images[0].path, images[1].path, images[0].stem)
    return ValidationIssue(message, label_path)


def _describe_missing_entries(path: Path, entries: Sequence[str]) -> ValidationIssue:
    names = format_list([f"'{entry}'" for entry in entries])
    message = f"no image or label file is named {names}. Correct the list, or add the files."
    return ValidationIssue(message, path)
