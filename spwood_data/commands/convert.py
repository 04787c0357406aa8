"""`convert`: write a dataset or a split in another format."""

from collections.abc import Sequence
from pathlib import Path

from spwood_data.commands.results import WriteResult, summarize_output
from spwood_data.concurrency import ProgressCallback
from spwood_data.errors import SpwoodError
from spwood_data.formats.conversion import adapt_to_format, copy_subset_images, describe_lost_areas
from spwood_data.formats.origin_table import write_origins
from spwood_data.formats.registry import DATASET_FORMATS
from spwood_data.loading.reader import read_subsets
from spwood_data.sampling.spatial_blocks import refuse_excluded_blocks
from spwood_data.storage.output_directory import write_output
from spwood_data.tiling.tile_labels import tile_dataset
from spwood_data.tiling.tile_writer import write_tile_set_images
from spwood_data.tiling.windows import DEFAULT_TILE_GAP, DEFAULT_TILE_SIZE


def convert(
    data: Path | str,
    to: str,
    *,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    copy_images: bool = True,
    size: int = DEFAULT_TILE_SIZE,
    gap: int = DEFAULT_TILE_GAP,
    scales: Sequence[float] = (1,),
    out: Path | str | None = None,
    force: bool = False,
    on_progress: ProgressCallback | None = None,
) -> WriteResult:
    """Write a dataset or a split in another format.

    Args:
        data: The directory of a dataset or a split.
        to: The target format, a key of `DATASET_FORMATS`.
        subset: The subsets to write; by default all.
        labels: Chooses among label directories or files, by a substring of the path.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        copy_images: Write the images as well as the labels.
        size: As for `tile`. Applies only to "mmrotate", which is tiled; so do `gap` and `scales`.
        out: The output directory; by default `converted/<name>-<to>`.
        force: Replace an earlier conversion at `out`.
        on_progress: Called with the count of written images and the total.
    """
    if not (target := DATASET_FORMATS.get(to)):
        raise SpwoodError(f"`to` must be one of {', '.join(DATASET_FORMATS)}, not '{to}'.")
    if not target.is_tiled and (size, gap, *scales) != (DEFAULT_TILE_SIZE, DEFAULT_TILE_GAP, 1):
        raise SpwoodError(
            f'`size`, `gap` and `scales` have no effect with `to="{to}"`. Use `to="mmrotate"`, or '
            "run spwood tile first."
        )
    root = Path(data)
    directory = Path(out or Path("converted", f"{root.resolve().name}-{to}"))
    with write_output(directory, "conversion", force, [root]) as (staging, manifest):
        subsets, provenance = read_subsets(root, subset, labels, class_field=class_field, crs=crs)
        if not target.needs_georeferencing:  # a layer holds no pixels
            refuse_excluded_blocks(subsets.values(), root)
        subsets, losses = adapt_to_format(subsets, to)
        area_losses = describe_lost_areas(subsets)
        if target.is_tiled:
            for name, scenes in subsets.items():
                tiles = tile_dataset(scenes, size, gap, scales)
                subsets[name] = tiles.dataset
                directories = target.write_dataset({name: tiles.dataset}, staging)
                if copy_images:
                    write_tile_set_images(scenes, tiles, directories[name], on_progress)
        else:
            directories = target.write_dataset(subsets, staging)
            if copy_images:
                copy_subset_images(subsets, directories, on_progress)
        if not target.needs_georeferencing:
            losses += write_origins(subsets, staging) + area_losses
        manifest.update(provenance, to=to, losses=losses)
    return summarize_output(directory, subsets, losses)
