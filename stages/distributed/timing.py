"""This module splits the time of collectives into waiting for peers and transmitting.

A probe, which is an all-reduce of one element, goes ahead of a collective. It ends when the last peer has arrived,
and what follows is transmission. To keep them cheap, probes are spaced by bytes sent. A collective without one is
taken to have transmitted at the rate of those with one, and to have waited for the rest of its time.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from stages.engines.base import Meter

SMALL_BYTES = {"gloo": 1 << 16, "nccl": 1 << 20}  # all latency: never probed, and on CUDA not timed either
BYTES_BETWEEN_PROBES = {"gloo": 1 << 24, "nccl": 1 << 28}


@dataclass
class _Record:
    # For each collective, its bytes and its moments: reached, all there if it was probed, and done.
    calls: list[tuple[int, list[Any]]] = field(default_factory=list)
    until_probe: dict[Any, int] = field(default_factory=dict)  # by group, so that its ranks agree


_records: list[_Record] = []  # not thread-local: on CUDA the backward pass runs in autograd's own thread


@contextmanager
def metered(meter: Meter) -> Iterator[None]:
    """Charge the time of the collectives inside this block to `meter`."""
    _records.append(_Record())
    try:
        yield
    finally:
        calls = _records.pop().calls
    probed = [(size, _seconds(*moments[1:])) for size, moments in calls if len(moments) == 3]
    pace = sum(seconds for _, seconds in probed) / max(1, sum(size for size, _ in probed))
    for size, moments in calls:
        total = _seconds(moments[0], moments[-1])
        transmit = _seconds(*moments[1:]) if len(moments) == 3 else min(total, size * pace)
        meter.wait_s += total - transmit
        meter.transmit_s += transmit


def timed(collective: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(collective, *args, **kwargs)
    if not _records or dist.get_world_size(group) == 1:
        return run()
    record, backend = _records[-1], dist.get_backend(group)
    size = max(map(_payload, (*args, *kwargs.values())), default=0)
    probe = False
    if size > SMALL_BYTES[backend]:
        left = record.until_probe.get(group, 0) - size
        probe = left <= 0
        record.until_probe[group] = BYTES_BETWEEN_PROBES[backend] if probe else left
    elif backend == "nccl":
        return run()
    work, moments = (_on_cuda if backend == "nccl" else _on_cpu)(run, group, probe)
    record.calls.append((size, moments))
    return work


def _on_cpu(run: Callable[[], Any], group: Any, probe: bool) -> tuple[Any, list[Any]]:
    moments = [time.perf_counter()]
    if probe:
        dist.all_reduce(torch.zeros(1), group=group)
        moments.append(time.perf_counter())
    if (work := run()) is not None:
        work.wait()
        work = _Finished()
    return work, [*moments, time.perf_counter()]


class _Finished:
    """`_Finished` replaces work that was waited for. Some of gloo's would copy its result again on a second wait."""

    def wait(self) -> bool:
        return True


def _on_cuda(run: Callable[[], Any], group: Any, probe: bool) -> tuple[Any, list[Any]]:
    """Time on a separate stream, so that the host runs ahead, and ZeRO-3's prefetching still overlaps compute."""
    caller, watcher = torch.cuda.current_stream(), _watcher()

    def now() -> torch.cuda.Event:
        return watcher.record_event(torch.cuda.Event(enable_timing=True))

    watcher.wait_stream(caller)
    moments = [now()]
    if probe:
        with torch.cuda.stream(watcher):
            dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
        moments.append(now())
    if (work := run()) is None:
        watcher.wait_stream(caller)
    else:
        with torch.cuda.stream(watcher):
            work.get_future().wait()  # work.wait() would also let the caller's stream reuse the inputs
    return work, [*moments, now()]


@cache
def _watcher() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _seconds(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _payload(argument: Any) -> int:
    if isinstance(argument, list | tuple):
        return sum(map(_payload, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0
