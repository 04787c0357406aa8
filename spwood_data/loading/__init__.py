"""Finding, pairing and validating the files of a dataset."""
