"""Label sources: the directories of per-image label files, and the one-file documents."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from spwood_data.formats.layer_fields import VAGUE_CLASS_FIELD, find_class_fields
from spwood_data.formats.layer_io import LAYER_SUFFIXES, has_geojson_header, read_table_header
from spwood_data.formats.registry import DOTA, LAYER, YOLO, FormatSpec, detect_format
from spwood_data.formats.signatures import has_only_dota_header
from spwood_data.loading.directory_names import is_label_directory, parse_subset_name
from spwood_data.storage.file_tree import Directories, FileEntry
from spwood_data.storage.files import normalize_image_name

_LABEL_SUFFIXES = (".txt", ".xml", ".json")
_METADATA_STEM = re.compile(r"classes|background|(un)?labelled|readme.*|licen[sc]e|notes?|spwood")
# Horizontal boxes, and the DOTA rows that Ultralytics' downloads keep beside their conversion.
_SECONDARY = re.compile(r"hbb|task2|reclabel|horizontal|labels/(train|val)_original/")
_DOTA_VERSION = re.compile(r"(?:labeltxt|dota)[\W_]*v?(\d+\.\d+)")


@dataclass(eq=False)
class LabelSource:
    format: FormatSpec
    files: list[FileEntry]  # of one directory; a single one for a document

    @property
    def path(self) -> Path:
        return self.files[0].path if self.format.is_single_file else self.files[0].parent

    @property
    def directories(self) -> Directories:
        return self.files[0].directories

    @property
    def relative_path(self) -> str:
        """The path in lower case, with `*` and the suffix instead of per-image file names."""
        name = self.files[0].file_name if self.format.is_single_file else f"*{self.format.suffix}"
        return "/".join([*self.directories, name]).lower()

    @property
    def variant_rank(self) -> tuple[bool, float]:
        """The sort key of a release's variants: oriented before horizontal, then by version."""
        version = _DOTA_VERSION.search(self.relative_path)
        return bool(_SECONDARY.search(self.relative_path)), float(version[1]) if version else 0

    @property
    def is_in_dota_directory(self) -> bool:
        return any(name.lower().startswith(("labeltxt", "annfiles")) for name in self.directories)


def find_label_sources(
    files: Iterable[FileEntry],
    image_stems: Collection[str],
    labels: str | None = None,
    class_field: str | None = None,
) -> tuple[list[LabelSource], list[FileEntry]]:
    """Return the label sources among `files`, layers last, and the files that belong to none.

    `labels` and `class_field` can name a CSV table of coordinates that has no clear class column.
    """
    groups: dict[tuple[Path, str], list[FileEntry]] = defaultdict(list)
    layers = []
    for file in files:
        if file.suffix in LAYER_SUFFIXES or (
            file.suffix == ".json" and has_geojson_header(file.path)
        ):
            layers.append(LabelSource(LAYER, [file]))
        else:
            groups[file.parent, file.suffix].append(file)
    candidates = (group for (_, suffix), group in groups.items() if suffix in _LABEL_SUFFIXES)
    sources = [s for group in candidates for s in _find_sources_in_group(group, image_stems)]
    sources += layers
    has_sources = bool(sources)
    for file in (f for (_, suffix), group in groups.items() if suffix == ".csv" for f in group):
        header = [name.casefold() for name in read_table_header(file.path)]
        is_named = (labels or "").endswith(file.file_name) or (
            class_field or "\n"
        ).casefold() in header
        is_only_choice = not has_sources and any(map(VAGUE_CLASS_FIELD.fullmatch, header))
        if header and (find_class_fields(header) or is_named or is_only_choice):
            sources.append(LabelSource(LAYER, [file]))
    used = {id(file) for source in sources for file in source.files}
    return sources, [file for group in groups.values() for file in group if id(file) not in used]


def match_label_sources(sources: Sequence[LabelSource], labels: str) -> list[LabelSource]:
    """Return the sources whose path holds `labels`: as whole components, or else as any part."""
    pattern = PurePosixPath(labels.replace("\\", "/")).as_posix().lower()
    if pattern == ".":
        return [source for source in sources if not source.directories]
    for text in (f"/{pattern}/", pattern):
        if matches := [source for source in sources if text in f"/{source.relative_path}/"]:
            return matches
    return [source for source in sources if pattern == source.format.name.lower()]


def _find_sources_in_group(
    files: list[FileEntry], image_stems: Collection[str]
) -> list[LabelSource]:
    """Classify files with one directory and suffix. Those named after an image share a format."""
    documents, members, undetected = [], [], []
    per_image_format = None
    in_label_directory = any(map(is_label_directory, files[0].directories))
    if not in_label_directory and all(has_only_dota_header(file.path) for file in files):
        return []  # as in the `meta` directories of DOTA's download
    has_only_labels = in_label_directory and not image_stems
    for file in files:
        has_image = file.stem in image_stems or normalize_image_name(file.stem) in image_stems
        is_expected = has_image or (has_only_labels and not _is_metadata_stem(file.stem))
        if per_image_format and is_expected:
            members.append(file)
        elif not has_image and _METADATA_STEM.fullmatch(file.stem.lower()):
            continue
        elif not (detected := detect_format(file.path)):
            is_empty = in_label_directory and not file.path.stat().st_size
            if is_expected or (is_empty and not _is_metadata_stem(file.stem)):
                undetected.append(file)
        elif detected.is_single_file:
            documents.append(LabelSource(detected, [file]))
        else:
            per_image_format = per_image_format or detected
            members.append(file)
    # Text named after an image is read as rows, so that a damaged file is reported, not skipped.
    per_image_format = per_image_format or (DOTA if files[0].suffix == ".txt" else None)
    if not per_image_format or not (members or undetected):
        return documents
    source = LabelSource(per_image_format, sorted([*members, *undetected]))
    if source.format is YOLO and source.is_in_dota_directory:
        source.format = DOTA  # whose reader reports a YOLO row as an error
    return [*documents, source]


def _is_metadata_stem(stem: str) -> bool:
    if stem.isdecimal():
        return False
    return bool(_METADATA_STEM.fullmatch(stem.lower()) or parse_subset_name(stem, exact=True))
