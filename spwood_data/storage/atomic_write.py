"""Replacing a single file so that readers see either its old or its new content."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling path, which is renamed to `path` unless the block raises."""
    temporary_path = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
