"""CUDA's rules for an operator: which devices its tensors may be on, and whether the host waits for it."""

import torch

from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.graphs import host_waits
from tests.pretend_gpu.memory import HOST, device_at, is_gpu, is_pinned, place_of, tensors_in

COPIES = {"copy_", "_foreach_copy_", "fill_"}  # which may cross devices
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # whose indices may be on the host
SHAPE_ONLY = {"is_same_size", "_has_compatible_shallow_copy_type", "is_set_to"}
# The host needs the value of their result, or its shape depends on the data.
WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}


def written_by(operator, args, kwargs):
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def check(operator, args, kwargs):
    """Raise a fault if CUDA would refuse this call, in which at least one tensor is on a GPU."""
    name = operator.overloadpacket.__name__
    if name in SHAPE_ONLY:
        return
    if operator.namespace == "mkldnn":
        fault(f"{operator} has no kernel for a GPU")
    if not (operator.is_view or name.startswith(("new_", "resize", "set_")) or name.endswith("_like")):
        _check_memory(operator, tensors_in([args, kwargs]))
    if name in COPIES:
        _check_copy(args, kwargs)
    elif name in INDEXING:
        _check_indexing(operator, args)
    else:
        _check_devices(operator, _bound_to_a_device(operator, args, kwargs))
    has_unknown_size = operator is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if name in WAITING or has_unknown_size:
        host_waits(name)


def _check_memory(operator, tensors):
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in tensors):
        fault(f"{operator} uses a tensor whose memory has been freed")


def _bound_to_a_device(operator, args, kwargs):
    """A kernel takes a host tensor with no dimensions as a number, unless it writes to it or has it in a list."""
    bound = written_by(operator, args, kwargs) if operator._schema.is_mutable else []
    lists_take_numbers = operator.overloadpacket.__name__.startswith("_foreach")
    for argument in (*args, *kwargs.values()):
        takes_a_number = isinstance(argument, torch.Tensor) or lists_take_numbers
        for tensor in tensors_in(argument):
            if tensor.dim() or is_gpu(place_of(tensor)) or not takes_a_number:
                bound.append(tensor)
    return bound


def _check_devices(operator, tensors):
    places = {place for place in map(place_of, tensors) if is_gpu(place) or place == HOST}
    if len(places) > 1:
        devices = " and ".join(sorted(str(device_at(place)) for place in places))
        fault(f"tensor on the wrong device: {operator} got tensors on {devices}")


def _check_copy(args, kwargs):
    non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
    for target, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=False):
        is_a_number = not source.dim() and target.dim() and is_gpu(place_of(target))
        on_the_host = [tensor for tensor in (target, source) if place_of(tensor) == HOST]
        if on_the_host and not is_a_number and not (non_blocking and is_pinned(on_the_host[0])):
            host_waits("a copy between the host and the GPU", is_upload=place_of(source) == HOST)


def _check_indexing(operator, args):
    indexed, indices = args[0], tensors_in(args[1])
    values = [value for value in tensors_in(args[2:]) if value.dim()]
    _check_devices(operator, [indexed, *values, *(index for index in indices if is_gpu(place_of(index)))])
    if any(place_of(index) == HOST for index in indices):
        host_waits("indices are copied from the host", is_upload=True)
    fills_with_a_number = len(args) > 2 and place_of(args[2]) == HOST
    has_a_mask = any(index.dtype == torch.bool for index in indices)
    if has_a_mask and not fills_with_a_number:
        host_waits("indexing by a mask")
    if fills_with_a_number and not has_a_mask:
        host_waits("the value to put is copied from the host", is_upload=True)
