"""Training schedules, as functions of `progress`: the completed fraction of the run, 0 to 1."""

import math

from spwood_train.config.schema import ScheduleConfig, TeacherConfig

_MIN_COSINE_FACTOR = 0.02
_RAMP_FRACTION = 0.05  # of the run


def compute_progress(config: ScheduleConfig, step: int, seconds: float) -> float:
    """Return the progress toward the step limit or the time limit, whichever is greater."""
    step_progress = step / config.steps if config.steps else 0
    time_progress = seconds / (60 * config.minutes) if config.minutes else 0
    return min(1.0, max(step_progress, time_progress))


def compute_learning_rate(config: ScheduleConfig, progress: float) -> float:
    """Return the learning rate: linear warm-up from one third, with cosine or step decay."""
    warm_up = min(1, (1 + 2 * progress / config.warm_up) / 3) if config.warm_up else 1
    if config.decay == "cosine":
        decay = max(_MIN_COSINE_FACTOR, (1 + math.cos(math.pi * progress)) / 2)
    else:
        decay = 0.1 ** sum(progress >= milestone for milestone in config.decay_at)
    return config.learning_rate * warm_up * decay


def compute_teacher_update_rate(config: TeacherConfig, progress: float, step: int) -> float:
    """Return the student's weight in this step's EMA update, which is 1 minus the EMA decay."""
    if progress < config.ema_start or not step:
        return 1.0
    return min(1.0, progress / step / config.ema_horizon)


def compute_unsupervised_weight(config: TeacherConfig, progress: float) -> float:
    """Return the weight of eq. 8: zero during burn-in, then a linear ramp to `config.weight`."""
    return config.weight * min(1, max(0, progress - config.burn_in) / _RAMP_FRACTION)
