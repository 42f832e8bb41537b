"""These functions check what a walk leaves out: fused kernels, turns, offloads, traffic between GPUs, and SGLang."""

import gc
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from conf.schema import SamplingConfig
from conf.schema.sglang import SglangConfig
from gpu_check.on_gpu import work
from gpu_check.on_gpu.comparing import Reference, Tolerances, expect, expect_identical
from gpu_check.on_gpu.models import (
    SMALL_LLAMA,
    best_dtype,
    from_first_rank,
    load_engine,
    save_model,
    wait_for_all_ranks,
)
from stages.batch import Batch
from stages.distributed.process_group import open_store
from stages.distributed.transfer import WeightChannel, checksums
from stages.engines.base import Outputs
from stages.engines.formats import Dtype
from stages.engines.inputs import ModelInput
from stages.engines.requests import Completion, Request
from stages.models.fusing import fusions_of

WIDE = {"hidden_size": 1024}  # its copies last long enough to overlap with other work, and its collectives are timed
# Many heads make the cache large, so that its release stands out from whatever else happens on the GPU.
MANY_HEADS = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 16}
CACHE_TOKENS = 65536
# Gemma 2's norms have an offset and feed the residual, and its logits are capped.
FUSED = {"llama": {"norms", "RoPE", "SwiGLU"}, "gemma2": {"norms", "RoPE"}}


def fused_kernels(families: Sequence[str] = tuple(FUSED), dtype: Dtype | None = None, **settings: Any) -> str:
    """Check that a trainer takes Liger's kernels, and gets the plain path's log-probabilities and gradients."""
    dtype = dtype or best_dtype()
    compare, batch = Tolerances(dtype), work.fixed_batch()

    def loss(micro_batch: Batch, outputs: Outputs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        assert outputs.logprobs is not None  # with the entropy, the head would not be fused
        return work.summed_loss(micro_batch, outputs.logprobs, torch.zeros_like(outputs.logprobs)), {}

    for family in families:
        path, results = save_model({"model_type": family}), []
        for fast_paths in (True, False):
            trainer = load_engine("trainer", path, dtype, runtime={"fast_paths": fast_paths}, **settings)
            fused = {fusion.name for fusion in fusions_of(trainer.network.model) if fusion.state == "fused"}
            fused |= {"head"} if trainer.network.logit_transform.fused else set()
            due = FUSED[family] | {"head"} if fast_paths else set()
            expect(fused == due, f"{family}: the fused kernels are {sorted(fused)}. {' '.join(trainer.warnings)}")
            logprobs = trainer.logprobs(batch, work.TEMPERATURE).values
            trainer.step(batch, loss)
            state = work.optimizer_state(trainer)
            results.append((logprobs, {name: state[name] for name in state if name.startswith("exp_avg/")}))
        (logprobs, gradients), (plain_logprobs, plain_gradients) = results
        compare.logprobs(family, logprobs, plain_logprobs)
        compare.gradients(family, gradients, plain_gradients)
    return compare.summary()


def turns() -> str:
    """Check that a second turn attends to the first one's cached states, which takes another kernel than a prompt."""
    path, compare = save_model(), Tolerances(best_dtype())
    sampler, reference = load_engine("sampler", path, best_dtype()), Reference(path)
    sampler.open_stream(rollouts=3)
    contexts = work.PROMPTS[:3]
    for is_later in (False, True):
        replies = _complete(sampler, contexts)
        expected = reference.logprobs(work.batch_of(contexts, [reply.ids for reply in replies]))
        compare.logprobs("turn", np.concatenate([reply.logprobs for reply in replies]), expected)
        expect(not is_later or all(reply.cached_tokens for reply in replies), "a later turn used no cached states")
        tool_result = work.random_tokens(3)
        contexts = [np.concatenate([ids, reply.ids, tool_result]) for ids, reply in zip(contexts, replies, strict=True)]
    sampler.close_stream()
    return compare.summary()


def _complete(sampler: Any, contexts: list[np.ndarray]) -> list[Completion]:
    sampling = SamplingConfig(temperature=work.TEMPERATURE, ignore_eos=True)
    requests = [Request(ModelInput(ids, ids[:0]), work.NEW_TOKENS, seed, sampling) for seed, ids in enumerate(contexts)]
    ended = sampler.exchange(dict(enumerate(requests)))
    while len(ended) < len(contexts):
        ended |= sampler.exchange({})
    return [ended[row] for row in range(len(contexts))]


def offload(place: str, zero_stage: int) -> str:
    """Offload a trainer and bring it back in a second thread, as a run does, while another model computes."""
    dtype = best_dtype() if zero_stage else "fp32"  # in bf16, stage 0 would run as stage 2
    trainer = load_engine("trainer", save_model(WIDE), dtype, runtime={"offload_to": place}, zero_stage=zero_stage)
    other_path, batch = save_model(), work.fixed_batch()
    other, expected = load_engine("frozen", other_path, dtype), Reference(other_path).logprobs(batch)
    compare = Tolerances(dtype)

    def infer() -> None:
        compare.logprobs("the other model", other.logprobs(batch, work.TEMPERATURE).values, expected)

    work.train(trainer, batch)
    infer()
    state, weights, sizes = work.optimizer_state(trainer), work.weights_of(trainer), trainer.measured_bytes()
    held = [_bytes_in_use()]
    with ThreadPoolExecutor(1) as thread:
        for move in (trainer.offload, trainer.onload):
            moving = thread.submit(move, ["weights", "optimizer"])
            infer()
            moving.result()
            held.append(_bytes_in_use())
    freed, due = held[0] - held[1], sizes["weights"] + sizes["optimizer"]
    expect(freed >= due, f"the offload freed {freed} bytes of {due}")
    expect(place == "disk" or trainer.buffers["weights"]._host.is_pinned(), "the copy on the host is not pinned")
    expect_identical("weights after an offload", work.weights_of(trainer), weights)
    expect_identical("optimizer after an offload", work.optimizer_state(trainer), state)
    expect(not work.train(trainer, batch).skipped, "the gradient after an offload is not finite")
    return f"freed {freed / 2**20:.0f} MiB"


def _bytes_in_use() -> int:
    gc.collect()
    return int(torch.cuda.memory_allocated())


def timed_collectives(zero_stage: int) -> None:
    trainer = load_engine("trainer", save_model(WIDE), "fp32", zero_stage=zero_stage)
    work.train(trainer, work.fixed_batch())
    expect(trainer.meter.transmit_s > 0, "an update's collectives took no time")


def broadcast(through: str) -> None:
    """Send the first rank's weights to the second, as a sync between worker groups does."""
    model = load_engine("frozen", save_model(), "fp32")
    weights, (bucket,) = work.weights_of(model), model.weight_buckets()
    expect(checksums(bucket) == checksums(list(weights.items())), "a checksum differs between the GPU and the CPU")
    is_sender = dist.get_rank() == 0
    port = from_first_rank(open_store("127.0.0.1") if is_sender else None)
    channel = WeightChannel("127.0.0.1", port, dist.get_rank(), 2, through, timeout_s=60)
    if is_sender:
        channel.send([bucket])
    else:
        for _, tensor in bucket:
            tensor.zero_()
        model.receive_weights(channel.receive(), 1)
    channel.close()
    expect_identical("weights after a broadcast", work.weights_of(model), weights)


def sglang() -> str:
    """Offload one SGLang server on all the ranks' GPUs for an update, and sync it, as an episode does."""
    path, compare, ranks = save_model(MANY_HEADS), Tolerances("bf16"), dist.get_world_size()
    shape = SMALL_LLAMA | MANY_HEADS
    token_values = 2 * math.prod(shape[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_dim"))
    trainer = load_engine("trainer", path, "bf16", zero_stage=3)
    # The cache has a size of its own, so the fraction only has to leave room for it on the smallest GPU.
    server = SglangConfig(memory_fraction=0.8, args=[f"--max-total-tokens={CACHE_TOKENS}"])
    with closing(load_engine("sglang", path, "bf16", tensor_model_parallel_size=ranks, sglang=server)) as policy:
        for version in (1, 2):
            freed, due = _freed_by_offload(policy), CACHE_TOKENS * token_values * torch.bfloat16.itemsize / ranks
            expect(freed > 0.8 * due, f"SGLang freed {freed / 2**20:.0f} MiB, and its cache has {due / 2**20:.0f}")
            work.train(trainer, work.fixed_batch())
            policy.onload(["weights"])
            policy.receive_weights(trainer.weight_buckets(), version)
            policy.onload(["kv_cache"])
            batch, sampled = work.sample(policy, work.PROMPTS if policy.server else [])
            expected = trainer.logprobs(batch, work.TEMPERATURE).values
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
