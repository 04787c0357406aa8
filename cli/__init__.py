"""The `spwood` command: option parsing and output. Commands import NumPy and torch lazily."""
