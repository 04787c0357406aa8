"""Importing the user's modules. Only the user's own request triggers it, never a stored run."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from spwood_data.errors import SpwoodError

IMPORTS_VARIABLE = "SPWOOD_IMPORT"


def import_user_module(name: str, requested_by: str) -> ModuleType:
    """Import a module that is installed or in the working directory.

    Args:
        name: The dotted name of the module.
        requested_by: The setting that names it, for the error message.
    """
    sys.path.append(directory := str(Path.cwd()))  # last, so that it shadows no installed package
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise SpwoodError(
            f"Cannot import {requested_by}: {error}. Install it, or put its file in the working "
            "directory or on PYTHONPATH."
        ) from error
    finally:
        del sys.path[max(index for index, entry in enumerate(sys.path) if entry == directory)]


def import_listed_modules() -> list[str]:
    """Import the comma-separated modules in `SPWOOD_IMPORT`, and return their names."""
    names = os.environ.get(IMPORTS_VARIABLE, "").replace(",", " ").split()
    for name in names:
        import_user_module(name, f"{IMPORTS_VARIABLE}={name}")
    return names
