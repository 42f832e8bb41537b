"""The Python side of tensors: what they say of their device, how they are made on one, and how they move."""

from functools import wraps

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu import memory
from tests.pretend_gpu.dispatch import creating_on
from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.graphs import host_waits
from tests.pretend_gpu.memory import device_at, is_gpu, place_named, place_of, place_of_storage, put, real_device

FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace", "scalar_tensor"),
    *("rand", "randn", "randint", "randperm", "tril_indices", "triu_indices"),
)
LIKE_ANOTHER = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
NEW_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")

TensorBase, StorageBase = torch._C.TensorBase, torch._C.StorageBase
_tensor, _as_tensor, _Generator = torch.tensor, torch.as_tensor, torch.Generator


def _device(tensor):
    place = place_of(tensor)
    return device_at(place) if is_gpu(place) else real_device(tensor)


def _default_device():
    contexts = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else "cpu"


def _placing(factory, follows_its_argument):
    """Only here, in Python, can a tensor that is meant for the host be told from a helper that C++ code makes."""

    @wraps(factory)
    def create(*args, device=None, pin_memory=False, **kwargs):
        if device is None:
            like_another = follows_its_argument and args
            device = args[0].device if like_another else _default_device()
        place = place_named(device)
        if place is None:
            return factory(*args, device=device, **kwargs)
        with creating_on(place), torch._C.DisableTorchFunction():
            tensor = factory(*args, device="cpu", **kwargs)
        return _pinned(tensor) if pin_memory else tensor

    return create


def _from_data(factory):
    @wraps(factory)
    def create(data, dtype=None, device=None, *, pin_memory=False, requires_grad=False):
        if device is None:
            device = data.device if isinstance(data, Tensor) else _default_device()
        if isinstance(data, Tensor):
            tensor = data if factory is _as_tensor else data.detach().clone()
            tensor = tensor.to(device, dtype or data.dtype)
        elif place_named(device) is None:
            tensor = factory(data, dtype=dtype, device=device)
        else:
            tensor = factory(data, dtype=dtype, device="cpu").to(device)
        if requires_grad:
            tensor.requires_grad_()
        return _pinned(tensor) if pin_memory else tensor

    return create


def _new_tensor(tensor, data, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype or tensor.dtype, tensor.device if device is None else device, **kwargs)


def _pinned(tensor):
    tensor.untyped_storage().pretend_pinned = True
    return tensor


def _pin_memory(tensor, *_, **__):
    if tensor.is_cuda:
        fault("tensor on the wrong device: only a tensor on the host can be pinned")
    return tensor if memory.is_pinned(tensor) else _pinned(tensor.clone())


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_named(tensor.device)
        with creating_on(place):
            return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.origin), None


def _to(tensor, *args, copy=False, **kwargs):
    if len(args) == 4:
        *args, copy = args
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and type(args[0]) is int:
        args = device_at(args[0]), *args[1:]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = device_at(kwargs["device"])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    conversion = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    if device is None:
        return TensorBase.to(tensor, copy=copy, **conversion)
    place = place_named(device)
    if place is None or not memory.has_data(tensor):
        return TensorBase.to(tensor, device=device, copy=copy, **conversion)
    if place == place_named(tensor.device):
        return TensorBase.to(tensor, copy=copy, **conversion)
    if not (non_blocking and memory.is_pinned(tensor)):
        host_waits("a copy between the host and the GPU", is_upload=is_gpu(place))
    return TensorBase.to(_Move.apply(tensor, place), **conversion)


def _cuda(tensor, device=None, non_blocking=False):
    return tensor.to("cuda" if device is None else device, non_blocking=non_blocking)


def _numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        fault("tensor on the wrong device: NumPy cannot read a tensor on a GPU")
    with _disable_current_modes():
        return TensorBase.numpy(tensor, force=force)


def _tolist(tensor):
    if tensor.is_cuda:
        host_waits("tolist")
    with _disable_current_modes():
        return TensorBase.tolist(tensor)


def _init_subclass(subclass):
    """Under a dispatch mode, torch's own constructor cannot make a subclass of Tensor, such as its causal mask."""

    def new(cls, *args, **kwargs):
        with _disable_current_modes():
            return TensorBase.__new__(cls, *args, **kwargs)

    if subclass.__new__ is TensorBase.__new__:
        subclass.__new__ = staticmethod(new)


def _storage_device(storage):
    place = place_of_storage(storage)
    return device_at(place) if is_gpu(place) else StorageBase.device.__get__(storage)


def _resize_storage(storage, size):
    was_freed = not storage.nbytes()
    with _disable_current_modes():
        StorageBase.resize_(storage, size)
        if was_freed and is_gpu(place_of_storage(storage)):
            storage.fill_(0xFF)  # NaN in every float type: memory that comes back does not hold its old values
    memory.recount(storage)
    return storage


def _clone_storage(storage):
    with _disable_current_modes():
        clone = UntypedStorage(storage.nbytes(), device=StorageBase.device.__get__(storage)).copy_(storage)
    put(clone, place_of_storage(storage))
    return clone


def _group_by_device_and_dtype(lists, with_indices=False):
    """The optimizers ask C++ for these groups, which would name the CPU as every tensor's device."""
    groups = {}
    for index, first in enumerate(lists[0]):
        members, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for own, tensors in zip(members, lists, strict=True):
            own += tensors[index : index + 1]
        if with_indices:
            indices.append(index)
    return groups


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return _Generator("cpu")


def install():
    _device_constructors()  # `with torch.device(...)` knows the factories from this cached set of the real ones
    for name in (*FACTORIES, *LIKE_ANOTHER):
        setattr(torch, name, _placing(getattr(torch, name), name in LIKE_ANOTHER))
    for name in NEW_METHODS:
        setattr(Tensor, name, _placing(getattr(Tensor, name), True))
    torch.tensor, torch.as_tensor, Tensor.new_tensor = _from_data(_tensor), _from_data(_as_tensor), _new_tensor
    torch.Generator = Generator
    torch._C._group_tensors_by_device_and_dtype = _group_by_device_and_dtype

    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda tensor: is_gpu(place_of(tensor)))
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: place_of(tensor) if tensor.is_cuda else -1
    Tensor.to, Tensor.cuda = _to, _cuda
    Tensor.cpu = lambda tensor, **kwargs: tensor.to("cpu", **kwargs)
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor.pin_memory, Tensor.is_pinned = _pin_memory, memory.is_pinned
    Tensor.numpy, Tensor.tolist = _numpy, _tolist
    Tensor.record_stream = lambda tensor, stream: None
    Tensor.__init_subclass__ = classmethod(_init_subclass)

    UntypedStorage.device = property(_storage_device)
    UntypedStorage.resize_, UntypedStorage.clone = _resize_storage, _clone_storage
