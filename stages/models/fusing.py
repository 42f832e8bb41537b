"""This module puts Liger's kernels into a model's norms, SwiGLU and RoPE. Each runs only once it has passed a trial."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stages.models.capabilities import dense_mlps

WIDEST = 1 << 16  # Liger's kernels take a row in one block
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # of a difference's norm, over the tensor's
ROPE_FUNCTION = "apply_rotary_pos_emb"  # what an attention layer of transformers calls, in its own module
SWIGLU_PARTS = ("gate_proj", "up_proj", "down_proj")


def has_liger(device: str) -> bool:
    return device == "cuda" and find_spec("liger_kernel") is not None


def liger() -> Any:
    return import_module("stages.internals.liger")


class Fusion:
    """A `Fusion` is one use of a kernel in one layer. It computes plainly until its `state` is "fused".

    In the state "trial", its next call compares the kernel with the layer's own code, at that call's shapes.
    """

    name: str

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain
        self.state: Literal["plain", "trial", "passed", "fused"] = "plain"
        self.objection: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.state == "plain" or kwargs or not self.suits(*args):
            return self.plain(*args, **kwargs)
        if self.state == "fused":
            return self.fused(*args)
        if self.state == "trial":
            try:
                self.objection = self.trial(*args)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the pass must go on, since the other ranks wait in its collectives
                self.objection = f"{type(error).__name__}: {error}"
            self.state = "plain" if self.objection else "passed"
        return self.plain(*args)

    def suits(self, *args: Any) -> bool:
        """Return whether the kernel takes these arguments."""
        raise NotImplementedError

    def fused(self, *args: Any) -> Any:
        raise NotImplementedError

    def trial(self, *args: Any) -> str | None:
        """Return how the kernel differs from the layer's own code, or None."""
        raise NotImplementedError


class NormFusion(Fusion):
    name = "norms"

    def __init__(self, layer: Any, epsilon: float) -> None:
        super().__init__(layer.forward)
        self._layer, self._epsilon, self._offset = layer, epsilon, 0.0

    def suits(self, *args: Any) -> bool:
        return len(args) == 1 and _are_rows(args[0]) and self._layer.weight.shape == args[0].shape[-1:]

    def fused(self, *args: Any) -> Tensor:
        return self._kernel(args[0], self._layer.weight)

    def trial(self, *args: Any) -> str | None:
        weight = self._layer.weight
        self._offset = float(self._own(torch.ones_like(args[0]), torch.zeros_like(weight)).any())  # Gemma's is 1
        # The small rows show where the layer adds its epsilon.
        hidden = noise(args[0], 0)
        hidden.view(-1, hidden.shape[-1])[::2] *= self._epsilon**0.5
        if self._own(hidden, weight.detach()).dtype != hidden.dtype:
            return "the layer's output has another dtype than its input"
        return difference(self._kernel, self._own, [hidden, noise(weight, 1)])

    def _kernel(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return liger().rms_norm(hidden, weight, self._epsilon, self._offset)

    def _own(self, hidden: Tensor, weight: Tensor) -> Tensor:
        stand_in = copy.copy(self._layer)
        vars(stand_in)["weight"] = weight  # the layer's own parameter and its hooks stay untouched
        return type(stand_in).forward(stand_in, hidden)


class SwiGluFusion(Fusion):
    name = "SwiGLU"

    def __init__(self) -> None:
        super().__init__(_plain_swiglu)

    def suits(self, *args: Any) -> bool:
        gate, up = args
        return _are_rows(gate) and (gate.shape, gate.dtype) == (up.shape, up.dtype)

    def fused(self, *args: Any) -> Tensor:
        return liger().swiglu(*args)

    def trial(self, *args: Any) -> str | None:
        return difference(self.fused, self.plain, [3 * noise(args[0], 0), noise(args[1], 1)])


class RopeFusion(Fusion):
    name = "RoPE"

    def suits(self, *args: Any) -> bool:
        if len(args) != 4 or not all(isinstance(one, Tensor) for one in args):
            return False
        query, key, cos, sin = args
        if not (query.dim() == key.dim() == 4 and _are_rows(query) and key.dtype == query.dtype):
            return False
        is_learned = cos.requires_grad or sin.requires_grad  # the kernel gives the angles no gradient
        return not is_learned and cos.shape[:-1] == sin.shape[:-1] == (1, query.shape[2])

    def fused(self, *args: Any) -> tuple[Tensor, Tensor]:
        return liger().rope(*args)

    def trial(self, *args: Any) -> str | None:
        query, key, *angles = args

        def with_angles(rope: Callable[..., Any], query: Tensor, key: Tensor) -> Any:
            return rope(query, key, *(one.float() if query.dtype == torch.float32 else one for one in angles))

        states = [noise(query, 0), noise(key, 1)]
        return difference(partial(with_angles, self.fused), partial(with_angles, self.plain), states)


def add_fusions(model: nn.Module) -> None:
    """Give each layer that a kernel may serve a `Fusion`, as its attribute `fusion`."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
        has_one_weight = [name for name, _ in layer.named_parameters()] == ["weight"]
        if type(layer).__name__.endswith("RMSNorm") and has_one_weight and isinstance(epsilon, float):
            layer.forward = layer.fusion = NormFusion(layer, epsilon)
        elif names := _rope_names(layer):
            _fuse_rope(layer, names)
    mlps: list[Any] = list(dense_mlps(model).values())
    for mlp in filter(_is_plain_swiglu, mlps):
        mlp.fusion = SwiGluFusion()
        mlp.forward = partial(_gated, mlp)


def fusions_of(model: nn.Module) -> list[Fusion]:
    return [fusion for layer in model.modules() if isinstance(fusion := vars(layer).get("fusion"), Fusion)]


def noise(like: Tensor, seed: int) -> Tensor:
    """Return normal numbers in the shape, the dtype and the device of `like`. No global generator is touched."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like)


def difference(
    kernel: Callable[..., Any], plain: Callable[..., Any], inputs: Sequence[Tensor], rounding: float = 0
) -> str | None:
    """Return how `kernel` differs from `plain` in its outputs or its gradients, or None.

    It is tried in fp32, where a slightly other formula shows, and in the inputs' dtype, which is other machine code.
    """
    exact = [tensor.float() for tensor in inputs]
    wanted = _outputs_and_gradients(plain, exact)
    for given in {torch.float32: exact, inputs[0].dtype: inputs}.values():
        for found, expected in zip(_outputs_and_gradients(kernel, given), wanted, strict=True):
            error = float((found - expected).norm() / expected.norm())
            if not error <= TOLERANCE[given[0].dtype] + rounding:
                return f"the kernel differs from the plain path by {error:.2g} of the result's norm"
    return None


def _outputs_and_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*(leaf.clone() for leaf in leaves))  # a kernel may overwrite its inputs
        outputs = [result] if isinstance(result, Tensor) else list(result)
        grads = [noise(output, 2 + number) for number, output in enumerate(outputs)]
        return [tensor.detach().float() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, grads))]


def _are_rows(tensor: Tensor) -> bool:
    return tensor.dtype in TOLERANCE and tensor.numel() > 0 and tensor.shape[-1] <= WIDEST


def _plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


def _gated(mlp: Any, hidden: Tensor) -> Tensor:
    """Replace an MLP's `forward`. It still calls the projections, which LoRA, ZeRO-3 and AutoTP rely on."""
    return mlp.down_proj(mlp.fusion(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _is_plain_swiglu(mlp: Any) -> bool:
    """Return whether `mlp` computes `_gated`, with simple functions for its projections. Some clamp or scale."""
    own = [*mlp.parameters(recurse=False), *mlp.buffers(recurse=False)]
    if own or dict(mlp.named_children()).keys() != {*SWIGLU_PARTS, "act_fn"} or mlp.act_fn.state_dict():
        return False
    gate, up, down = (lambda states: states - 1), (lambda states: 2 * states.flip(0)), (lambda states: states + 3)
    stand_in = copy.copy(mlp)
    vars(stand_in).update(zip(SWIGLU_PARTS, (gate, up, down), strict=True))
    states = torch.tensor([[-1e4, -2.0, 0.5, 1e4], [1e4, 1e4, 3.0, -1e4], [1.5, 0.0, -0.5, 2.0]], device="cpu")
    try:
        return torch.allclose(type(mlp).forward(stand_in, states), down(_plain_swiglu(gate(states), up(states))))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _rope_names(layer: nn.Module) -> dict[str, Any] | None:
    """Return the globals in which the `forward` of `layer` looks its RoPE function up, or None if it calls none."""
    forward = inspect.unwrap(type(layer).forward)
    calls_it = inspect.isfunction(forward) and ROPE_FUNCTION in forward.__code__.co_names
    return forward.__globals__ if calls_it and ROPE_FUNCTION in forward.__globals__ else None


class _RopeSwitch:
    """A `_RopeSwitch` takes the place of a module's RoPE function. Layers with no fusion still get that function."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain
        self.current: ContextVar[Callable[..., Any]] = ContextVar("rope", default=plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current.get()(*args, **kwargs)

    def using(self, fusion: Fusion, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        earlier = self.current.set(fusion)
        try:
            return forward(*args, **kwargs)
        finally:
            self.current.reset(earlier)


def _fuse_rope(layer: Any, names: dict[str, Any]) -> None:
    if not isinstance(names[ROPE_FUNCTION], _RopeSwitch):
        names[ROPE_FUNCTION] = _RopeSwitch(names[ROPE_FUNCTION])
    switch = names[ROPE_FUNCTION]
    layer.fusion = RopeFusion(switch.plain)
    layer.forward = partial(switch.using, layer.fusion, layer.forward)
