"""Single-file outputs (reports, CSV, ONNX), which `force` replaces only while unedited."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from spwood_data.errors import SpwoodError
from spwood_data.storage.checksums import compute_checksum
from spwood_data.storage.locking import lock_output

HTML_SIGNATURE = '<!doctype html>\n<meta name="generator" content="spwood">'
CSV_SIGNATURE = "input,class,source,"


def check_output_file(path: Path, signature: str, force: bool) -> None:
    """Raise unless `path` is unused, or `force` is set and spwood wrote it as it is now.

    Args:
        signature: The text with which spwood's files of this type begin.
    """
    if not path.parent.is_dir():
        raise SpwoodError(f"The directory {path.parent} does not exist. Create it first.")
    if not path.exists():
        return
    if path.is_dir():
        raise SpwoodError(f"{path} is a directory. Name a file.")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if file.read(len(signature)) != signature:
            raise SpwoodError(f"{path} exists, and spwood did not write it. Name another file.")
    checksum_file = _get_checksum_file(path)
    if not checksum_file.is_file():
        raise SpwoodError(
            f"{path} exists without its checksum ({checksum_file.name}, which spwood 0.3.0 did not "
            "write), so `force=True` cannot tell whether it was edited. Delete it, or name another "
            "file."
        )
    if checksum_file.read_bytes() != compute_checksum(path).encode():
        raise SpwoodError(
            f"{path} has been edited since spwood wrote it. Delete it, or name another file."
        )
    if not force:
        raise SpwoodError(f"{path} exists. Use `force=True` to replace it, or name another file.")


@contextlib.contextmanager
def write_output_file(path: Path, signature: str, force: bool) -> Iterator[Path]:
    """Lock `path` and yield a temporary path, which replaces it unless the block raises.

    `check_output_file` runs before the block and again before the replacement.
    """
    check_output_file(path, signature, force)
    with lock_output(path) as staging:
        yield staging / path.name
        checksum = compute_checksum(staging / path.name)
        check_output_file(path, signature, force)
        (staging / path.name).replace(path.resolve())
        _get_checksum_file(path).write_bytes(checksum.encode())


def _get_checksum_file(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.spwood-checksum")
