"""Splitting scenes into overlapping tiles, and mapping tiles back to scenes."""
