"""CUDA graphs, as lists of operators that run again on the same memory and without the Python code around them."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu import waits
from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.memory import is_gpu, place_of, tensors_in


class _ThreadState(threading.local):
    graph = None


_capturing = _ThreadState()


def graph_in_capture():
    return _capturing.graph


def host_waits(reason, is_upload=False):
    """Every operation in which the host waits for the GPU calls this."""
    waits.count(reason, is_upload)
    if _capturing.graph is not None:
        fault(f"host sync inside a graph capture: {reason}")


class Graph:
    def __init__(self, *_, **__):
        self._calls = []
        self._addresses = {}  # of each storage that it uses
        self._overwritten = []

    def before(self, written):
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]

    def record(self, kernel, args, kwargs, result):
        # An alias keeps to the memory of now, even if the caller later gives its tensor other `data`.
        args, kwargs, result = tree_map_only(torch.Tensor, _alias, (args, kwargs, result))
        self._calls.append((kernel, args, kwargs, tensors_in(result)))
        for tensor in tensors_in([args, kwargs]):
            self._addresses[tensor.untyped_storage()] = tensor.untyped_storage().data_ptr()

    def undo(self):
        """A real capture computes nothing. This one had to, for the shapes, so it takes the effects back."""
        with _disable_current_modes(), torch.no_grad():
            for tensor, earlier in reversed(self._overwritten):
                tensor.data.copy_(earlier)
        self._overwritten = []

    def replay(self):
        if any(storage.data_ptr() != address for storage, address in self._addresses.items()):
            fault("a graph is replayed on memory that has been freed or moved since its capture")
        with _disable_current_modes(), torch.no_grad():
            for kernel, args, kwargs, outputs in self._calls:
                for output, new in zip(outputs, tensors_in(kernel(*args, **kwargs)), strict=True):
                    if output.data_ptr() != new.data_ptr():
                        output.copy_(new)

    def pool(self):
        return (0, id(self))


def _alias(tensor):
    # A kernel's launch copies the value of a scalar on the host.
    return tensor.data if is_gpu(place_of(tensor)) else tensor.detach().clone()


@contextmanager
def capture(graph, *_, **__):
    _capturing.graph = graph
    try:
        yield
    finally:
        _capturing.graph = None
        graph.undo()
