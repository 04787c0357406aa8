"""The in-memory types for datasets, labels and detections."""
