"""Deterministic sampling of sparse and weak labels, and the splits that store them."""
