"""Completing sparse, weak labels with a model's detections."""
