"""Devices, distributed processes, signals, CUDA graphs and model downloads."""
