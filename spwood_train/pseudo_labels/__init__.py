"""Pseudo-labels: dense filters that run in every step, and mining over the training set."""
