"""The dispatch mode that sees every operator: it checks the call, runs it on the CPU, and marks its results."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tests.pretend_gpu import rules
from tests.pretend_gpu.graphs import graph_in_capture
from tests.pretend_gpu.kernels import CUDA_KERNELS
from tests.pretend_gpu.memory import HOST, UNDECIDED, is_gpu, place_named, place_of, put, recount, tensors_in
from tests.pretend_gpu.nccl import run_collective


class _ThreadState(threading.local):
    is_watched = False
    asked_place = None


_thread = _ThreadState()


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # torch would import its compiler at the first operator, which takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operator.namespace == "c10d":
            return run_collective(operator, args, kwargs)
        inputs = tensors_in([args, kwargs])
        places = [place_of(tensor) for tensor in inputs]
        place, kernel = _place_of_results(places), operator
        if is_gpu(place):
            rules.check(operator, args, kwargs)
            kernel = CUDA_KERNELS.get(operator, operator)
            _adopt(inputs, places, place)
        if _thread.asked_place is not None:
            place = _thread.asked_place
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            place, kwargs["device"] = place_named(kwargs["device"]), torch.device("cpu")

        graph = graph_in_capture() if is_gpu(place) and not operator.is_view else None
        if graph is not None:
            graph.before(rules.written_by(operator, args, kwargs))
        result = kernel(*args, **kwargs)
        if not operator.is_view:
            _mark(result, inputs, place)
        if graph is not None:
            graph.record(kernel, args, kwargs, result)
        return result


def _place_of_results(places):
    for place in places:
        if is_gpu(place):
            return place
    return HOST if HOST in places else UNDECIDED


def _adopt(tensors, places, gpu):
    for tensor, place in zip(tensors, places, strict=True):
        if place == UNDECIDED:
            put(tensor.untyped_storage(), gpu)


def _mark(result, inputs, place):
    given = {tensor.untyped_storage() for tensor in inputs}
    for tensor in tensors_in(result):
        storage = tensor.untyped_storage()
        if storage in given or hasattr(storage, "pretend_place"):
            recount(storage)  # an operator may resize its output
        else:
            put(storage, place)


@contextmanager
def creating_on(place):
    """Put the new tensors of the operators inside on `place`, wherever their arguments are."""
    watch_this_thread()
    earlier, _thread.asked_place = _thread.asked_place, place
    try:
        yield
    finally:
        _thread.asked_place = earlier


def watch_this_thread():
    """A dispatch mode is a thread's own. Threads that Python did not start, such as Ray's, get it on first use."""
    if not _thread.is_watched:
        _thread.is_watched = True
        if not any(isinstance(mode, Watcher) for mode in _get_current_dispatch_mode_stack()):
            torch._C._push_on_torch_dispatch_stack(Watcher())


def watch_new_threads():
    run_thread = threading.Thread._bootstrap_inner

    def run_watched(thread):
        watch_this_thread()
        try:
            run_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = run_watched
