"""The arguments that determine a run, and their resolution into a dataset and a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.formats.suggestion_record import SUGGESTIONS_TYPE
from spwood_data.loading.layer_options import get_layer_options, resolve_labels
from spwood_data.loading.reader import BoxTypeName, is_split, read_dataset, read_training_dataset
from spwood_data.storage.manifest import Manifest, read_output_type
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.fine_tuning import ParentRun
from spwood_train.checkpoint.run_description import describe_settings
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE, Run
from spwood_train.commands.config_resolution import resolve_config
from spwood_train.config.extensions import Extensions, describe_objects, load_extensions
from spwood_train.config.loader import load_preset, override_setting
from spwood_train.config.schema import Config, Preset
from spwood_train.losses.extra import ExtraLoss
from spwood_train.pseudo_labels.filters import PseudoLabelFilter

_SOURCE_KEYS = ("labels", "class_field", "crs")  # a split has already applied them to its source
_INPUT_KEYS = ("value_range", "bands", "resolution")  # no preset holds a run's own


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """The arguments of `train` on which the trained weights depend.

    In each method, `run` is the run that is resumed, or None for a new one.
    """

    preset: Preset | None = None
    config: Path | str | None = None
    settings: Sequence[str] = ()
    steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    object_size: float | None = None
    validations: int | None = None
    weights: Path | str | None = None
    pseudo_label_filter: PseudoLabelFilter | None = None
    extra_loss: ExtraLoss | None = None
    init: Path | str | None = None
    bands: Sequence[int] | None = None
    complete_labels: bool = False
    labels: str | None = None
    class_field: str | None = None
    crs: str | None = None
    kind: BoxTypeName | None = None

    def resolve_options(self, data: Path, run: Run | None) -> Manifest:
        """Return the arguments that a manifest stores, taking unset ones from `run`."""
        options: Manifest = {
            "preset": self.preset,
            "labels": resolve_labels(data, self.labels),
            "kind": self.kind,
            "complete_labels": bool(self.complete_labels),
            "weights": str(self.weights) if self.weights else None,
            **get_layer_options(vars(self)),
        }
        if parent := self.open_parent(run):
            options["preset"] = parent.run.manifest["preset"]
        if run:
            self._check_weights_are_loaded(run)
            for key in {*options, *get_layer_options(run.manifest)}:
                if not (options.get(key) or (key in _SOURCE_KEYS and is_split(data))):
                    options[key] = run.manifest.get(key)
        return options | {"preset": options["preset"] or "small"}

    def resolve_config(self, dataset: Dataset, run: Run | None) -> Config:
        """Return the config, in which the settings that are inferred from the data are unset."""
        named = {
            "seed": self.seed,
            "data.object_size": self.object_size,
            "schedule.validations": self.validations,
            "data.bands": self.bands,
        }
        arguments: dict[str, Any] = {k: value for k, value in named.items() if value is not None}
        arguments |= describe_objects(self.pseudo_label_filter, self.extra_loss)
        if self.steps is not None or self.minutes is not None:
            arguments |= {"schedule.steps": self.steps, "schedule.minutes": self.minutes}
        parent = None if run else self.open_parent(None)
        # The run's own preset may have changed since it started.
        if run and (self.preset in (None, run.manifest["preset"]) or "init" in run.manifest):
            base = run.config
        elif parent:
            base = parent.inherit_config(dataset.classes)
        else:
            base = load_preset(self.preset or "small")
        file = Path(self.config) if self.config else None
        config = resolve_config(base, file, self.settings, arguments, None if run else dataset)
        if parent:
            parent.check_config(config)
        for key in _INPUT_KEYS:
            if run and getattr(config.data, key) is None:
                config = override_setting(config, f"data.{key}", getattr(run.config.data, key))
        return config

    def open_parent(self, run: Run | None) -> ParentRun | None:
        """Return the run whose weights the student starts from, unless it has a checkpoint."""
        if run:
            directory = run.resolve_path("init") if "init" in run.manifest else None
            if self.init and Path(self.init).resolve() != directory:
                raise SpwoodError(
                    f'{run.folder} did not start from `init="{self.init}"`. Omit `resume=True` to '
                    "start a new run from it."
                )
            return ParentRun.open(directory) if directory and not run.is_started else None
        if not self.init:
            return None
        parent = ParentRun.open(self.init)
        if self.weights or self.preset not in (None, parent.run.manifest["preset"]):
            raise SpwoodError(
                f"`{'weights' if self.weights else 'preset'}` has no effect with `init`, because "
                f"the weights and the settings come from {self.init}. Omit one of the two."
            )
        return parent

    def describe_settings(self, config: Config) -> dict[str, Any]:
        """Return what is equal for equal runs on the same data, given `resolve_config`'s result."""
        initial_weights = Path(self.init, WEIGHTS_FILE) if self.init else self.weights
        source_hashes = self.load_extensions(config).source_hashes
        return describe_settings(config, weights=initial_weights) | source_hashes

    def load_extensions(self, config: Config) -> Extensions:
        """Return the user's own filter and loss term, given `resolve_config`'s result."""
        return load_extensions(config, self.pseudo_label_filter, self.extra_loss)

    def _check_weights_are_loaded(self, run: Run) -> None:
        weights, recorded = self.weights, run.manifest["weights"]
        is_same_file = weights and recorded and Path(weights).resolve() == Path(recorded).resolve()
        if weights and run.is_started and not is_same_file:
            raise SpwoodError(
                f'`weights="{weights}"` has no effect with `resume=True`, because {run.folder} '
                "continues from its checkpoint. Omit `weights`, or start a new run."
            )


def read_training_data(path: Path, options: Manifest, run: Run | None) -> Dataset:
    """Read a split or a dataset as `TrainingRequest.resolve_options` specifies."""
    # A resumed run is compared with its recorded hash instead of being validated again.
    read = read_dataset if run else read_training_dataset
    layer_options = get_layer_options(options)
    dataset = read(path, labels=options["labels"], kind=options["kind"], **layer_options)
    if options["complete_labels"]:
        if read_output_type(path) == SUGGESTIONS_TYPE:
            raise SpwoodError(
                f"`complete_labels=True` would declare an image complete after one answer in "
                f"{path}. Omit it: the images that were declared complete before stay so."
            )
        return dataset.declare_complete()
    if run and dataset.confirm_labels().compute_digest() == run.manifest["data_hash"]:
        return dataset.confirm_labels()  # 0.3.0 read model-labelled boxes as given
    return dataset
