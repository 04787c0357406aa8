"""Pretrained files from Hugging Face."""

from pathlib import Path

_MAX_TIMEOUT_SECONDS = 86_400


def fetch_snapshot(repository: str, files: list[str]) -> Path:
    """Return the cache directory that holds `files`, downloading them first if necessary.

    The directory's name is the repository's revision. A cached revision is never updated.

    Raises:
        ConnectionError: The files are not cached, and the download failed.
    """
    from huggingface_hub import constants, snapshot_download

    # Mirrors ask for an HF_HUB_ETAG_TIMEOUT of decades, which overflows the client's poll call.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    cause = "files are missing"
    for is_offline in (True, False):
        try:
            path = snapshot_download(repository, allow_patterns=files, local_files_only=is_offline)
        except Exception as error:  # the client's network errors share no base class
            cause = type(error).__name__
        else:
            if all(Path(path, name).is_file() for name in files):
                return Path(path)
    raise ConnectionError(cause)
