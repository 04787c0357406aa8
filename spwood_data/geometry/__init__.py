"""Oriented boxes, their IoU, and non-maximum suppression. `boxes` defines the conventions."""
