"""This module uses private APIs to make torch's meta device stand in for a GPU, in a process group with no peers.

A meta tensor has a shape and a storage of the right size, but no data.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
LARGEST_HOST_TENSOR = 1 << 26  # elements
COLLECTIVES = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], "all-reduce"),
    **dict.fromkeys(["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"], "all-gather"),
    **dict.fromkeys(["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], "reduce-scatter"),
    **dict.fromkeys(["alltoall_", "alltoall_base_"], "all-to-all"),
    **{"broadcast_": "broadcast", "reduce_": "reduce"},
}


class MetaDevice(TorchDispatchMode):
    """`MetaDevice` answers what a meta tensor cannot: every value reads as 0, and experts are chosen equally often.

    `on_result` gets each operator's meta tensors, and `on_collective` a collective's name, ranks and bytes.
    """

    def __init__(self, on_result: Callable[[Tensor, bool], None], on_collective: Callable[[str, int, int], None]):
        super().__init__()
        self._on_result, self._on_collective = on_result, on_collective
        self._layouts: dict[Any, Any] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "c10d":
            return self._collective(operator, args, kwargs)
        if (answer := _answer(operator, args, kwargs)) is not None:
            return answer
        result = self._compute(operator, args, kwargs)
        # ZeRO 1 and 2 remember the parameters' shapes in tensors that are on the meta device on a GPU too.
        is_placeholder = operator is aten.zeros_like.default and "device" in kwargs and "dtype" not in kwargs
        for tensor in _tensors(result):
            if tensor.is_meta:
                self._on_result(tensor, is_placeholder)
        return result

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and cache its result's shape. Many meta kernels are slow, and every layer repeats them."""
        effect = _effect(operator)
        if effect is None or not (args and all(tensor.is_meta for tensor in _tensors(args))):
            return operator(*args, **kwargs)
        key = (operator, _signature(args), _signature(tuple(kwargs.items())))
        if key in self._layouts:
            return args[0] if effect == "in place" else _from_layout(self._layouts[key])
        result = operator(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in _tensors(args)}
        if effect == "in place":
            self._layouts[key] = None
        elif all(tensor.is_meta and tensor.untyped_storage() not in given for tensor in _tensors(result)):
            self._layouts[key] = _layout(result)
        return result

    def _collective(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = COLLECTIVES.get(operator.overloadpacket.__name__)
        if name and any(tensor.is_meta for tensor in _tensors(args)):
            group = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
            size = max(sum(tensor.nbytes for tensor in _tensors(argument)) for argument in args)
            self._on_collective(name, dist.ProcessGroup.unbox(group).size(), size)
        result = operator(*args, **kwargs)
        if name == "all-to-all" and isinstance(args[0], Tensor) and args[0].is_cpu:  # the peers' counts are like ours
            args[0].copy_(args[1])
        return result


def _answer(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a made-up result for an operator that needs data, or None for any other."""
    if operator is aten._local_scalar_dense.default and args[0].is_meta:
        return torch.zeros((), dtype=args[0].dtype).item()
    if operator is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
    if operator is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
        return args[0].zero_() if args[0].is_contiguous() else args[0]
    # ZeRO-3 moves all its shards through host memory as it starts. That buffer gets one element for all its places.
    is_on_host = str(kwargs.get("device")) == "cpu"
    if operator is aten.empty.memory_format and is_on_host and math.prod(args[0]) > LARGEST_HOST_TENSOR:
        return torch.empty_strided(args[0], [0] * len(args[0]), dtype=kwargs.get("dtype"))
    if operator is aten.bincount.default and args[0].is_meta:
        bins = args[2]
        return len(args[0]) // bins + (torch.arange(bins) < len(args[0]) % bins)
    return None


@cache
def _effect(operator: Any) -> str | None:
    """Return "new" if an operator only makes tensors, "in place" if it only fills its first argument, else None."""
    schema = operator._schema
    if not schema.returns or not all("Tensor" in str(result.type) for result in schema.returns):
        return None
    if not any(entry.alias_info for entry in (*schema.arguments, *schema.returns)):
        return "new"
    fills = schema.name.endswith("_") and len(schema.returns) == 1 and torch.Tag.inplace_view not in operator.tags
    return "in place" if fills and schema.name != "aten::set_" else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _layout(result: Any) -> Any:
    if isinstance(result, Tensor):
        return {"size": result.shape, "stride": result.stride(), "dtype": result.dtype}
    return result and type(result)(map(_layout, result))


def _from_layout(layout: Any) -> Any:
    if isinstance(layout, dict):
        return torch.empty_strided(**layout, device="meta")
    return layout and type(layout)(map(_from_layout, layout))


def backward_node() -> str | None:
    """Return the name of the node that autograd is differentiating now."""
    node = torch._C._current_autograd_node()
    return str(node.name()) if node else None


@cache
def use_cuda_kernels() -> Any:
    """Make RMSNorm and attention allocate as on CUDA. The meta versions hold intermediates that CUDA's never do."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("rms_norm", _rms_norm, "AutogradMeta")
    library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
    return library


def _rms_norm(states: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    return _FusedRmsNorm.apply(states, weight)


class _FusedRmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(states, weight, states.new_empty(states.shape[:-1], dtype=torch.float32))
        return states.new_empty(states.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        _, weight, _ = ctx.saved_tensors
        return grad.new_empty(grad.shape), torch.empty_like(weight) if ctx.needs_input_grad[1] else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Allocate as CUDA would. Only FlashAttention lets heads share keys, and it takes neither a mask nor fp32."""
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)
    if query.shape[1] != key.shape[1] and (mask is not None or query.dtype == torch.float32):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, attn_mask=mask)[0]


def join_fake_group(world_size: int) -> None:
    """Join, as rank 0, a process group in which each collective returns at once."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

    dist.init_process_group("cpu:fake,meta:fake", store=dist.HashStore(), rank=0, world_size=world_size)


def allow_fused_adamw() -> None:
    """Make torch accept a fused optimizer on the meta device."""
    optimizers: Any = import_module("torch.optim.optimizer")
    optimizers._get_fused_kernels_supported_devices = lambda: ["meta"]


def use_meta_accelerator() -> None:
    """Have DeepSpeed put its tensors on the meta device. As on a CPU, it then uses no streams."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class MetaAccelerator(CPU_Accelerator):
        def device_name(self, device_index: int | None = None) -> str:
            return "meta"

        current_device_name = device_name

        def on_accelerator(self, tensor: Tensor) -> bool:
            return tensor.is_meta

        def available_memory(self, device_index: int | None = None) -> int:
            return 2**62

    set_accelerator(MetaAccelerator())
    # It compares the ranks' orders of layers by their values.
    coordinator: Any = import_module("deepspeed.runtime.zero.partitioned_param_coordinator")
    coordinator.assert_ints_same_as_other_ranks = lambda _: None
    # torch has no autocast for the meta device, so it refuses to say whether that is on.
    linear: Any = import_module("deepspeed.runtime.zero.linear")
    linear._get_autocast_device_type = lambda _: "cpu"
