"""A dataset's inventory of images, labels and unused files, and the selection of its subsets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.formats.builder import ParseResult, ValidationIssue
from spwood_data.formatting import format_list
from spwood_data.loading.directory_names import HELD_OUT_SUBSETS, SUBSET_ORDER, UNASSIGNED_SUBSET
from spwood_data.loading.label_sources import LabelSource
from spwood_data.loading.pairing import ImageEntry
from spwood_data.structures.dataset import DEFAULT_SUBSET


@dataclass
class Inventory:
    """The files of a dataset: its images with their labels and subsets, and the unused rest."""

    root: Path
    labels: str | None  # the parameter that chose among the label sources
    images: list[ImageEntry] = field(default_factory=list)
    documents: dict[LabelSource, ParseResult] = field(default_factory=dict)  # named by reference
    errors: list[ValidationIssue] = field(default_factory=list)  # that concern the whole dataset
    subset_errors: dict[str, list[ValidationIssue]] = field(default_factory=dict)
    unmatched_subsets: set[str] = field(default_factory=set)  # labeled, but not by `labels`
    unused: dict[Path, str] = field(default_factory=dict)  # files and directories, with the reason
    has_layers: bool = False  # some chosen label source is a GIS layer

    @property
    def subset_names(self) -> list[str]:
        names = {image.subset for image in self.images} | {*self.subset_errors}
        names |= self.unmatched_subsets
        names |= {"trainval" for image in self.images if image.is_in_trainval}
        return [name for name in SUBSET_ORDER if name in names]

    def get_images(self, subsets: Sequence[str]) -> list[ImageEntry]:
        trainval = "trainval" in subsets
        return [i for i in self.images if i.subset in subsets or (trainval and i.is_in_trainval)]

    def list_distinct_subsets(self) -> list[str]:
        """Return each subset once: without `trainval` if it repeats `train` and `val`."""
        names = self.subset_names
        has_trainval = any(image.subset == "trainval" for image in self.images)
        is_distinct = has_trainval and not {"train", "val"} <= {*names}
        return [name for name in names if name != "trainval" or is_distinct]

    def list_held_out_subsets(self) -> list[str]:
        """Return the labeled subsets that can be scored against, best first."""
        labeled = {image.subset for image in self.images if image.labels}
        return [name for name in HELD_OUT_SUBSETS if name in labeled]

    def select_subsets(self, subset: Sequence[str] | str | None) -> list[str]:
        """Return the subsets named in `subset`; by default, the one to train on."""
        names = self.subset_names
        if subset:
            selected = list(dict.fromkeys(subset.split(",") if isinstance(subset, str) else subset))
        elif issue := self.describe_unassigned_images():
            raise SpwoodError(str(issue))
        else:
            selected = [n for n in ("train", "trainval", DEFAULT_SUBSET) if n in names][:1] or names
            if len(selected) > 1:
                raise SpwoodError(
                    f"{self.root} has no train subset. Choose {self._describe_choice()}."
                )
        for name in selected:
            if name not in names:
                raise SpwoodError(
                    f"{self.root} has no subset '{name}'. It has: {', '.join(names)}."
                )
            if name in self.unmatched_subsets:
                raise SpwoodError(
                    f'{name} has no label directory or file that matches `labels="{self.labels}"`.'
                )
        return selected

    def describe_unassigned_images(self) -> ValidationIssue | None:
        """Return the error for images that belong to no subset, if there are any."""
        if not (images := self.get_images([UNASSIGNED_SUBSET])):
            return None
        paths = [image.path or image.labels[0].path for image in images]
        is_divided = DEFAULT_SUBSET not in self.subset_names
        remedy = "train/ or val/, or add them to a subset's list" if is_divided else "images/"
        return ValidationIssue(
            f"{format_list(paths)} would be left out, being outside "
            f"{'every subset' if is_divided else 'the image directory'}. Move them into {remedy}; "
            f"move those that are not data out of the dataset; or choose {self._describe_choice()}."
        )

    def _describe_choice(self) -> str:
        names = ", ".join(self.subset_names)
        return f"from {names} with `subset` (to train, make a split that way with spwood split)"
