"""The functions behind the data commands. Only these choose default paths."""
