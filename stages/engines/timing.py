"""Splits the time of each collective into waiting for peers and transmitting.

A one-element all-reduce goes ahead of each large collective: it ends when the last peer has arrived, and what
follows is transmission. A small collective is all latency, so it gets no probe and counts as waiting.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stages.engines.base import Meter

# The methods of DeepSpeed's backend, each with the position of its `group` where DeepSpeed passes that by position.
COLLECTIVES = {
    "all_reduce": 2,
    "all_reduce_coalesced": 2,
    **dict.fromkeys(("broadcast", "reduce", "all_gather", "all_gather_into_tensor", "all_gather_object")),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "all_to_all_single", "barrier")),
}
PROBE_ABOVE_BYTES = {"cpu": 1 << 16, "cuda": 1 << 23}

# Not thread-local: on CUDA the backward pass runs in autograd's own thread.
_meters: list[Meter] = []
_pending: list[list[torch.cuda.Event]] = []


@contextmanager
def metered(meter: Meter) -> Iterator[None]:
    """Charges the collectives inside to `meter`."""
    _meters.append(meter)
    try:
        yield
        for reached, all_there, done in _pending:
            done.synchronize()
            meter.wait_s += reached.elapsed_time(all_there) / 1000
            meter.transmit_s += all_there.elapsed_time(done) / 1000
    finally:
        _meters.pop()
        _pending.clear()


def time_collectives(backend: Any) -> None:
    for name, group_position in COLLECTIVES.items():
        setattr(backend, name, partial(_timed, getattr(backend, name), group_position))


def _timed(collective: Callable[..., Any], group_position: int | None, /, *args: Any, **kwargs: Any) -> Any:
    group = args[group_position] if group_position and len(args) > group_position else kwargs.get("group")
    run = partial(collective, *args, **kwargs)
    if not _meters or dist.get_world_size(group) == 1:
        return run()
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    large = max(map(_payload, (*args, *kwargs.values())), default=0) > PROBE_ABOVE_BYTES[device]
    if device == "cuda":
        return _on_cuda(run, group) if large else run()

    reached = time.perf_counter()
    if large:
        dist.all_reduce(torch.zeros(1), group=group)
    all_there = time.perf_counter()
    if (work := run()) is not None:
        work.wait()
    done = time.perf_counter()
    _meters[-1].wait_s += (all_there if large else done) - reached
    _meters[-1].transmit_s += done - all_there if large else 0.0
    return _Finished() if work is not None else None


class _Finished:
    """Stands for work that has been waited for. Some of gloo's would copy its result again on a second wait."""

    def wait(self) -> bool:
        return True


def _on_cuda(run: Callable[[], Any], group: Any) -> Any:
    """Events on the caller's stream, with no wait on the host. ZeRO-3 communicates on streams of its own."""
    reached, all_there, done = events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    reached.record()
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    all_there.record()
    if (work := run()) is not None:
        work.wait()
    done.record()
    _pending.append(events)
    return work


def _payload(argument: Any) -> int:
    if isinstance(argument, list | tuple):
        return sum(map(_payload, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0
