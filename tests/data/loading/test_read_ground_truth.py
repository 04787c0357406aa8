import pytest

from spwood_data import SpwoodError, evaluate_files, read_dataset, split, weaken
from spwood_data.formats.dota_results import write_detections


def test_read_ground_truth_rejects_sparse_and_weak_splits(dataset_directory, tmp_path):
    write_detections(read_dataset(dataset_directory), tmp_path)
    complete = split(dataset_directory).folder
    assert evaluate_files(tmp_path, complete).mean_ap == 1
    sparse = split(dataset_directory, sparse=50).folder
    for directory in (sparse, sparse / "labelTxt", weaken(complete, to="hbox").folder):
        with pytest.raises(SpwoodError, match="sparse or weak"):
            evaluate_files(tmp_path, directory)
