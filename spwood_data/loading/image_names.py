"""Unique image names: the file's stem, prefixed with directories only where stems repeat."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.images.image_files import IMAGE_SUFFIXES
from spwood_data.loading.directory_names import compute_group_key
from spwood_data.loading.pairing import ImageEntry
from spwood_data.storage.file_tree import FileEntry, describe_name_collision, scan_file_tree

type ImageLocation = FileEntry | ImageEntry


def assign_image_names(images: Sequence[ImageLocation]) -> list[str]:
    """Return the shortest unique name of each image, such as `a` or `day1_DJI_0001`."""
    names = [image.stem for image in images]
    for level in (1, 2, None):
        counts = Counter(names)
        repeated = [index for index, name in enumerate(names) if counts[name] > 1]
        if repeated and level is None:
            first, second, *_ = (images[i] for i in repeated if names[i] == names[repeated[0]])
            raise _create_collision_error(first, second)
        for index in repeated:
            names[index] = _list_candidate_names(images[index])[level or 0]
    return names


def find_images(directory: Path) -> dict[str, Path]:
    """Return every image below `directory`, by its unique name."""
    files = [file for file in scan_file_tree(directory).files if file.suffix in IMAGE_SUFFIXES]
    for file in files:
        file.check_name()
    return dict(zip(assign_image_names(files), (file.path for file in files), strict=True))


def find_images_by_stem(stems: Collection[str], directories: Sequence[Path]) -> dict[str, Path]:
    """Return the files that have these stems. A file directly inside one of `directories` wins."""
    direct_parents = set(directories)
    direct: dict[str, dict[Path, FileEntry]] = defaultdict(dict)
    nested: dict[str, dict[Path, FileEntry]] = defaultdict(dict)
    for directory in filter(Path.is_dir, directories):
        for file in scan_file_tree(directory).files:
            if file.suffix in IMAGE_SUFFIXES and file.stem in stems:
                (direct if file.parent in direct_parents else nested)[file.stem][file.path] = file
    matches = nested | direct
    for files in matches.values():
        if len(files) > 1:
            raise _create_collision_error(*list(files.values())[:2])
    return {stem: next(iter(files)) for stem, files in matches.items()}


def _list_candidate_names(image: ImageLocation) -> list[str]:
    """Return the stem; it with the directories that name a group; it with all directories."""
    groups = [name for name in image.directories if compute_group_key((name,))]
    return ["_".join([*prefix, image.stem]) for prefix in ((), groups, image.directories)]


def _create_collision_error(first: ImageLocation, second: ImageLocation) -> SpwoodError:
    first_path, second_path = first.path or first.stem, second.path or second.stem
    return SpwoodError(describe_name_collision(first_path, second_path, first.stem))
