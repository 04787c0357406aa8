"""Finding a backbone in timm's registry, and its pretrained weights on the Hugging Face Hub."""

import difflib
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_train.config.import_paths import IMPORTS_VARIABLE, import_listed_modules
from spwood_train.config.schema import RESNETS
from spwood_train.runtime.hub import fetch_snapshot

WEIGHTS_FILE = "model.safetensors"


def get_timm_name(backbone: str) -> str:
    """Return the registered timm name in `model.backbone`, without importing the module it names.

    Raises:
        SpwoodError: timm has no such model or pretrained tag.
    """
    import timm

    import_listed_modules()
    module, _, name = backbone.rpartition(":")
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        matches = [] if module else difflib.get_close_matches(architecture, timm.list_models(), 1)
        raise SpwoodError(
            f"model.backbone={backbone} is not registered with timm. "
            + (f"Did you mean {matches[0]}? " if matches else "")
            + "If it is your own model, decorate it with timm.models.register_model, and import "
            f"its module first or set the environment variable {IMPORTS_VARIABLE}="
            f"{module or '<module>'}. "
            "Loading a run never imports the code that it names."
        )
    if tag and name not in (names := timm.list_models(f"{architecture}.*", include_tags=True)):
        choices = ", ".join(names or [architecture])
        raise SpwoodError(f"model.backbone={name} has an unknown tag. Choose from {choices}.")
    return name


def find_repository(backbone: str) -> str | None:
    """Return the Hub repository of a backbone's pretrained weights, if it has one."""
    if backbone in RESNETS:
        return f"timm/{backbone}.tv_in1k"
    import timm

    return getattr(timm.get_pretrained_cfg(get_timm_name(backbone)), "hf_hub_id", None)


def download_weights(backbone: str) -> Path | None:
    """Return the path of a backbone's pretrained weights, or None if it has none on the Hub.

    They are downloaded unless they are cached. The parent directory's name is their revision.
    """
    if not (repository := find_repository(backbone)):
        return None
    try:
        return fetch_snapshot(repository, [WEIGHTS_FILE]) / WEIGHTS_FILE
    except ConnectionError as error:
        raise SpwoodError(
            f"Cannot download the pretrained {backbone} ({error}). Download {WEIGHTS_FILE} "
            f"from huggingface.co/{repository} and pass its path as `weights`."
        ) from error
