"""The functions behind the commands that need a model. Only these choose default paths."""
