"""Reading the dataset that a run was trained on, with the options that it was read with."""

from spwood_data.loading.layer_options import get_layer_options
from spwood_data.loading.reader import declare_box_type, is_split, parse_dataset, validate_dataset
from spwood_data.structures.dataset import Dataset
from spwood_train.checkpoint.run_directory import Run


def read_run_dataset(run: Run) -> Dataset:
    """Return the run's training data as it is now, which may differ from what it trained on."""
    path, manifest = run.resolve_path("data"), run.manifest
    selection = {} if is_split(path) else manifest
    result = parse_dataset(path, None, selection.get("labels"), **get_layer_options(selection))
    dataset = declare_box_type(validate_dataset(result), manifest["kind"])
    return dataset.declare_complete() if manifest["complete_labels"] else dataset
