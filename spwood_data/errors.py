"""The exception for invalid user input."""


class SpwoodError(Exception):
    """Invalid input. The message gives the cause and the remedy, and needs no traceback."""
