"""NCCL, played by gloo. A group that was asked for as NCCL's takes only tensors on a GPU."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work, _create_work_from_future
from torch.distributed import distributed_c10d

from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.memory import HOST, place_of, tensors_in

_init_process_group, _new_group, _get_backend = dist.init_process_group, dist.new_group, dist.get_backend
_object_device = distributed_c10d._get_object_coll_device
_nccl_groups = set()


def is_nccl(group):
    return (group or dist.group.WORLD) in _nccl_groups


def init_process_group(backend=None, *args, device_id=None, **kwargs):
    _init_process_group("gloo" if backend == "nccl" else backend, *args, **kwargs)
    if backend == "nccl":
        _nccl_groups.add(dist.group.WORLD)


def new_group(ranks=None, timeout=None, backend=None, *args, device_id=None, **kwargs):
    wants_nccl = backend == "nccl" or (backend is None and is_nccl(None))
    group = _new_group(ranks, timeout, "gloo" if wants_nccl else backend, *args, **kwargs)
    if wants_nccl:
        _nccl_groups.add(group)
    return group


def get_backend(group=None):
    return "nccl" if is_nccl(group) else _get_backend(group)


def device_for_objects(group=None):
    return "cuda" if is_nccl(group) else _object_device(group)


def run_collective(operator, args, kwargs):
    group = dist.ProcessGroup.unbox(next(argument for argument in args if isinstance(argument, torch.ScriptObject)))
    if not is_nccl(group):
        return operator(*args, **kwargs)
    _check(operator, tensors_in(args))
    result = operator(*args, **kwargs)
    if operator.overloadpacket.__name__ in ("send", "recv_"):  # waiting for these now could deadlock
        return result
    if isinstance(result, tuple):
        return *result[:-1], _finished(result[-1])
    return _finished(result)


def _finished(boxed_work):
    """NCCL's work has a future and may be waited for twice. Some of gloo's has none, or copies its result again."""
    Work.unbox(boxed_work).wait()
    future = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future).boxed()


def _check(collective, tensors):
    for tensor in tensors:
        if place_of(tensor) == HOST:
            fault(f"CPU tensor in a collective: NCCL's {collective} takes only tensors on a GPU")


class ProcessGroupNCCL:
    """Rota makes such a group by itself for a weight sync, and only broadcasts on it."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.shutdown, self.abort = self._gloo.shutdown, self._gloo.abort

    def broadcast(self, tensors, options):
        _check("broadcast", tensors)
        return self._gloo.broadcast(tensors, options)


def install():
    for module in (dist, distributed_c10d):
        module.init_process_group, module.new_group, module.get_backend = init_process_group, new_group, get_backend
    distributed_c10d._get_object_coll_device = device_for_objects
    dist.ProcessGroupNCCL = ProcessGroupNCCL
