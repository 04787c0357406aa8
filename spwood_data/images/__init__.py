"""Decoding, encoding, normalizing and georeferencing images."""
