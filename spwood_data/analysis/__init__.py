"""Statistics of datasets."""
