from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from spwood_data import SpwoodError
from spwood_train.config.loader import (
    apply_overrides,
    apply_user_settings,
    flatten_config,
    load_preset,
)
from spwood_train.config.schema import Config


def test_apply_user_settings_applies_file_then_assignments(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("loss: {omega: 0.5, thr: 0.1}\nschedule: {learning_rate: 5e-5}")
    config = apply_user_settings(load_preset("small"), file, ["loss.omega=1", "data.zoom=[1, 2]"])
    assert (config.loss.omega, config.loss.thr, config.data.zoom) == (1, 0.1, (1, 2))
    assert (config.schedule.learning_rate, config.model.backbone) == (5e-5, "resnet18")


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("schedule.steps=1e3", 1000),
        ("schedule.steps=null", None),
        ("loss.omega=1", 1.0),
        ("data.round_classes=[747, tank]", ("747", "tank")),
        ("data.value_range=[-1, 1e4]", (-1.0, 10000.0)),
        ("data.value_range=image", "image"),
    ],
)
def test_apply_user_settings_converts_value_to_setting_type(assignment, expected):
    settings = flatten_config(apply_user_settings(Config(), None, [assignment]))
    assert repr(settings[assignment.partition("=")[0]]) == repr(expected)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("omega=1", "There is no setting omega. Did you mean loss.omega?"),
        ("loss.omgea=1", "There is no setting loss.omgea. Did you mean loss.omega?"),
        ("xyz=1", "There is no setting xyz. Choose from seed, model, data, "),
        (f"loss.{'x' * 30}=1", "Choose from thr, omega, "),
        ("loss={1: 2}", "There is no setting loss.1."),
        ("loss.omega=2", "loss.omega must be a number from 0 up to 1, not 2."),
        ("loss.omega=true", "loss.omega must be a number from 0 up to 1, not True."),
        ("loss.omega=nan", "loss.omega must be a number from 0 up to 1, not 'nan'."),
        ("loss.angle=.inf", "loss.angle must be a number from 0, not inf."),
        ("seed.x=1", "seed must be a whole number from 0 up to 4294967296, not {'x': 1}."),
        ("schedule.minutes=0", "schedule.minutes must be a number above 0, not 0."),
        ("data.tile=70.5", "data.tile must be a whole number from 64 up to 4096, not 70.5."),
        ("data.tile=300", "multiple of the coarsest stride, 128, and at least 256, not 300."),
        ("data.mosaic=1", "data.mosaic must be true or false, not 1."),
        ("teacher.filter=gmm", "teacher.filter must be mpf, cpf or module:Class, not 'gmm'."),
        ("teacher.mine_at=0.5", "teacher.mine_at must be a list in [brackets], not 0.5."),
        ("teacher.mine_at=[2]", "teacher.mine_at must be a number from 0 up to 1, not 2."),
        ("data.zoom=[1]", "data.zoom must be a pair [low, high] above 0, not [1]."),
        ("data.value_range=[2, 1]", "with low < high, image or null, not [2, 1]."),
        ("model.level_limits=[9, 8]", "model.level_limits must be strictly ascending"),
        ("loss=3", "loss holds named settings (thr, omega, "),
        ("data.zoom=[1", "not valid YAML"),
        ("seed", "takes key=value, such as loss.omega=0.4, not 'seed'."),
    ],
)
def test_apply_user_settings_names_key_value_and_range(assignment, expected):
    with pytest.raises(SpwoodError) as error:
        apply_user_settings(Config(), None, [assignment]).validate()
    assert expected in str(error.value)


def test_apply_overrides_rejects_file_that_is_not_a_mapping():
    with pytest.raises(SpwoodError, match=r"A config holds named settings \(seed, .*not \[1\]"):
        apply_overrides(Config(), [1])


def test_apply_overrides_preserves_stored_form_of_other_settings():
    text = yaml.safe_dump(asdict(apply_overrides(Config(), {"model": {"stages": 3}})))
    assert text == yaml.safe_dump(asdict(Config())).replace("stages: 4", "stages: 3")


def test_documentation_names_every_setting():
    manual = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    assert [key for key in flatten_config(Config()) if f"`{key}`" not in manual] == []


def test_apply_user_settings_suggests_setting_for_misspelled_section():
    with pytest.raises(SpwoodError, match=r"los\.omega\. Did you mean loss\.omega\?"):
        apply_user_settings(load_preset("small"), None, ["los.omega=0.4"])
