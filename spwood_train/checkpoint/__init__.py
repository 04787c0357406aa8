"""A run's directory and its tensor files."""
