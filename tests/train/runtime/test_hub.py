"""Downloads, against a stand-in for the client."""

import selectors
import socket

from huggingface_hub import constants

from spwood_train.runtime.hub import fetch_snapshot


def test_a_timeout_of_decades_does_not_fail_the_download(tmp_path, monkeypatch):
    def download_snapshot(repository, allow_patterns, local_files_only):
        connection, peer = socket.socketpair()
        with connection, peer, selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_WRITE)
            selector.select(constants.HF_HUB_ETAG_TIMEOUT)  # as the client does when it connects
        (tmp_path / "model.safetensors").touch()
        return str(tmp_path)

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert fetch_snapshot("owner/model", ["model.safetensors"]) == tmp_path
