"""Writing a split, which holds only the kept labels and refers to its source's images."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spwood_data.formats.area_record import encode_areas
from spwood_data.formats.dota import write_dota
from spwood_data.formats.origin_table import write_origin_table
from spwood_data.storage.files import normalize_image_name, write_lines
from spwood_data.storage.manifest import Manifest, read_manifest, to_stored_path, write_manifest
from spwood_data.storage.output_directory import write_directory_atomically
from spwood_data.structures.dataset import Dataset


@dataclass(frozen=True)
class Split:
    """A stored split: its directory, and the content of its manifest."""

    folder: Path
    manifest: Manifest


def write_split(
    out: Path, dataset: Dataset, source: Path, image_directories: list[Path], metadata: Manifest
) -> Split:
    """Write `dataset` as a split, atomically.

    Args:
        out: The output directory.
        dataset: The kept labels.
        source: The root of the dataset that was sampled.
        image_directories: The directories of the source that hold the images.
        metadata: Manifest entries that describe the sampling, with `complete` and the source's
            `counts`.
    """
    names = np.array(dataset.names, object)
    manifest: Manifest = metadata | {
        "source": to_stored_path(source, out),
        "image_folders": [to_stored_path(path, out) for path in image_directories],
        "classes": list(dataset.classes),
        "background": [] if metadata["complete"] else names[dataset.is_complete].tolist(),
        "kind_in_doubt": dataset.is_box_type_ambiguous,
        "counts": metadata["counts"]
        | {
            "images": len(names),
            "labelled_images": int(dataset.is_labeled.sum()),
            "kept": dataset.count_classes(),
            "kinds": dataset.count_annotation_types(),
            "degenerate": int(dataset.objects.is_degenerate.sum()),
        },
    }
    manifest.pop("areas", None)  # of the split that is being weakened
    manifest |= encode_areas(dataset)
    stems = [normalize_image_name(path.name) if path else "" for path in dataset.paths]
    stem_counts = Counter(stems)
    for name, path, stem in zip(dataset.names, dataset.paths, stems, strict=True):
        if path and (stem != name or stem_counts[stem] > 1):
            manifest.setdefault("image_files", {})[name] = to_stored_path(path, out)
    with write_directory_atomically(out) as staging:
        write_lines(staging / "labelled.txt", names[dataset.is_labeled])
        write_lines(staging / "unlabelled.txt", names[~dataset.is_labeled])
        write_dota(dataset, staging / "labelTxt")
        write_origin_table([dataset], staging)
        write_manifest(staging, "split", manifest)
    return Split(out, read_manifest(out))
