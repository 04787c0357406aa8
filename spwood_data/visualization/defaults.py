"""Defaults of the commands that draw detections. `spwood --help` imports this module."""

DEFAULT_IMAGE_LIMIT = 24
DEFAULT_DISPLAY_THRESHOLD = 0.2  # for Task1 files, which have no run to take thresholds from
DEFAULT_PREDICTION_THRESHOLD = 0.3  # for the demo's image, and a run without calibrated thresholds
