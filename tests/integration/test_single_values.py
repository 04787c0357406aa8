"""A parameter that takes a sequence also takes one string, which is not split into characters."""

from spwood_data import stats
from spwood_train import predict
from spwood_train.config.loader import apply_user_settings, load_preset


def test_stats_accepts_single_path(dataset_directory):
    assert [summary.image_count for summary in stats("val")] == [6]


def test_predict_accepts_single_format(trained_run, dataset_directory):
    result = predict(trained_run, "val/images/val-000.jpg", formats="coco")
    assert (result.folder / "detections.json").is_file()


def test_apply_user_settings_accepts_single_assignment():
    assert apply_user_settings(load_preset("small"), None, "seed=7").seed == 7
