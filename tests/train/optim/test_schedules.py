import numpy as np
import pytest

from spwood_train.config.schema import Config, TeacherConfig
from spwood_train.optim.schedules import (
    compute_learning_rate,
    compute_progress,
    compute_teacher_update_rate,
    compute_unsupervised_weight,
)


def test_schedules_default_to_published_values():
    config = Config()

    def compute_schedules(step):
        progress = compute_progress(config.schedule, step, 0)
        return (
            compute_learning_rate(config.schedule, progress),
            1 - compute_teacher_update_rate(config.teacher, progress, step),
            compute_unsupervised_weight(config.teacher, progress),
        )

    assert compute_schedules(0) == pytest.approx((5e-5 / 3, 0, 0))
    assert compute_schedules(3_199) == pytest.approx((5e-5, 0, 0))
    assert compute_schedules(12_800) == pytest.approx((5e-5, 0.9996, 0))
    assert 0 < compute_schedules(12_801)[2] < 0.01
    assert compute_schedules(120_000) == pytest.approx((5e-6, 0.9996, 1))
    assert compute_schedules(160_000) == pytest.approx((5e-7, 0.9996, 1))


def test_compute_teacher_update_rate_tracks_student_in_short_run():
    rates = [compute_teacher_update_rate(TeacherConfig(), step / 300, step) for step in range(300)]
    assert np.prod(1 - np.array(rates[150:])) < 1e-6  # the weight of the first half in the EMA
    assert rates[-1] < 0.5
