"""Count how often the host waits for the GPU in a micro-batch and in a decoding step, on the pretend GPU.

Each figure is the difference between a long call and a short one, so what a call does once is left out.
"""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from tabulate import tabulate

from conf.schema import Config, SamplingConfig
from gpu_check.ranks import Ranks
from stages.batch import Batch, Ragged
from stages.engines.allowed import TokenSet, encode_sets
from stages.engines.inputs import ModelInput
from stages.engines.requests import Request
from stages.stage import Context
from tests.pretend_gpu.machine import PretendMachine

ROWS = 4  # of a micro-batch, which holds two groups
MICRO_BATCHES, STEPS = (2, 4), (16, 48)  # in the short call and in the long one
LIMIT_S = 300
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Each piece of work has a function of this module, its arguments, and the most host syncs that it may make.
WORK: dict[str, tuple[str, dict[str, Any], float]] = {
    "a micro-batch of GRPO": ("update", {"op": "ppo_policy_update"}, 0),
    "the same, with top-p and recomputation": (
        "update",
        {"op": "ppo_policy_update", "has_sets": True, "gradient_checkpointing": True},
        0,
    ),
    # DeepSpeed waits for the stream that reduces the gradients, after each backward pass.
    "the same, with ZeRO-3": ("update", {"op": "ppo_policy_update", "zero_stage": 3}, 1),
    "the same, with experts and their balancing loss": (
        "update",
        {"op": "ppo_policy_update", "shape": EXPERTS, "router_loss_coef": 0.01},
        0,
    ),
    "a micro-batch of PPO's critic": ("update", {"op": "ppo_value_update", "head": "value"}, 0),
    "a micro-batch of DPO": ("update", {"op": "dpo_update"}, 0),
    "a micro-batch of inference": ("inference", {}, 0),
    "a decoding step": ("decoding", {}, 1 / 8),
    "the same, with top-p and stop strings": ("decoding", {"top_p": 0.9, "stop": ["never"]}, 1 / 8),
    "the same, with recorded experts": ("decoding", {"shape": EXPERTS}, 1 / 8),
}


def update(op: str, has_sets: bool = False, **settings: Any) -> dict[str, Any]:
    from stages.ops import preference, update

    trainer, stage = _engine("trainer", **settings), getattr(update, op, None) or getattr(preference, op)

    def work(micro_batches: int) -> None:
        config = Config()
        config.algorithm.kl_coef, config.runtime.train_global_batch_size = 0.1, None
        stage(_batch(micro_batches * ROWS, has_sets), Context(config, model=trainer))

    return _for_each(work, MICRO_BATCHES)


def inference() -> dict[str, Any]:
    model = _engine("frozen")
    return _for_each(lambda micro_batches: model.logprobs(_batch(micro_batches * ROWS), 0.7), MICRO_BATCHES)


def decoding(shape: dict[str, Any] | None = None, **sampling: Any) -> dict[str, Any]:
    """The long call has twice as many requests as slots, so some of them join while others are in flight."""
    sampler, settings = _engine("sampler", shape, replays=bool(shape)), SamplingConfig(ignore_eos=True, **sampling)
    prompts = [ModelInput(ids, ids[:0]) for ids in _batch(2 * ROWS)["prompt_ids"]]

    def work(steps: int) -> None:
        waves = 1 if steps == STEPS[0] else 2
        request = partial(Request, max_tokens=steps // waves, sampling=settings, records_sets=True)
        sampler.complete([request(one, seed=seed) for seed, one in enumerate(prompts[: waves * ROWS])])

    return _for_each(work, STEPS)


def _engine(kind: Any, shape: dict[str, Any] | None = None, **settings: Any) -> Any:
    from gpu_check.on_gpu.models import load_engine, save_model

    runtime = {"train_micro_batch_size": ROWS, "generation_batch_size": ROWS}
    return load_engine(kind, save_model(shape), "bf16", runtime=runtime, **settings)


def _batch(rows: int, has_sets: bool = False) -> Batch:
    """Return groups of two, whose prompts begin alike. No row's gradient is 0."""
    random, numbers = np.random.default_rng(0), np.arange(rows)
    prompts = [[5, 6, 7, 10 + row // 2, 9] for row in numbers]
    responses = Ragged.from_rows([random.integers(4, 260, 3 + row % 3) for row in numbers], np.int32)
    names = ("sampler_logprobs", "old_logprobs", "ref_logprobs", "values", "returns")
    columns = {name: responses.like(np.float32(-5 - random.random(len(responses.values)))) for name in names}
    if has_sets:
        sets = [encode_sets([TokenSet(np.array([3, token])) for token in row]) for row in responses]
        columns["allowed"] = Ragged.from_rows(sets, np.int32)
    return Batch(
        {
            "sample_id": numbers,
            "group_id": numbers // 2,
            "chosen": numbers % 2 == 0,
            "advantages": np.float32(1 - 2 * (numbers % 2)),
            "prompt_ids": Ragged.from_rows(prompts, np.int32),
            "response_ids": responses,
            "loss_mask": responses.like(np.ones(len(responses.values), bool)),
            **columns,
        }
    )


def _for_each(work: Callable[[int], object], sizes: tuple[int, int]) -> dict[str, Any]:
    """Return the waits that each further unit of `work` adds, and the lines that make them."""
    from tests.pretend_gpu.waits import counting

    work(sizes[1])  # the first call also captures graphs and sets the optimizer up
    counts = []
    for size in sizes:
        with counting() as waits:
            work(size)
        counts.append(Counter(waits))
    added = {wait: count / (sizes[1] - sizes[0]) for wait, count in (counts[1] - counts[0]).items()}
    return {
        "uploads": sum(count for wait, count in added.items() if wait.is_upload),
        "syncs": sum(count for wait, count in added.items() if not wait.is_upload),
        "lines": [f"{count:g} x {wait.reason} ({wait.line})" for wait, count in added.items()],
    }


def main() -> int:
    rows, misses = [], []
    with tempfile.TemporaryDirectory() as folder:
        machine = PretendMachine(os.path.join(folder, "faults"))
        with mock.patch.dict(os.environ, machine.environment(), clear=True), closing(Ranks(1)) as ranks:
            ranks.join(LIMIT_S)
            for name, (function, arguments, most_syncs) in WORK.items():
                (found,) = ranks.call(f"benchmarks.gpu_waits:{function}", arguments, LIMIT_S)
                rows.append((name, found["uploads"], 0, found["syncs"], most_syncs))
                if found["uploads"] or found["syncs"] > most_syncs:
                    misses += ["", f"Above its target: {name}", *found["lines"]]
    print(tabulate(rows, ["In", "blocking uploads", "target", "host syncs", "target"], "github"), *misses, sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
