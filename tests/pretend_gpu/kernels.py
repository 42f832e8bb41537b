"""Plain forms of the kernels that only CUDA has. Each refuses the arguments that the real one refuses."""

from itertools import pairwise

import torch

from tests.pretend_gpu.faults import fault
from tests.pretend_gpu.memory import MACHINE

aten = torch.ops.aten


def flash_forward(query, key, value, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, _, **given):
    if MACHINE.major_and_minor < (8, 0):
        fault("FlashAttention needs compute capability 8.0")
    if query.dtype not in (torch.bfloat16, torch.float16) or query.shape[-1] % 8 or query.shape[-1] > 256:
        fault(f"FlashAttention does not take heads of {query.shape[-1]} in {query.dtype}")
    for bounds, states, longest in ((query_bounds, query, longest_query), (key_bounds, key, longest_key)):
        if bounds.dtype != torch.int32 or bounds[-1] != len(states) or bounds.diff().max() > longest:
            fault("FlashAttention's bounds must be int32, and agree with the states and the longest length")
    if dropout:
        raise NotImplementedError("the pretend FlashAttention has no dropout")
    output = torch.empty_like(query)
    for queries, keys in _segments(query_bounds, key_bounds):
        q, k, v = _by_head(query.shape[1], query[queries], key[keys], value[keys])
        output[queries] = (_weights(q, k, causal, given) @ v).transpose(0, 1)
    unused = [torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64), torch.zeros(())]
    return output, *unused, torch.zeros(0)


def flash_backward(grad, query, key, value, _output, _sums, query_bounds, key_bounds, *rest, **given):
    causal, heads, key_heads = rest[3], query.shape[1], key.shape[1]
    query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
    for queries, keys in _segments(query_bounds, key_bounds):
        q, k, v, g = _by_head(heads, query[queries], key[keys], value[keys], grad[queries])
        weights, weights_grad = _weights(q, k, causal, given), g @ v.mT
        scores_grad = weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True)) * _scale(q, given)
        query_grad[queries] = (scores_grad @ k).transpose(0, 1)
        key_grad[keys] = (scores_grad.mT @ q).unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1)
        value_grad[keys] = (weights.mT @ g).unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1)
    return query_grad, key_grad, value_grad


def _segments(query_bounds, key_bounds):
    read = torch._C.TensorBase.tolist  # a kernel reads its arguments on the GPU, so the host does not wait
    for queries, keys in zip(pairwise(read(query_bounds)), pairwise(read(key_bounds)), strict=True):
        yield slice(*queries), slice(*keys)


def _by_head(heads, *states):
    """Return each of `states` as [heads, tokens, width] in fp32, with shared heads repeated."""
    return [state.float().transpose(0, 1).repeat_interleave(heads // state.shape[1], 0) for state in states]


def _scale(query, given):
    return given.get("scale") or query.shape[-1] ** -0.5


def _weights(query, key, causal, given):
    """The last query stands at the last key."""
    last = key.shape[1] - query.shape[1]
    seen = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool)
    if causal:
        seen = seen.tril(last)
    window = given.get("window_size_left")
    if window is not None and window >= 0:
        seen = seen.triu(last - window)
    return (query @ key.mT * _scale(query, given)).masked_fill(~seen, -torch.inf).softmax(-1)


def histogram(values, *args, **kwargs):
    """CUDA's histogram also takes integers."""
    return aten.histc.default(values.double(), *args, **kwargs).to(values.dtype)


CUDA_KERNELS = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten.histc.default: histogram,
}
