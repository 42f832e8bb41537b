"""A worker group's processes form torch's default process group. This module joins it, and makes groups within it."""

import os
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist

from stages.distributed.offload import reuse_freed_memory
from stages.distributed.timing import timed
from stages.internals.deepspeed import attach, intercept_collectives
from stages.internals.torch import group_timeout

_stores: dict[int, dist.TCPStore] = {}  # by port


def open_store(host: str) -> int:
    """Serve a rendezvous on `host` alone until `close_store`, and return its port."""
    listener = socket.create_server((host, 0), family=_family(host), backlog=socket.SOMAXCONN)
    port = int(listener.getsockname()[1])
    _stores[port] = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return port


def close_store(port: int) -> None:
    _stores.pop(port, None)


def connect(host: str, port: int, purpose: str, timeout_s: float) -> dist.Store:
    """Return a client of the store at `host`. By default gloo then listens on the interface that reaches it."""
    if interface := _interface_towards(host, port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.PrefixStore(purpose, dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_s)))


def join_process_group(host: str, port: int, rank: int, world_size: int, device: str, timeout_s: float) -> None:
    """Join the group, or keep one that exists. Under torchrun, pass its MASTER_ADDR and MASTER_PORT."""
    local = torch.cuda.current_device() if device == "cuda" else 0
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local), DS_ACCELERATOR=device)
    if device == "cpu":
        reuse_freed_memory()
    else:
        # torch prefers cuDNN's attention from Hopper on. It builds and keeps a plan for each shape, and ours vary.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) == (rank, world_size):
        return
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=connect(host, port, "worker_group", timeout_s),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout_s),
        device_id=torch.device("cuda", local) if device == "cuda" and world_size > 1 else None,
    )


@cache
def load_deepspeed() -> Any:
    """Return the module `deepspeed`, attached to the worker group, with its collectives timed."""
    if not dist.is_initialized():
        raise RuntimeError("a trainer or a sharded model needs join_process_group first, on one rank too")
    deepspeed = attach()
    if dist.get_world_size() > 1:
        intercept_collectives(timed)
    return deepspeed


def gather_objects(item: Any, world_size: int) -> list[Any]:
    """Return every rank's `item`, in rank order."""
    if world_size == 1:
        return [item]
    items = [None] * world_size
    load_deepspeed().comm.all_gather_object(items, item)
    return items


def consecutive_group(size: int) -> Any:
    """Return this rank's group of `size` consecutive ranks. The first call for a size is a collective of all."""
    return _own_group(tuple(range(first, first + size) for first in range(0, dist.get_world_size(), size)))


def strided_group(stride: int) -> Any:
    """Return the group of the ranks that have this rank's place in their `consecutive_group(stride)`."""
    return _own_group(tuple(range(first, dist.get_world_size(), stride) for first in range(stride)))


@cache
def _own_group(partition: tuple[range, ...]) -> Any:
    if len(partition) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout=group_timeout())[0]


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _interface_towards(host: str, port: int) -> str | None:
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # looks the route up, and sends nothing
        own = probe.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found)), None)
