"""File formats: a reader and a writer for each, and the registry that describes them."""
