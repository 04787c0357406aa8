"""Oriented datasets: reading, splitting, converting, tiling, checking and evaluating. No torch.

Each public name is imported on first use, so that `spwood --help` can read defaults from this
package without importing NumPy.
"""

import importlib
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "analysis.statistics": ["DatasetSummary"],
    "commands.evaluate": ["evaluate_files"],
    "commands.split": ["split", "split_grid"],
    **{f"commands.{n}": [n] for n in ("check", "convert", "merge", "stats", "tile")},
    "commands.weaken": ["weaken", "weaken_grid"],
    "errors": ["SpwoodError"],
    "evaluation.evaluator": ["Evaluation", "evaluate"],
    "evaluation.protocol": ["EvaluationProtocol"],
    "loading.reader": ["read_dataset"],
    "sampling.split_io": ["Split"],
    "structures.dataset": ["Dataset"],
    "structures.instances": ["AnnotationType", "Instances"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:  # `as` marks a name as public for type checkers
    from spwood_data.analysis.statistics import DatasetSummary as DatasetSummary
    from spwood_data.commands.check import check as check
    from spwood_data.commands.convert import convert as convert
    from spwood_data.commands.evaluate import evaluate_files as evaluate_files
    from spwood_data.commands.merge import merge as merge
    from spwood_data.commands.split import split as split
    from spwood_data.commands.split import split_grid as split_grid
    from spwood_data.commands.stats import stats as stats
    from spwood_data.commands.tile import tile as tile
    from spwood_data.commands.weaken import weaken as weaken
    from spwood_data.commands.weaken import weaken_grid as weaken_grid
    from spwood_data.errors import SpwoodError as SpwoodError
    from spwood_data.evaluation.evaluator import Evaluation as Evaluation
    from spwood_data.evaluation.evaluator import evaluate as evaluate
    from spwood_data.evaluation.protocol import EvaluationProtocol as EvaluationProtocol
    from spwood_data.loading.reader import read_dataset as read_dataset
    from spwood_data.sampling.split_io import Split as Split
    from spwood_data.structures.dataset import Dataset as Dataset
    from spwood_data.structures.instances import AnnotationType as AnnotationType
    from spwood_data.structures.instances import Instances as Instances
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
