"""The planner's seconds beside those that other projects have published: `python -m benchmarks.published_times`.

Each row is planned with Rota's nearest layout. docs/planning.md has the sources, and what they leave unsaid.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from conf.catalog import shipped_configs
from conf.load import load_config
from flows.plan.estimates.timing import with_timing
from flows.plan.hardware import plan_for

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}  # where it is not as the 8B
MATHS_RESPONSE = 2000  # tokens. The source does not say, so it is fitted to the training time on 32 GPUs
COLUMNS = {"generate": ("generation",), "log-probs": ("old_logprobs", "reference"), "train": ("policy_update",)}


@dataclass(frozen=True)
class Row:
    name: str
    settings: list[str]
    published: dict[str, float]


def grpo(path: str, gpus: int, gpu: str, server_tp: int, samples: int, mini_batch: int, *more: str) -> list[str]:
    sharded = [
        f"models.{name}.{setting}"
        for name in ("reference", "ppo_policy")
        for setting in (f"num_gpu={gpus}", "zero_stage=3")
    ]
    return [
        *("workflow=grpo", "cluster=1x8", f"cluster.num_nodes={gpus // 8}", f"cluster.gpu={gpu}", *sharded),
        *(f"models.policy.path={path}", f"models.policy.num_gpu={gpus}", "models.reward.function=math"),
        *(f"models.policy.tensor_model_parallel_size={server_tp}", "models.ppo_policy.gradient_checkpointing=true"),
        *(f"runtime.sample_per_episode={samples}", f"runtime.train_global_batch_size={mini_batch}"),
        *("runtime.max_tokens_per_pass=16384", "runtime.train_micro_batch_size=64", "runtime.generation_batch_size=64"),
        "models.reward.num_cpu=16",
        "workflow.samples_per_prompt=1",  # none of these trainers computes a group's prompt only once
        "workflow.stages.advantage.op=discounted_returns",
        *more,
    ]


def rows(folder: Path) -> list[Row]:
    """Qwen2 7B and Qwen2.5-Math 7B have the dimensions of Qwen2.5 7B."""
    small = shipped_configs()["Qwen/Qwen3-8B"] | QWEN3_4B
    (folder / "config.json").write_text(json.dumps(small | {"max_position_embeddings": 262144}))

    def lengths(prompt: int, response: int, limit: int) -> list[str]:
        return [f"plan.prompt_tokens={prompt}", f"plan.response_tokens={response}", f"sampling.max_new_tokens={limit}"]

    def long_maths(gpus: int, *seconds: float) -> Row:
        settings = [*lengths(150, MATHS_RESPONSE, 28672), "algorithm.kl_coef=0", "cluster.gpu_memory_gb=95"]
        published = dict(zip((*COLUMNS, "step"), seconds, strict=True))
        return Row(
            f"Qwen2.5-Math 7B, {gpus} H20",
            grpo("Qwen/Qwen2.5-7B-Instruct", gpus, "h20", 4, 8192, 512, *settings),
            published,
        )

    def trainer_alone(tokens: int, seconds: float) -> Row:
        settings = [
            *("workflow=sft", "cluster=1x8", f"models.policy.path={folder}", "runtime.sample_per_episode=8"),
            "models.policy={num_gpu:8,zero_stage:3,gradient_checkpointing:true}",
            *(f"data.max_tokens={tokens}", "plan.prompt_tokens=1", f"plan.response_tokens={tokens}"),
        ]
        return Row(f"Qwen3 4B, 8 H100, {tokens:,} tokens", settings, {"train": seconds})

    return [
        Row(
            "Llama 3.1 8B, 8 H100",
            grpo("meta-llama/Llama-3.1-8B-Instruct", 8, "h100", 1, 2048, 512, *lengths(150, 777, 4096)),
            {"generate": 57, "log-probs": 19, "train": 38, "sync": 4, "step": 122},
        ),
        Row(
            "Qwen2 7B, 8 H20",
            grpo(
                "Qwen/Qwen2.5-7B-Instruct", 8, "h20", 2, 5120, 1280, *lengths(93, 153, 1024), "cluster.gpu_memory_gb=95"
            ),
            {"generate": 32.3, "log-probs": 42.6, "train": 64.5, "step": 140},
        ),
        Row(
            "Llama 3.1 70B, 64 H100",
            grpo("meta-llama/Llama-3.1-70B-Instruct", 64, "h100", 4, 2048, 512, *lengths(150, 398, 4096)),
            {"generate": 84, "log-probs": 18, "train": 28, "sync": 14, "step": 147},
        ),
        long_maths(32, 357, 108, 270, 790),
        long_maths(64, 151, 70, 133, 365),
        long_maths(128, 178, 54, 114, 356),
        trainer_alone(16384, 5.04),
        trainer_alone(65536, 18.1),
    ]


def predicted(row: Row) -> dict[str, float]:
    config = load_config(row.settings)
    timing = with_timing(plan_for(config), config).timing
    assert timing
    columns = COLUMNS | {"sync": ("sync.policy",)}
    seconds = {
        name: sum(timing.seconds(step) for step in steps if step in timing.steps) for name, steps in columns.items()
    }
    return seconds | {"step": timing.episode}


if __name__ == "__main__":
    columns = (*COLUMNS, "sync", "step")
    print(f"| Run | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(Path(scratch)):
            ours = predicted(row)
            cells = {
                name: f"{ours[name]:.3g} / {theirs:g} ({ours[name] / theirs - 1:+.0%})"
                for name, theirs in row.published.items()
            }
            print(f"| {row.name} | {' | '.join(cells.get(name, '') for name in columns)} |")
