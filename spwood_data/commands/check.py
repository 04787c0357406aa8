"""`check`: list the validation issues of a dataset, by file and line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from spwood_data.concurrency import ProgressCallback, map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ValidationIssue
from spwood_data.images.fingerprints import compute_pixel_digest
from spwood_data.loading.duplicates import find_shared_scenes
from spwood_data.loading.inventory_builder import build_inventory
from spwood_data.loading.parsing import parse_subsets
from spwood_data.loading.reader import is_split, list_requested_subsets, parse_dataset
from spwood_data.loading.validation import find_label_warnings, read_image_sizes, validate_labels


@dataclass(frozen=True)
class CheckResult:
    image_count: int
    object_count: int
    issues: list[ValidationIssue]
    unused: dict[Path, str]  # files and directories that are skipped on purpose, with the reason

    @property
    def error_count(self) -> int:
        return sum(issue.is_error for issue in self.issues)


def check(
    data: Path | str = ".",
    *,
    subset: Sequence[str] | None = None,
    labels: str | None = None,
    class_field: str | None = None,
    crs: str | None = None,
    on_progress: ProgressCallback | None = None,
) -> CheckResult:
    """Read every label and decode every image.

    Args:
        data: The directory of a dataset or a split.
        subset: The subsets to check; by default all.
        labels: Chooses among label directories or files, by a substring of the path.
        class_field: The field of a GIS layer that holds the class.
        crs: The CRS of a GIS layer that states none, such as a CSV table.
        on_progress: Called with the count of decoded images and the total.
    """
    root = Path(data)
    issues: list[ValidationIssue] = []
    if is_split(root):
        results = [parse_dataset(root, subset, labels, class_field=class_field, crs=crs)]
        image_groups, unused = [], {}
    else:
        inventory = build_inventory(root, labels, class_field=class_field, crs=crs)
        names, issues = list_requested_subsets(inventory, subset)
        results = [parse_subsets(inventory, [name]) for name in names]
        image_groups, unused = [inventory.get_images([name]) for name in names], inventory.unused
    for result in results:
        sizes, unreadable = read_image_sizes(result.dataset.paths)
        issues += [*result.issues, *unreadable, *validate_labels(result, sizes)]
        issues += find_label_warnings(result, sizes)

    paths = [path for result in results for path in result.dataset.paths if path]
    decoded = dict(zip(paths, map_in_threads(_decode_image, paths, on_progress), strict=True))
    issues += [value for value in decoded.values() if isinstance(value, ValidationIssue)]
    digests = {path: value for path, value in decoded.items() if isinstance(value, bytes)}
    issues += find_shared_scenes(image_groups, digests)
    return CheckResult(
        sum(len(result.dataset.names) for result in results),
        sum(len(result.dataset.objects) for result in results),
        sorted(dict.fromkeys(issues), key=_get_sort_key),
        unused,
    )


def _decode_image(path: Path) -> bytes | ValidationIssue | None:
    try:
        return compute_pixel_digest(path)
    except (SpwoodError, OSError) as error:
        return ValidationIssue(str(error))


def _get_sort_key(issue: ValidationIssue) -> tuple[str, int]:
    return str(issue.file or issue.message), int(issue.location.rpartition(" ")[2] or 0)
