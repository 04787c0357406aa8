"""Rotated average precision by DOTA's, mmrotate's or Ultralytics' protocol, and error analysis."""
