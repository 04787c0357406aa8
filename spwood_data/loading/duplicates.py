"""Finding the same scene under two names: equal pixels, or tiles of one scene."""

import contextlib
import filecmp
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ValidationIssue
from spwood_data.images.fingerprints import compute_pixel_digest
from spwood_data.loading.directory_names import (
    HELD_OUT_SUBSETS,
    UNASSIGNED_SUBSET,
    is_preview_directory,
)
from spwood_data.loading.ground_overlap import find_ground_overlaps
from spwood_data.loading.pairing import ImageEntry
from spwood_data.tiling.tile_names import parse_tile_name

_SAMPLE_BYTES = 4096
_ORIGINAL_RANKS = {"val": 0, UNASSIGNED_SUBSET: 2}  # of equal files, the lowest is the original


def merge_redundant_images(images: Sequence[ImageEntry]) -> dict[Path, str]:
    """Find the files that repeat an image under its name, as in HRSC2016's and SSDD's downloads.

    A preview or a tile is redundant. So is a copy outside every subset or within one held-out
    subset, whose labels are moved to the image that it repeats.

    Returns:
        The reason why each redundant file is not used.
    """
    by_stem: dict[str, list[tuple[Path, ImageEntry]]] = defaultdict(list)
    for image in images:
        if image.path:
            by_stem[image.stem].append((image.path, image))
    labeled_directories = {image.directories for image in images if image.labels}
    reasons = _exclude_redundant_tiles(by_stem)
    for group in (group for group in by_stem.values() if group[1:]):
        is_labeled = any(image.labels for _, image in group)
        # By sample, so that only likely copies are compared.
        originals: dict[object, list[tuple[Path, ImageEntry]]] = defaultdict(list)
        for path, image in sorted(group, key=lambda item: _ORIGINAL_RANKS.get(item[1].subset, 1)):
            is_preview = any(map(is_preview_directory, image.directories[-1:]))
            if is_preview and is_labeled and image.directories not in labeled_directories:
                reasons[path] = "a preview of a labelled image"
            if path in reasons or not path.is_file():
                continue
            candidates = originals[_read_sample(path, path.stat().st_size)]
            for other_path, other in candidates:
                if _may_repeat(image, other) and filecmp.cmp(path, other_path, shallow=False):
                    other.is_in_trainval |= image.is_in_trainval
                    other.labels += image.labels
                    reasons[path] = f"a copy of {other_path}"
                    break
            else:
                candidates.append((path, image))
    return reasons


def digest_copied_images(paths: Sequence[Path | None]) -> dict[Path, bytes | None]:
    """Return the pixel digests of files that may be byte copies of another, decoding no others."""
    sizes = {path: path.stat().st_size for path in paths if path and path.is_file()}
    size_counts = Counter(sizes.values())
    samples = {path: _read_sample(path, n) for path, n in sizes.items() if size_counts[n] > 1}
    sample_counts, digests = Counter(samples.values()), {}
    for path, sample in samples.items():
        if sample_counts[sample] > 1:
            with contextlib.suppress(SpwoodError):  # reported by the command that needs its pixels
                digests[path] = compute_pixel_digest(path)
    return digests


def find_shared_scenes(
    groups: Sequence[Sequence[ImageEntry]], digests: Mapping[Path, bytes | None]
) -> Iterator[ValidationIssue]:
    """Yield an error for each image whose scene is also in an earlier group, or overlaps one.

    Args:
        groups: Sets of images that must be disjoint, such as train and val.
        digests: Pixel digests by path; None for a blank image, which any scene may contain.
    """
    scene_names = _list_identifying_scene_names(groups)
    reported: set[Path | None] = set()
    first_uses: dict[object, tuple[int, ImageEntry]] = {}
    for group_index, images in enumerate(groups):
        for image in images:
            scene = parse_tile_name(image.stem).scene
            keys = [scene in scene_names and scene, image.path and digests.get(image.path)]
            for key in filter(None, keys):
                other_index, other = first_uses.setdefault(key, (group_index, image))
                if other_index != group_index:
                    message = (
                        f"'{image.stem}' of {image.subset} is the same scene as '{other.stem}' of "
                        f"{other.subset}. Remove it from one of them."
                    )
                    reported.update((image.path, other.path))
                    yield ValidationIssue(message, image.path)
                    break
    yield from (issue for issue in find_ground_overlaps(groups) if issue.file not in reported)


def _may_repeat(image: ImageEntry, original: ImageEntry) -> bool:
    """Return whether `image` would be a harmless copy of `original`, rather than a leak."""
    if image.subset == original.subset:
        return image.subset in HELD_OUT_SUBSETS
    # HRSC2016's Train/ holds all of trainval, which its lists then divide.
    is_listed_val = image.is_in_trainval and (image.subset, original.subset) == ("train", "val")
    return is_listed_val or image.subset == UNASSIGNED_SUBSET


def _exclude_redundant_tiles(
    by_stem: Mapping[str, Sequence[tuple[Path, ImageEntry]]],
) -> dict[Path, str]:
    """Find tiles whose scene is there too: skip mmrotate's `split_ss/`, and unassign others."""
    reasons = {}
    for path, image in (item for stem in by_stem if "__" in stem for item in by_stem[stem]):
        scenes = [scene for _, scene in by_stem.get(parse_tile_name(image.stem).scene, ())]
        if image in scenes or not any(scene.labels or not image.labels for scene in scenes):
            continue
        if any(name.startswith("split") for name in image.directories):
            reasons[path] = "a tile of an image that is read whole"
        elif any(s.subset == image.subset and s.directories != image.directories for s in scenes):
            image.subset = UNASSIGNED_SUBSET
    return reasons


def _list_identifying_scene_names(groups: Sequence[Sequence[ImageEntry]]) -> set[str]:
    """Return the scene names of tiles and of labels without pixels.

    Subsets often number their images from 1. So where several groups have a file of one name,
    even a tile's, its pixels decide instead.
    """
    file_counts = Counter(n for group in groups for n in {i.path.name for i in group if i.path})
    names, repeated = set(), set()
    for image in (image for group in groups for image in group):
        scene = parse_tile_name(image.stem).scene
        if image.path and file_counts[image.path.name] > 1:
            repeated.add(scene)
        elif scene != image.stem or not image.path:
            names.add(scene)
    return names - repeated


def _read_sample(path: Path, size: int) -> tuple[int, bytes]:
    with path.open("rb") as file:
        file.seek(max(0, size - _SAMPLE_BYTES) // 2)
        return size, file.read(_SAMPLE_BYTES)
