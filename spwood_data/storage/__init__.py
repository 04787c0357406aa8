"""Manifests, and output that is written completely or not at all."""
