import pytest


@pytest.mark.parametrize(("options", "prefix"), [([], "val-"), (["--subset", "train"], "train-")])
def test_show_run_draws_requested_subset(trained_run, tmp_path, run_cli, options, prefix):
    run_cli("show", trained_run, "--limit", 1, "--out", tmp_path, *options)
    assert [path.name.startswith(prefix) for path in tmp_path.glob("*.jpg")] == [True]


def test_show_run_rejects_unknown_label_source(trained_run, tmp_path, run_cli):
    result = run_cli("show", trained_run, "--labels", "v9", "--out", tmp_path)
    assert result.exit_code == 1 and "v9" in result.stderr
