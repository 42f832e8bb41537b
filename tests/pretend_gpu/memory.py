"""Where each tensor pretends to lie. All data is on the CPU, and a mark on its storage names the place."""

import threading
from collections import Counter

import torch

from tests.pretend_gpu.machine import PretendMachine

# A place is a GPU's number, or one of these two.
HOST = "host"
# torch's C++ code makes helper tensors on the device of its arguments, which it takes for the CPU. Such a tensor
# counts as on the host until an operator uses it together with a GPU's.
UNDECIDED = "undecided"

MACHINE = PretendMachine.current()
allocated, peak = Counter(), Counter()  # bytes, by GPU
pinned = {}  # the size of each pinned range of host memory, by its address


class _ThreadState(threading.local):
    gpu = 0  # as in CUDA, every thread starts on the first


this_thread = _ThreadState()


class _Allocation:
    """A storage on a GPU holds one of these, which counts its bytes for as long as it lives."""

    def __init__(self, gpu):
        self.gpu, self.size, self._allocated = gpu, 0, allocated

    def resize(self, size):
        if allocated[self.gpu] + size - self.size > MACHINE.memory_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        allocated[self.gpu] += size - self.size
        peak[self.gpu] = max(peak[self.gpu], allocated[self.gpu])
        self.size = size

    def __del__(self):
        self._allocated[self.gpu] -= self.size


def real_device(tensor):
    with torch._C.DisableTorchFunction():  # under `with torch.device(...)`, torch would ask the pretend property
        return torch._C.TensorBase.device.__get__(tensor)


def is_gpu(place):
    return isinstance(place, int)


def has_data(tensor):
    """Return False for meta and sparse tensors, which are never on a pretend GPU."""
    return real_device(tensor).type == "cpu" and tensor.layout == torch.strided


def place_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers makes some masks under `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return place_of_storage(tensor.untyped_storage()) if has_data(tensor) else HOST


def place_of_storage(storage):
    return getattr(storage, "pretend_place", HOST)


def put(storage, place):
    storage.pretend_place = place
    storage.pretend_allocation = _Allocation(place) if is_gpu(place) else None
    recount(storage)


def recount(storage):
    if is_gpu(place_of_storage(storage)):
        storage.pretend_allocation.resize(storage.nbytes())


def place_named(device):
    """Return the place that a `device` argument names, or None for the meta device."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type == "cuda":
        return this_thread.gpu if device.index is None else device.index
    return HOST if device.type == "cpu" else None


def device_at(place):
    return torch.device("cuda", place) if is_gpu(place) else torch.device("cpu")


def is_pinned(tensor):
    address = tensor.untyped_storage().data_ptr()
    was_made_pinned = getattr(tensor.untyped_storage(), "pretend_pinned", False)
    return was_made_pinned or any(start <= address < start + size for start, size in pinned.items())


def tensors_in(value):
    """Return the tensors with data in nested lists, tuples and dictionaries."""
    if isinstance(value, torch.Tensor):
        return [value] if has_data(value) else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
