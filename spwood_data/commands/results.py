"""The result of `convert`, `tile` and `merge`."""

from dataclasses import dataclass
from pathlib import Path

from spwood_data.structures.dataset import Dataset


@dataclass(frozen=True)
class WriteResult:
    folder: Path
    image_count: int
    object_count: int
    information_losses: list[str]  # what the format cannot represent


def summarize_output(
    directory: Path, subsets: dict[str, Dataset], losses: list[str]
) -> WriteResult:
    image_count = sum(len(dataset.names) for dataset in subsets.values())
    object_count = sum(len(dataset.objects) for dataset in subsets.values())
    return WriteResult(directory, image_count, object_count, losses)
