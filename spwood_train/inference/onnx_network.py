"""Running an exported detector with ONNX Runtime on the CPU. It does not import torch."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spwood_data.errors import SpwoodError
from spwood_data.tiling.windows import DEFAULT_TILE_SIZE
from spwood_train.inference.raw_detections import Candidates

if TYPE_CHECKING:
    import onnxruntime

# By default ONNX Runtime sends usage events to Microsoft. Only this variable stops all of them, and
# it must be set before that library is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

PRODUCER_NAME = "spwood"
_MAX_THREADS, _MAX_WORKERS = 16, 2
_FATAL_LOG_LEVEL = 4  # errors are raised, and need not be logged as well


class OnnxNetwork:
    """A serialized ONNX model of `detect_candidates`."""

    batch_pixel_count = DEFAULT_TILE_SIZE**2

    def __init__(self, content: bytes) -> None:
        # Two windows at a time use the cores better than one: many operators use a single thread.
        thread_count = _choose_thread_count()
        worker_count = min(_MAX_WORKERS, thread_count)
        # The session's own threads are shared, and their count includes one calling thread.
        session_threads = thread_count - worker_count + 1
        self.content = content
        self.session = create_session(content, intra_op_num_threads=session_threads)
        self._pool = ThreadPoolExecutor(worker_count)
        self._free_workers = threading.Semaphore(worker_count)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load a file that `export` wrote for any image size, or raise `SpwoodError`."""
        if not path.is_file():
            raise SpwoodError(f"{path} does not exist. Name a run, or a file from spwood export.")
        require_onnx_packages()
        content = path.read_bytes()
        try:
            network = cls(content)
        except Exception as error:  # ONNX Runtime's exception types have no other common base
            raise SpwoodError(f"{path} is damaged or is not ONNX. Export it again.") from error
        description = network.session.get_modelmeta()
        if description.producer_name != PRODUCER_NAME:
            raise SpwoodError(f"{path} was not written by spwood export. Name a file that was.")
        height = network.session.get_inputs()[0].shape[1]
        if isinstance(height, int):
            raise SpwoodError(
                f"{path} takes only images of {height} px. Export the run again, without a size."
            )
        return network

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that `export` stored. Other tools' entries that are not JSON are left out."""
        entries = {}
        for key, text in self.session.get_modelmeta().custom_metadata_map.items():
            try:
                entries[key] = json.loads(text)
            except ValueError:
                continue
        return entries

    def submit_batch(self, images: Sequence[np.ndarray]) -> Callable[[], list[Candidates]]:
        """Start on (H, W, C) bytes of any sizes, and return a function that awaits the result.

        It blocks until a worker has taken each image, so that Ctrl-C leaves no queue to finish.
        """
        futures = []
        for image in images:
            self._free_workers.acquire()
            futures.append(self._pool.submit(self._run_session, image))
            futures[-1].add_done_callback(lambda _: self._free_workers.release())
        return lambda: [future.result() for future in futures]

    def _run_session(self, image: np.ndarray) -> Candidates:
        inputs = {"pixels": np.ascontiguousarray(image[None])}
        (boxes,), (scores,) = self.session.run(["boxes", "scores"], inputs)
        return boxes, scores


def has_onnx_packages() -> bool:
    """Return whether ONNX's packages are installed, as they are before Python 3.15."""
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def require_onnx_packages() -> None:
    if not has_onnx_packages():
        raise SpwoodError(
            "ONNX models need ONNX Runtime, which has no build for Python 3.15. "
            'On Python 3.14, in the clone: pip install ".[onnx]"'
        )


def create_session(content: bytes, **settings: Any) -> onnxruntime.InferenceSession:
    """Load a serialized model for the CPU. `settings` are attributes of `SessionOptions`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _choose_thread_count()
    options.log_severity_level = _FATAL_LOG_LEVEL
    options.enable_mem_pattern = False  # it would keep one allocation plan for each image size
    # Spinning threads would take the cores from image decoding and NMS, which run meanwhile.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _choose_thread_count() -> int:
    """Follow OMP_NUM_THREADS as torch does. ONNX Runtime ignores it, and the CPU affinity too."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    return min(_MAX_THREADS, os.process_cpu_count() or 1)
