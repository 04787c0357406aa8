"""`tile`: write a dataset or a split as tiles."""

from collections.abc import Sequence
from pathlib import Path

from spwood_data.commands.results import WriteResult, summarize_output
from spwood_data.concurrency import ProgressCallback
from spwood_data.formats.conversion import describe_lost_areas
from spwood_data.formats.dota import write_dota, write_dota_metadata
from spwood_data.formats.origin_table import write_origins
from spwood_data.loading.reader import read_subsets
from spwood_data.sampling.spatial_blocks import refuse_excluded_blocks
from spwood_data.storage.output_directory import write_output
from spwood_data.structures.dataset import DEFAULT_SUBSET
from spwood_data.tiling.tile_labels import tile_dataset
from spwood_data.tiling.tile_writer import write_tile_set_images
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE


def tile(
    data: Path | str,
    *,
    size: int = DEFAULT_TILE_SIZE,
    gap: int = DEFAULT_TILE_GAP,
    scales: Sequence[float] = (1,),
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> WriteResult:
    """Write a dataset or a split as overlapping square tiles, in DOTA's layout.

    Args:
        data: The directory of a dataset or a split.
        size: The side of a tile, in pixels.
        gap: The overlap of adjacent tiles, in pixels.
        scales: One set of tiles is written for each, with side `size / scale` and no resampling.
        subset: The subsets to write; by default all.
        labels: Chooses among label directories or files, by a substring of the path.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        out: The output directory; by default `tiles/<name>-<size>-<gap>`.
        force: Replace an earlier tiling at `out`.
        on_progress: Called with the count of processed scenes and the total, for each subset.
    """
    root = Path(data)
    directory = Path(out or Path("tiles", f"{root.resolve().name}-{size}-{gap}"))
    with write_output(directory, "tiling", force, [root]) as (staging, manifest):
        subsets, provenance = read_subsets(root, subset, labels, class_field=class_field, crs=crs)
        refuse_excluded_blocks(subsets.values(), root)
        losses = describe_lost_areas(subsets)
        tiles = {name: tile_dataset(d, size, gap, scales) for name, d in subsets.items()}
        for name, scenes in subsets.items():
            subdirectory = staging if name == DEFAULT_SUBSET else staging / name
            subsets[name] = tiles[name].dataset
            write_dota(subsets[name], subdirectory / "labelTxt")
            write_dota_metadata(subsets[name], subdirectory)
            image_directories = [subdirectory / "images"] * len(subsets[name].names)
            write_tile_set_images(scenes, tiles[name], image_directories, on_progress)
        losses += write_origins(subsets, staging)
        manifest.update(provenance, size=size, gap=gap, scales=list(scales))
    return summarize_output(directory, subsets, losses)
