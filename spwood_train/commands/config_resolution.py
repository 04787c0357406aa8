"""Combining a preset with the user's settings, and refusing those that would be ignored."""

import logging
import math
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spwood_data.errors import SpwoodError
from spwood_data.storage.checksums import compute_checksum, read_checksums
from spwood_data.storage.manifest import read_output_type
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.run_directory import CONFIG_FILE, STORED_CONFIG_DEFAULTS
from spwood_train.config import loader
from spwood_train.config.extensions import import_requested_modules
from spwood_train.config.loader import apply_user_settings, flatten_config
from spwood_train.config.schema import Config, Preset
from spwood_train.config.setting_conditions import check_settings_have_effect
from spwood_train.runtime import distributed


def resolve_config(
    base: Config,
    file: Path | None,
    assignments: Sequence[str],
    arguments: dict[str, Any],
    dataset: Dataset | None,
) -> Config:
    """Apply `file`, `assignments` and `arguments` to `base`, each overriding those before.

    Args:
        arguments: Values of named options, by dotted key.
        dataset: The training data, on which every change to `base` must have an effect. None
            skips that check, for a resumed run whose settings are already fixed.
    """
    file_config = apply_user_settings(base, file, ())
    assigned_config = config = apply_user_settings(file_config, None, assignments)
    for key, value in arguments.items():
        config = loader.override_setting(config, key, value)
    for key in _find_changed_keys(file_config, assigned_config):
        if key in _find_changed_keys(assigned_config, config):
            raise SpwoodError(
                f"{key} in `settings` has no effect, because a named option such as `steps` "
                "overrides it. Use only one of them."
            )
    config.validate()
    if dataset is not None:
        recorded_keys = _find_recorded_keys(file) if file else set()
        recorded_keys -= set(_find_changed_keys(file_config, config))
        keys = [key for key in _find_changed_keys(base, config) if key not in recorded_keys]
        check_settings_have_effect(keys, config, dataset)
    import_requested_modules(config, apply_user_settings(Config(), file, assignments))
    accumulation = _divide_batches(config, distributed.get_world_size())
    return loader.override_setting(config, "schedule.accumulation", accumulation)


def _divide_batches(config: Config, process_count: int) -> int:
    """Return the number of batches in a step, of which each process takes an equal number."""
    count, data = config.schedule.accumulation, config.data
    rounded_count = math.ceil(count / process_count) * process_count
    if rounded_count == count:
        return count
    if config.schedule.fixed_batch:
        divisors = " or ".join(str(n) for n in range(1, count + 1) if not count % n)
        raise SpwoodError(
            f"{process_count} processes cannot divide a step of {count * data.labelled_tiles} "
            f"labelled and {count * data.unlabelled_tiles} unlabelled tiles "
            f"(schedule.accumulation={count}). Set the number of processes to {divisors}. For a "
            f'larger global batch, pass `settings=["schedule.accumulation={rounded_count}"]`.'
        )
    if not distributed.get_rank():
        logging.getLogger("spwood").warning(
            f"schedule.accumulation rises from {count} to {rounded_count} batches in a step, so "
            f"that {process_count} processes can divide them."
        )
    return rounded_count


def _find_changed_keys(before: Config, after: Config) -> list[str]:
    previous = flatten_config(before)
    return [key for key, value in flatten_config(after).items() if value != previous[key]]


def _find_recorded_keys(file: Path) -> set[str]:
    """Return the keys that `file` lists only because a run's config.yaml lists every setting."""
    presets = [loader.load_preset(name) for name in typing.get_args(Preset)]
    values, *others = (flatten_config(apply_user_settings(preset, file, ())) for preset in presets)
    if file.name == CONFIG_FILE and read_output_type(file.parent) == "run":
        checksum = (read_checksums(file.parent) or {}).get(CONFIG_FILE)
        if checksum in (None, compute_checksum(file)):
            return set(values)
    unlisted_keys = {key for other in others for key in values if values[key] != other[key]}
    # A partial file leaves keys to the preset. An old config.yaml leaves only the newer ones.
    if unlisted_keys - set(_find_changed_keys(Config(), STORED_CONFIG_DEFAULTS)):
        return set()
    # An edited or copied config.yaml. Its data.scale may have been inferred from data.object_size.
    preset_items = [item for preset in presets for item in flatten_config(preset).items()]
    return {"data.object_size"} | {key for key, value in preset_items if value == values[key]}
