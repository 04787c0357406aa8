"""Starting a run from the weights of an earlier one, with more labels or other classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from spwood_data.concurrency import map_in_threads
from spwood_data.errors import SpwoodError
from spwood_data.images.fingerprints import compute_image_fingerprint, match_fingerprints
from spwood_data.storage.manifest import resolve_stored_path, to_stored_path
from spwood_data.structures.class_names import compute_class_key
from spwood_train.checkpoint.run_directory import WEIGHTS_FILE, Run
from spwood_train.config.loader import apply_overrides, flatten_config
from spwood_train.config.schema import Config
from spwood_train.modeling.detector import Detector

LENGTH_DIVISOR = 3  # the length of a run from scratch over that of one from a parent
# By this fraction of the run, the teacher is still the parent, and the speed of a step is known.
_FIRST_MINING_ROUND = 0.01
_ADJUSTABLE_KEYS = ("model.frozen_stages", "model.min_probability")  # no weight depends on them
# The last rows of these layers are the classes.
_CLASS_LAYERS = ("class_tower.output.", "refiner.output.", "fine_head.output.")


@dataclass(frozen=True)
class ParentRun:
    """A finished run from which a new one starts."""

    run: Run

    @classmethod
    def open(cls, directory: Path | str) -> Self:
        run = Run.open(directory)
        if not run.is_finished:
            raise SpwoodError(
                f"`init` needs a finished run, and {run.folder} is not. Continue it first: "
                f"spwood train --resume --out {run.folder}"
            )
        return cls(run)

    def inherit_config(self, classes: Sequence[str]) -> Config:
        """Return the parent's settings, with the default schedule for continuing on `classes`.

        It is a third as long as that of a run from scratch, and the parent labels at once.
        """
        config, manifest = self.run.config, self.run.manifest
        steps, minutes = config.schedule.steps, config.schedule.minutes
        if "init" not in manifest:
            steps = steps and math.ceil(steps / LENGTH_DIVISOR)
            minutes = minutes and minutes / LENGTH_DIVISOR
        has_new_class = len(self._match_classes(classes)) < len(classes)
        rounds = [_FIRST_MINING_ROUND, 0.5] if has_new_class else [_FIRST_MINING_ROUND]
        teacher = {"mine_at": rounds if config.teacher.mine_at else [], "ema_start": 0}
        keys = {*map(compute_class_key, classes)}
        names = [n for n in config.data.round_classes or () if compute_class_key(n) in keys]
        overrides = {
            "data": {"round_classes": None if has_new_class else names, "holdout": 0},
            "teacher": teacher if has_new_class else teacher | {"burn_in": 0},
            "schedule": {"steps": steps, "minutes": minutes, "validations": 0},
        }
        return apply_overrides(config, overrides)

    def check_config(self, config: Config) -> None:
        """Raise if the parent's weights do not suit `config`."""
        if config.data.holdout != 0:
            raise SpwoodError(
                f"With `init`, data.holdout must be 0: {self.run.folder} may have learned the "
                "labels that would be held out. Omit one of the two."
            )
        parent = self.run.config
        inherited = flatten_config(parent.model, "model.")
        values = flatten_config(config.model, "model.")
        changed = [k for k in values if values[k] != inherited[k] and k not in _ADJUSTABLE_KEYS]
        if config.data.channel_count != parent.data.channel_count:
            changed.append("the number of `bands`")
        if changed:
            raise SpwoodError(
                f"With `init`, {changed[0]} must stay that of {self.run.folder}, whose weights "
                "depend on it. Omit one of the two."
            )

    def load_weights(self, model: Detector, classes: Sequence[str]) -> None:
        """Copy the parent's teacher into `model`. A new class keeps its initial weights."""
        tensors, _ = self.run.load_tensors(WEIGHTS_FILE)
        parent_count, matches = len(self.run.manifest["classes"]), self._match_classes(classes)
        for key, initial in model.state_dict().items():
            if key.startswith(_CLASS_LAYERS):
                offset, rows = len(initial) - len(classes), initial.clone()
                rows[:offset] = tensors[key][:offset]
                for index, parent_index in matches.items():
                    rows[offset + index] = tensors[key][parent_index - parent_count]
                tensors[key] = rows
        model.load_state_dict(tensors)

    def record_in(self, run: Run) -> Run:
        """Return the new `run` with its parent, whose training images count as its own."""
        parent, manifest = self.run, dict(run.manifest)
        stored: dict[str, str] = parent.manifest["trained_on"]
        paths = {name: resolve_stored_path(parent.folder, path) for name, path in stored.items()}
        seen = parent.manifest.get("fingerprints")
        if seen is None:  # 0.3.0 stored none
            seen = map_in_threads(
                compute_image_fingerprint, [*filter(Path.is_file, paths.values())]
            )
        if "held_out_blocks" in manifest:
            manifest["held_out_blocks"] = self._select_unseen_blocks(run, seen)
        inherited = {name: to_stored_path(path, run.folder) for name, path in paths.items()}
        manifest["init"] = to_stored_path(parent.folder, run.folder)
        manifest["trained_on"] = inherited | manifest["trained_on"]
        manifest["fingerprints"] = [*dict.fromkeys([*manifest["fingerprints"], *seen])]
        return replace(run, manifest=manifest)

    def _match_classes(self, classes: Sequence[str]) -> dict[int, int]:
        """Return the parent's class index by index in `classes`, for the classes that it knows."""
        known = {compute_class_key(n): i for i, n in enumerate(self.run.manifest["classes"])}
        keys = enumerate(map(compute_class_key, classes))
        return {index: known[key] for index, key in keys if key in known}

    def _select_unseen_blocks(self, run: Run, seen: Sequence[str]) -> dict[str, list[list[int]]]:
        """Return the held-out blocks of `run`, without those that the parent trained on."""
        matches = match_fingerprints(run.manifest["fingerprints"], seen)
        match_by_name = dict(zip(run.manifest["trained_on"], matches, strict=True))
        parent_blocks, unseen = self.run.manifest.get("held_out_blocks", {}), {}
        for name, blocks in run.manifest["held_out_blocks"].items():
            is_new = match_by_name[name] is None
            if kept := [b for b in blocks if is_new or b in parent_blocks.get(name, ())]:
                unseen[name] = kept
        return unseen
