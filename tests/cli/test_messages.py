import logging
import re

import pytest

from spwood_cli.app import app
from spwood_cli.commands.train import format_status
from spwood_data import SpwoodError
from spwood_train.engine.trainer import TrainingProgress


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`gap` is less than `size=512`", "--gap is less than --size 512"),
        ("`force=True`", "--force"),
        ("`copy_images=False`", "--no-images"),
        ('`kind="hbox"`', "--kind hbox"),
        ("`labels='my labels'`", "--labels 'my labels'"),
        ("`validations=3`, `formats`", "--validate 3, --format"),
        ("`scales=[0.5, 1]`", "--scale 0.5,1"),
        ("`mix=(1, 1, 1)`", "--mix 1:1:1"),
        ('`settings=["loss.omega=0.4", "a=[1]"]`', "--set loss.omega=0.4 --set 'a=[1]'"),
        ("`complete_labels=True`", "--complete-labels"),
        ("`weights=FILE`", "--weights FILE"),
        ("`data`", "DATA"),
        ("`ship`, `loss.omega=1` and `spwood split`", "`ship`, `loss.omega=1` and `spwood split`"),
    ],
)
def test_translate_parameters_names_options_in_errors_and_warnings(
    run_cli, monkeypatch, message, expected
):
    def warn_and_fail(*args, **kwargs):
        logging.getLogger("spwood").warning(message)
        raise SpwoodError(message)

    monkeypatch.setattr("spwood_data.tile", warn_and_fail)
    result = run_cli("tile")
    assert result.stdout.splitlines()[-1] == expected
    assert result.stderr == f"Error: {expected}\n"


def test_help_lists_main_commands_first_and_no_python_types(run_cli):
    listing = run_cli("--help").stdout.partition("Commands:")[2]
    names = re.findall(r"^  ([a-z]+)  ", listing, re.MULTILINE)
    assert names[:3] == ["train", "complete", "predict"]
    assert len(names) == len(app.registered_commands)
    for name in names:
        result = run_cli(name, "--help")
        assert (result.exit_code, re.findall(r"<[^|<>\n]*>", result.stdout)) == (0, []), name


def test_split_and_stats_use_singular_nouns_for_one(write_files, run_cli):
    directory = write_files({"labelTxt/a.txt": "1 2 car\n"})
    assert "1 of 1 image, with 1 point for 1 object " in run_cli("split", directory).stdout
    assert "1 of 1 image labelled, 1 point, 1 image without" in run_cli("stats", directory).stdout


def test_format_status_shows_mining_progress_without_step_rate():
    progress = TrainingProgress("mining", 1200, 0.5, 360, 4.0, 0, {}, stage_fraction=0.4)
    assert format_status(progress) == "mining 40%, 6 min left, step 1,200"


@pytest.mark.parametrize(
    ("command", "option"),
    [
        *(("split", option) for option in ("--method", "--partial", "--sparse", "--seed")),
        ("stats", "--subset"),
        ("tile", "--scale"),
        ("weaken", "--to"),
        ("train", "--bands"),
        ("results", "--published"),
    ],
)
def test_repeated_list_option_is_refused(run_cli, tmp_path, monkeypatch, command, option):
    monkeypatch.chdir(tmp_path)
    result = run_cli(command, option, 1, f"{option}=2")
    assert result.exit_code == 2
    assert f"'{option}': the option is repeated" in result.stderr
