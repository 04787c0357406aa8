"""SPWOOD in plain PyTorch: training, evaluation, inference and export.

Each public name is imported on first use, so that reading stored results does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "checkpoint.run_directory": ["Run"],
    "commands.complete": ["CompleteResult", "complete"],
    "commands.evaluate": ["RunEvaluation", "evaluate_run"],
    "commands.export": ["ExportResult", "export"],
    "commands.predict": ["PredictResult", "predict"],
    "commands.results": ["collect_results", "results", "write_results"],
    "commands.show": ["show_run"],
    "commands.suggest": ["SuggestResult", "suggest"],
    "commands.train": ["TrainResult", "train"],
    "commands.train_grid": ["GridRun", "train_grid"],
    "config.schema": ["Config"],
    "inference.arrays": ["Detections"],
    "inference.predictor": ["Predictor"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:  # `as` marks a name as public for type checkers
    from spwood_train.checkpoint.run_directory import Run as Run
    from spwood_train.commands.complete import CompleteResult as CompleteResult
    from spwood_train.commands.complete import complete as complete
    from spwood_train.commands.evaluate import RunEvaluation as RunEvaluation
    from spwood_train.commands.evaluate import evaluate_run as evaluate_run
    from spwood_train.commands.export import ExportResult as ExportResult
    from spwood_train.commands.export import export as export
    from spwood_train.commands.predict import PredictResult as PredictResult
    from spwood_train.commands.predict import predict as predict
    from spwood_train.commands.results import collect_results as collect_results
    from spwood_train.commands.results import results as results
    from spwood_train.commands.results import write_results as write_results
    from spwood_train.commands.show import show_run as show_run
    from spwood_train.commands.suggest import SuggestResult as SuggestResult
    from spwood_train.commands.suggest import suggest as suggest
    from spwood_train.commands.train import TrainResult as TrainResult
    from spwood_train.commands.train import train as train
    from spwood_train.commands.train_grid import GridRun as GridRun
    from spwood_train.commands.train_grid import train_grid as train_grid
    from spwood_train.config.schema import Config as Config
    from spwood_train.inference.arrays import Detections as Detections
    from spwood_train.inference.predictor import Predictor as Predictor
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
