"""`torch.cuda` for the pretend GPUs. All work is done when its call returns, so streams and events only keep time."""

import os
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from tests.pretend_gpu import graphs, memory
from tests.pretend_gpu.dispatch import watch_this_thread
from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.machine import NAME, uuid_of
from tests.pretend_gpu.memory import MACHINE, allocated, peak, this_thread


def visible_gpus():
    """Return the machine's numbers of the GPUs that CUDA_VISIBLE_DEVICES leaves to this process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(range(MACHINE.gpus))
    names = [name.strip() for name in visible.split(",")]
    return [gpu for name in names for gpu in range(MACHINE.gpus) if name in (str(gpu), uuid_of(gpu))]


def _number(device=None):
    return this_thread.gpu if device is None else memory.place_named(device)


def set_device(device):
    watch_this_thread()
    if _number(device) not in range(len(visible_gpus())):
        fault(f"there is no GPU {device}")
    this_thread.gpu = _number(device)


@contextmanager
def on_device(device):
    earlier = this_thread.gpu
    if memory.is_gpu(_number(device)) and _number(device) >= 0:
        set_device(device)
    try:
        yield
    finally:
        this_thread.gpu = earlier


def properties(device=None):
    major, minor = MACHINE.major_and_minor
    uuid = uuid_of(visible_gpus()[_number(device)]).removeprefix("GPU-")
    # transformers chooses the kernels of experts by the memory's speed, which is that of an H100 here.
    speed = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120, "multi_processor_count": 132}
    return SimpleNamespace(name=NAME, total_memory=MACHINE.memory_bytes, major=major, minor=minor, uuid=uuid, **speed)


def reset_peak(device=None):
    peak[_number(device)] = allocated[_number(device)]


def memory_stats(device=None):
    figures = {"current": allocated[_number(device)], "peak": peak[_number(device)]}
    return {f"{kind}_bytes.all.{name}": size for kind in ("allocated", "reserved") for name, size in figures.items()}


def synchronize(*_):
    graphs.host_waits("synchronize")


def nothing(*_, **__):
    return None


class Event:
    def __init__(self, *_, **__):
        self._moment = None

    def record(self, stream=None):
        self._moment = time.perf_counter()

    def elapsed_time(self, end):
        return (end._moment - self._moment) * 1000

    def query(self):
        return True

    synchronize, wait = synchronize, nothing


class Stream:
    def __init__(self, device=None, *_, **__):
        self.device = memory.device_at(_number(device))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return True

    synchronize, wait_stream, wait_event = synchronize, nothing, nothing


def register_host_memory(address, size, flags):
    memory.pinned[address] = size
    return 0


def unregister_host_memory(address):
    del memory.pinned[address]
    return 0


class CpuProfile(torch.profiler.profile):
    """torch's profiler would ask the real CUDA for an event at each operator."""

    def __init__(self, *, activities=None, **options):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


CUDART = SimpleNamespace(cudaHostRegister=register_host_memory, cudaHostUnregister=unregister_host_memory)
# The allocator keeps no cache, so what is reserved is what is allocated.
FUNCTIONS = {
    "is_available": lambda: bool(visible_gpus()),
    "device_count": lambda: len(visible_gpus()),
    "current_device": lambda: this_thread.gpu,
    "set_device": set_device,
    "device": on_device,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: MACHINE.major_and_minor,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or MACHINE.major_and_minor >= (8, 0),
    "mem_get_info": lambda device=None: (MACHINE.memory_bytes - allocated[_number(device)], MACHINE.memory_bytes),
    "memory_stats": memory_stats,
    "reset_peak_memory_stats": reset_peak,
    **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: allocated[_number(device)]),
    **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: peak[_number(device)]),
    **dict.fromkeys(["current_stream", "default_stream"], Stream),
    "stream": nullcontext,
    "synchronize": synchronize,
    "graph": graphs.capture,
    "is_current_stream_capturing": lambda: graphs.graph_in_capture() is not None,
    "cudart": lambda: CUDART,
    # Random numbers come from the CPU's generator.
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state"], nothing),
    **dict.fromkeys(["_lazy_init", "init", "empty_cache", "ipc_collect", "check_error"], nothing),
}


def install():
    for name, function in FUNCTIONS.items():
        setattr(torch.cuda, name, partial(function))  # torch's compiler refuses one object under two names
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph = Stream, Event, graphs.Graph
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = partial(nothing), partial(nothing)
    torch.profiler.profile = CpuProfile
    # On a CUDA build, torch's device-neutral API would reach the real driver. It now answers as on a CPU build.
    torch.accelerator.current_accelerator = lambda check_available=False: None
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
