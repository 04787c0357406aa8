"""What users stored in format 1 must open in every later release. Never regenerate format-1/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from spwood_data import SpwoodError, read_dataset, stats
from spwood_train import Run
from spwood_train.engine.teacher_student import TeacherStudent
from spwood_train.engine.trainer import Trainer
from spwood_train.inference.predictor import load_predictor
from spwood_train.modeling.detector import Detector
from spwood_train.preprocessing.prepare import prepare_training_set


@pytest.fixture
def stored_outputs(tmp_path):
    """Tensor files are kept as their names, shapes and metadata, and are rebuilt with zeros."""
    directory = Path(shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "stored"))
    for outline in directory.glob("*/*.outline.json"):
        content = json.loads(outline.read_text())
        tensors = {name: torch.zeros(shape) for name, shape in content["shapes"].items()}
        save_file(tensors, str(outline).replace("outline.json", "safetensors"), content["metadata"])
    return directory


def test_read_dataset_opens_stored_split(stored_outputs):
    dataset = read_dataset(stored_outputs / "split")
    assert dataset.count_annotation_types() == {"rbox": 2, "hbox": 4, "point": 2}
    assert dataset.compute_digest() == Run.open(stored_outputs / "run").manifest["data_hash"]
    assert stats([stored_outputs / "split"])[0].labeled_image_count == 1


def test_load_predictor_opens_stored_run(stored_outputs):
    run = Run.open(stored_outputs / "run")
    assert load_predictor(run, "cpu").classes == ("pool", "ship", "storage-tank", "truck")
    tensors, metadata = run.load_tensors("checkpoint.safetensors")
    teacher_student = TeacherStudent(Detector(run.config.model, 4), run.config)
    teacher_student.load_state_dict(tensors)
    assert (teacher_student.state_dict().keys(), metadata["step"]) == (tensors.keys(), 2)


def test_trainer_resumes_stored_run_with_refiner_muon_and_mined_labels(
    stored_outputs, synthetic_dataset
):
    run = Run.open(stored_outputs / "mined-run")
    classes = load_predictor(run, "cpu").classes
    teacher_student = TeacherStudent(Detector(run.config.model, len(classes)), run.config)
    training_set = prepare_training_set(read_dataset(synthetic_dataset), run.config.data)
    trainer = Trainer(run, teacher_student, training_set)
    assert (trainer.step, trainer.mining_rounds) == (4, 1)
    assert [rows.shape[1] for rows in trainer.mined_labels.to_arrays()] == [8, 8]
    stored_names = run.load_tensors("checkpoint.safetensors")[0].keys()
    assert stored_names - teacher_student.state_dict().keys() == {
        "mined.objects",
        "mined.false_alarms",
    }


def test_read_dataset_rejects_later_format(stored_outputs):
    manifest = stored_outputs / "split/spwood.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(SpwoodError, match="later spwood"):
        read_dataset(stored_outputs / "split")
