"""Writing completed labels: a DOTA dataset, a table of origins, and files for review tools."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.completion.label_completion import Completion
from spwood_data.formats.area_record import encode_areas
from spwood_data.formats.conversion import adapt_to_format, copy_subset_images
from spwood_data.formats.cvat import write_cvat
from spwood_data.formats.dota import write_dota_dataset
from spwood_data.formats.labelme import write_labelme
from spwood_data.formats.map_objects import MapObjects
from spwood_data.formats.origin_record import RANK_PREFIX
from spwood_data.formats.origin_table import write_origin_table
from spwood_data.formats.vector import write_label_layer
from spwood_data.images.codecs import write_image
from spwood_data.images.image_files import IMAGE_SUFFIXES, copy_image
from spwood_data.images.reader import read_exif_orientation, read_image
from spwood_data.loading.completion_sources import COMPLETION_LAYER_FILE, compute_layer_digest
from spwood_data.storage.files import write_lines
from spwood_data.storage.manifest import Manifest, write_manifest
from spwood_data.storage.output_directory import write_directory_atomically
from spwood_data.structures.dataset import DEFAULT_SUBSET


def write_completion(completion: Completion, directory: Path) -> None:
    """Write images/, labelTxt/, objects.csv, review/ and cvat.xml to `directory`, atomically.

    If all images are on the map, labels.gpkg is written too.
    """
    dataset = completion.dataset
    # Labeling tools list images by name, so the name has to carry the order.
    ranks = np.argsort(np.argsort(-completion.uncertainty, kind="stable")) + 1
    digit_count = len(str(len(ranks)))
    ranked_names = tuple(
        f"rank{rank:0{digit_count}}_{RANK_PREFIX.sub('', name)}"
        for rank, name in zip(ranks, dataset.names, strict=True)
    )
    ranked = replace(dataset, names=ranked_names)
    with write_directory_atomically(directory) as staging:
        subsets, _ = adapt_to_format({DEFAULT_SUBSET: dataset}, "dota")
        copy_subset_images(subsets, write_dota_dataset(subsets, staging))
        write_labelme(ranked, staging / "review")
        for image_index in range(len(ranks)):
            _write_review_image(
                staging / "images" / dataset.get_file_name(image_index),
                staging / "review" / ranked.get_file_name(image_index),
            )
        if len(background := np.array(ranked_names)[dataset.is_complete & ~dataset.has_objects]):
            write_lines(staging / "review" / "background.txt", background)
        write_cvat(ranked, staging / "cvat.xml")
        write_origin_table([dataset], staging, always=True)
        manifest: Manifest = {
            "objects": completion.origin_counts(),
            "cuts": completion.score_thresholds,
        }
        manifest |= encode_areas(dataset)
        if all((located := MapObjects.from_dataset(dataset)).georeferences):
            write_label_layer(located, staging / COMPLETION_LAYER_FILE)
            manifest["layer_hash"] = compute_layer_digest(staging / COMPLETION_LAYER_FILE)
        write_manifest(staging, "completion", manifest | {"hash": _compute_digest(staging)})


def _write_review_image(source: Path, target: Path) -> None:
    if read_exif_orientation(source) != 1:  # CVAT would apply it, and X-AnyLabeling would not
        write_image(target, read_image(source))
    else:
        copy_image(source, target, link=True)


def _compute_digest(directory: Path) -> str:
    """Hash the names of all visible files, and the content of all but images."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, sorted(directory.rglob("[!.]*"))):
        digest.update(os.fsencode(path.relative_to(directory).as_posix()))
        digest.update(b"" if path.suffix.lower() in IMAGE_SUFFIXES else path.read_bytes())
    return digest.hexdigest()
