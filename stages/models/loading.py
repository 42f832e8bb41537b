"""Loads a model one tensor at a time, each straight into this rank's shard."""

import re

import torch
from torch import Tensor, nn

from stages.distributed.offload import release_memory
from stages.distributed.tensor_parallel import split_layers
from stages.distributed.weights import Weights
from stages.distributed.zero import shard_parameter
from stages.engines.base import ModelSpec, RankContext
from stages.internals.transformers import kept_in_fp32
from stages.model_files.folders import model_folder
from stages.model_files.tensors import DTYPES
from stages.models.checks import check_model
from stages.models.network import Network
from stages.models.skeleton import Skeleton, build_skeleton
from stages.seeds import derive_seed


def load_network(spec: ModelSpec, rank_context: RankContext) -> Network:
    folder = model_folder(spec.settings)
    check_model(spec)
    skeleton = build_skeleton(spec, folder, rank_context.config.runtime.fast_paths)
    model = skeleton.model  # in eval mode for good: dropout would make one policy's ratio to itself differ from 1
    add_gradient_hooks, tp_dims = split_layers(model, spec) if spec.tp_size > 1 else (None, {})
    weights = Weights(model, rank_context, tp_dims, spec.tp_size)
    _fill_parameters(skeleton, weights, spec, rank_context)
    _fill_buffers(skeleton, rank_context)
    if add_gradient_hooks:
        add_gradient_hooks()
    return Network(skeleton, weights, spec, rank_context)


def _fill_parameters(skeleton: Skeleton, weights: Weights, spec: ModelSpec, rank_context: RankContext) -> None:
    for name, weight in weights.items():
        parameter = weight.parameter
        data = torch.empty(parameter.shape, dtype=DTYPES[spec.dtype], device=rank_context.device)
        if rank_context.rank == 0 or not spec.sharded_forward:  # ZeRO-3 sends rank 0's to the others
            if stored := skeleton.stored_as.get(name):
                whole = skeleton.layout.read(stored[0])
            else:
                seed = derive_seed(rank_context.config.runtime.seed, str(spec.settings.path), name)
                whole = _new_tensor(name, weight.shape, seed)
            data.copy_(weight.block_of(whole))
            del whole
        filled = nn.Parameter(data, parameter.requires_grad)
        vars(filled).update(vars(parameter))
        torch.utils.swap_tensors(parameter, filled)  # in place, so tied weights stay tied
        if spec.sharded_forward:
            del data, filled
            shard_parameter(parameter, spec, rank_context)
            release_memory("cpu")  # or the whole tensors stay resident as holes between the shards


def _fill_buffers(skeleton: Skeleton, rank_context: RankContext) -> None:
    layout, in_fp32 = skeleton.layout, kept_in_fp32(skeleton.model)
    for name, buffer in skeleton.model.named_buffers():
        if name in layout:
            dtype = torch.float32 if any(re.search(pattern, name) for pattern in in_fp32) else buffer.dtype
            buffer.data = layout.read(name).to(dtype, copy=True)
        buffer.data = buffer.to(rank_context.device)


def _new_tensor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    generator, tensor = torch.Generator().manual_seed(seed), torch.zeros(shape)
    if ".lora_A." in name:
        return tensor.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
    # A small head, so that the first values are near 0 even where hidden states are large.
    return tensor.normal_(std=1 / (shape[1] + 1), generator=generator) if name == "score.weight" else tensor
