"""Applying areas to parsed labels."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.formats.area_record import decode_areas
from spwood_data.formats.builder import ParseResult
from spwood_data.formats.origin_record import RANK_PREFIX
from spwood_data.loading.pairing import ImageEntry
from spwood_data.storage.manifest import read_manifest, read_output_type
from spwood_data.structures.areas import ImageAreas, is_inside_areas
from spwood_data.structures.instances import Origin


def list_areas(root: Path, images: Mapping[str, ImageEntry], *, has_layers: bool) -> ImageAreas:
    """Return the areas that layers mark, or else those that a completion recorded."""
    if has_layers:
        return {name: image.areas for name, image in images.items() if image.areas}
    directory = root.resolve().parent if root.resolve().name == "review" else root
    if read_output_type(directory) != "completion":
        return {}
    recorded = decode_areas(read_manifest(directory), directory)
    keys = {name: name if name in recorded else RANK_PREFIX.sub("", name) for name in images}
    return {name: recorded[key] for name, key in keys.items() if key in recorded}


def apply_areas(result: ParseResult, areas: ImageAreas) -> ParseResult:
    """Add `areas` to the dataset, and reconcile its objects with them.

    A model-labelled box is confirmed by a complete area and removed by a background area. Any
    other label in a background area is an error.
    """
    if not areas:
        return result
    dataset, objects = result.dataset, result.dataset.objects
    masks = {kind: np.zeros(len(objects), bool) for kind in ("complete", "background")}
    for name, rows in zip(dataset.names, dataset.group_rows_by_image(), strict=True):
        for kind, mask in masks.items():
            selected = [area for area in areas.get(name, ()) if area.kind == kind]
            mask[rows] = is_inside_areas(selected, objects.corners[rows].mean(1))
    is_predicted = objects.origin == Origin.MODEL_LABELED
    message = (
        "the label is inside a background area. If every object there has a label, change the "
        "area's class to complete. Otherwise, redraw the area."
    )
    conflicts = np.flatnonzero(masks["background"] & ~is_predicted).tolist()
    is_kept = ~(masks["background"] & is_predicted)
    dataset = replace(
        dataset,
        areas=areas,
        is_labeled=dataset.is_labeled | [name in areas for name in dataset.names],
        objects=objects.confirm_labels(masks["complete"] & is_predicted)[is_kept],
    )
    issues = [*result.issues, *(result.create_issue(row, message) for row in conflicts)]
    return replace(result, dataset=dataset, locations=result.locations[is_kept], issues=issues)
