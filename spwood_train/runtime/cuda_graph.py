"""CUDA graphs. A step has thousands of small kernels, which take longer to launch than to run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class CudaGraphRunner[Result]:
    """Call a function of nested tensors. On CUDA, capture its second call and replay that graph.

    Each combination of keyword arguments has its own graph. Inputs of new shapes discard all
    graphs, so that their memory is allocated only once. Any other tensor that the function uses
    must keep its memory address.
    """

    def __init__(self, function: Callable[..., Result], *, enabled: bool = True) -> None:
        self.function, self.enabled = function, enabled
        self.clear_graphs()

    def clear_graphs(self) -> None:
        """Free the graphs and their memory."""
        self._static_inputs: Any = ()
        self._graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Result] | None] = {}

    def __call__(self, *inputs: Any, **constants: Any) -> Result:
        tensors, key = tree_leaves(inputs), tuple(constants.items())
        if not (self.enabled and tensors[0].is_cuda):
            return self.function(*inputs, **constants)
        if [t.shape for t in tensors] != [t.shape for t in tree_leaves(self._static_inputs)]:
            self.clear_graphs()
            self._static_inputs = tree_map(torch.empty_like, inputs)
        for static_input, tensor in zip(tree_leaves(self._static_inputs), tensors, strict=True):
            static_input.copy_(tensor)
        with torch.cuda.device(tensors[0].device):
            call = functools.partial(self.function, *self._static_inputs, **constants)
            if key not in self._graphs:  # a warm-up call: lazy initialization cannot be captured
                self._graphs[key] = None
                return call()
            graph, result = self._graphs[key] = self._graphs[key] or self._capture_graph(call)
            graph.replay()
        return tree_map(Tensor.clone, result)

    def _capture_graph(self, call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(torch.cuda.current_device())
        pool = next((entry[0].pool() for entry in self._graphs.values() if entry), None)
        # Thread-local mode lets the loader's thread pin memory during the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph, call()


_get_capture_stream = functools.cache(torch.cuda.Stream)
