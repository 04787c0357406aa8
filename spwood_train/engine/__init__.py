"""The training step, the training loop and its hooks, logging and validation."""
