"""Restoring origins, by comparing labels with the boxes that spwood wrote."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.formats.builder import OriginEvidence, ParseResult, ValidationIssue
from spwood_data.formats.origin_record import RANK_PREFIX, list_image_keys, match_objects
from spwood_data.formats.origin_table import ORIGIN_TABLE_FILE, is_origin_table, read_origin_table
from spwood_data.images.image_files import IMAGE_SUFFIXES
from spwood_data.loading.completion_sources import read_record
from spwood_data.storage.file_tree import find_files_by_stem
from spwood_data.storage.files import MANIFEST_FILE, normalize_image_name
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Origin, encode_weak_labels

_MAX_SEARCH_DEPTH = 4  # directories above a label file


def apply_stored_origins(result: ParseResult) -> ParseResult:
    """Give each unedited box the origin, score and weak label that spwood recorded for it.

    The record is the nearest `objects.csv` above the label files. For an export of a completion's
    review images, it is that of the completion under `completed/`. A box that matches no recorded
    box in class and position is given.
    """
    dataset, evidence = result.dataset, result.origin_evidence
    if evidence:
        _warn_about_deleted_files(next(iter(evidence)).resolve().parent)
    objects = dataset.objects
    by_name = {name: evidence.get(path) for name, path in result.label_files.items() if evidence}
    by_image = list(map(by_name.get, dataset.names))
    is_unmarked = np.array([value is None for value in by_image], bool)[objects.image_index]
    is_stated = np.array([v == OriginEvidence.STATED for v in by_image], bool)[objects.image_index]
    is_stated &= objects.origin != Origin.GIVEN
    is_pending = is_stated | (is_unmarked & (objects.origin == Origin.GIVEN))
    if not is_pending.any():
        return result

    label_files = list(result.label_files.values())
    is_export = all(RANK_PREFIX.match(normalize_image_name(name)) for name in result.label_files)
    parents = _list_parents(label_files[0])
    # An output without a table holds only given labels, whatever its images are called.
    is_export &= not (parents[-1] / MANIFEST_FILE).is_file()
    record = _find_record(dataset, parents, is_export or bool(is_stated.any()))
    if record is not None:
        return replace(result, dataset=_copy_origins(dataset, record, is_pending))
    remedy = (
        f"Run spwood in the directory that holds completed/, or copy the completion's "
        f"{ORIGIN_TABLE_FILE} to {label_files[0].parent}"
    )
    if is_stated.any():
        logging.getLogger("spwood").warning(
            f"The completion that these labels came from was not found, so an edited box may "
            f"still count as the model's. {remedy}."
        )
    elif is_export and not evidence:
        message = (
            f"The images are named as in a completion's review/, but the labels do not say which "
            f"boxes are model-labelled. {remedy}. If you have reviewed every box, create an empty "
            f"{ORIGIN_TABLE_FILE} there."
        )
        return replace(result, issues=[*result.issues, ValidationIssue(message)])
    return result


def _warn_about_deleted_files(directory: Path) -> None:
    """Warn if JSON files that held the user's labels were deleted from a review/ directory."""
    if directory.name != "review" or not is_origin_table(directory.parent / ORIGIN_TABLE_FILE):
        return
    images = find_files_by_stem([directory], IMAGE_SUFFIXES)
    if not (names := images.keys() - find_files_by_stem([directory], {".json"})):
        return
    keys = [RANK_PREFIX.sub("", name) for name in names]
    record, _ = read_origin_table(directory.parent / ORIGIN_TABLE_FILE)
    objects = record.select_images(np.isin(list_image_keys(record), keys)).objects
    if count := np.count_nonzero(objects.origin != Origin.MODEL_LABELED):
        logging.getLogger("spwood").warning(
            f"{count:,} of your own labels are left out, because their JSON files were deleted "
            f"from {directory}, such as {min(names)}.json. Keep the files of unreviewed images: "
            "their model-labelled boxes train only as pseudo-labels."
        )


def _find_record(dataset: Dataset, parents: list[Path], is_export: bool) -> Dataset | None:
    for table in (parent / ORIGIN_TABLE_FILE for parent in parents):
        if is_origin_table(table) or (table.is_file() and not table.stat().st_size):
            return read_record(table.parent)
    if not is_export:
        return None
    # A later round may hold some of the same boxes, but never more than the true source.
    best_record, best_count = None, 0
    tables = _list_completion_tables([*parents, Path.cwd()])
    for table in sorted(tables, key=lambda path: path.stat().st_mtime_ns):
        record = read_record(table.parent)
        if set(list_image_keys(dataset)) & set(list_image_keys(record)):
            count = int(np.count_nonzero(match_objects(dataset, record) >= 0))
            if count > best_count:
                best_record, best_count = record, count
    return best_record


def _list_parents(label_file: Path) -> list[Path]:
    """Return the directories above a label file, nearest first, up to the root of an output."""
    parents = []
    for parent in label_file.resolve().parents[:_MAX_SEARCH_DEPTH]:
        parents.append(parent)
        if (parent / MANIFEST_FILE).is_file():
            break
    return parents


def _list_completion_tables(directories: list[Path]) -> Iterator[Path]:
    for directory in dict.fromkeys(directories):
        yield from filter(is_origin_table, directory.glob(f"completed/[!.]*/{ORIGIN_TABLE_FILE}"))


def _copy_origins(dataset: Dataset, record: Dataset, is_pending: np.ndarray) -> Dataset:
    objects = dataset.objects.confirm_labels(is_pending)
    matches = match_objects(dataset, record)
    rows = np.flatnonzero(is_pending & (matches >= 0))
    recorded = record.objects[matches.take(rows)]
    is_generated = recorded.origin != Origin.GIVEN
    rows, recorded = rows.compress(is_generated), recorded[is_generated]
    objects.origin[rows], objects.score[rows] = recorded.origin, recorded.score
    is_refined = recorded.origin == Origin.REFINED
    bounds, rows = recorded.weak_bounds[is_refined], rows[is_refined]
    objects.weak_label[rows] = encode_weak_labels(bounds, objects.corners[rows])
    return replace(dataset, objects=objects)
