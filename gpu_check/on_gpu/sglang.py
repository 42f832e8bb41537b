"""SGLang as an episode uses it: the server's memory goes for the update, and a sync fills its weights again."""

from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from conf.schema.sglang import SglangConfig
from gpu_check.on_gpu.comparing import Tolerances, expect
from gpu_check.on_gpu.models import load_engine, save_model, wait_for_all_ranks
from gpu_check.on_gpu.work import PROMPTS, TEMPERATURE, fixed_batch, sample, train

# Many heads make the cache large, so that its release stands out from whatever else happens on the GPU.
SHAPE = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
LAYERS = 2
CACHE_TOKENS = 65536
CACHE_BYTES = CACHE_TOKENS * LAYERS * 2 * SHAPE["num_key_value_heads"] * SHAPE["head_dim"] * torch.bfloat16.itemsize


def frees_memory_and_takes_weights() -> str:
    """Offload one SGLang server on all the ranks' GPUs for an update, and sync it, as an episode does."""
    path, compare, ranks = save_model(SHAPE | {"num_hidden_layers": LAYERS}), Tolerances("bf16"), dist.get_world_size()
    trainer = load_engine("trainer", path, "bf16", zero_stage=3)
    # The cache has a size of its own, so the fraction only has to leave room for it on the smallest GPU.
    server = SglangConfig(memory_fraction=0.8, args=[f"--max-total-tokens={CACHE_TOKENS}"])
    with closing(load_engine("sglang", path, "bf16", tensor_model_parallel_size=ranks, sglang=server)) as policy:
        for version in (1, 2):
            freed, due = _freed_by_offload(policy), CACHE_BYTES / ranks
            expect(freed > 0.8 * due, f"SGLang freed {freed / 2**20:.0f} MiB, and its cache has {due / 2**20:.0f}")
            train(trainer, fixed_batch())
            policy.onload(["weights"])
            policy.receive_weights(trainer.weight_buckets(), version)
            policy.onload(["kv_cache"])
            batch, sampled = sample(policy, PROMPTS if policy.server else [])
            expected = trainer.logprobs(batch, TEMPERATURE).values
            if policy.server:
                compare.logprobs(f"SGLang after sync {version}", sampled, expected)
    return f"freed {freed / 2**20:.0f} MiB; {compare.summary()}"


def _freed_by_offload(policy: Any) -> int:
    wait_for_all_ranks()  # only the first rank waits for the server
    before = torch.cuda.mem_get_info()[0]
    wait_for_all_ranks()
    policy.offload(policy.spec.parts)
    wait_for_all_ranks()
    return int(torch.cuda.mem_get_info()[0] - before)
