"""Handling SIGINT and SIGTERM in the trainer and in its loader workers."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from spwood_train.runtime import distributed

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_stop_signals(worker_index: int) -> None:
    """Keep a worker alive when its process group is signaled, until the trainer has saved."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


@contextlib.contextmanager
def block_stop_signals() -> Iterator[None]:
    """Defer the signals in this thread. A process that is forked meanwhile inherits the mask."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


@contextlib.contextmanager
def capture_stop_requests() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. Outside the main thread, it is never set."""
    stop_request = threading.Event()

    def request_stop(signal_number: int, frame: object) -> None:
        # A second Ctrl-C does not wait for a slow step, except under torchrun, which repeats it.
        # One SIGTERM often arrives twice: for the process, and for its group.
        is_repeated_interrupt = stop_request.is_set() and signal_number == signal.SIGINT
        if is_repeated_interrupt and distributed.get_world_size() == 1:
            raise KeyboardInterrupt
        stop_request.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _STOP_SIGNALS:
                previous_handler = signal.signal(signal_number, request_stop)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_request
