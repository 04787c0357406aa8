"""The directories of tiles that the paper's mmrotate code trains on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data.formats.builder import ImageDirectories, Subsets
from spwood_data.formats.dota import write_dota


def write_mmrotate_dataset(subsets: Subsets, root: Path) -> ImageDirectories:
    """Write the labels of tiled subsets. Training tiles are divided into labeled and unlabeled."""
    directories = {}
    for name, tiles in subsets.items():
        if name in ("val", "test"):
            write_dota(tiles, root / name / "annfiles")
            directories[name] = [root / name / "images"] * len(tiles.names)
            continue
        # Where labels are incomplete, a tile without one is unlabeled, never background.
        is_labeled = tiles.is_complete | tiles.has_objects
        all_labeled = replace(tiles, is_labeled=np.ones(len(tiles.names), bool))
        for prefix, mask in (("label", is_labeled), ("unlabel", ~is_labeled)):
            write_dota(all_labeled.select_images(mask), root / f"{prefix}_annotation")
            (root / f"{prefix}_image").mkdir()
        directories[name] = [root / ("label_image" if x else "unlabel_image") for x in is_labeled]
    return directories
