"""TRL's side of `make bench`: the work of one of Rota's bench experiments, read from the same settings.

Run in a TRL environment. It prints one JSON line for each episode.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from transformers.image_utils import load_image

from conf.load import CONF_DIR, load_config
from conf.schema import Config
from stages.distributed.offload import reuse_freed_memory
from stages.models.architectures import other_modalities
from stages.rewards.maths import math_reward
from stages.user_code import import_object

# Its fastest settings on a CPU: no recomputation, a fused optimizer, and nothing saved or reported.
FASTEST = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
}
# TRL's names for what it logs of an episode, by Rota's.
LOGGED = {
    "response_length": "completions/mean_length",
    "reward_mean": "reward",
    "uniform_group_fraction": "frac_reward_zero_std",
}
# How transformers finds the calls in a turn of the template that `calculator_sft` teaches.
CALLS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "repeats": True,
    "transform": {"type": "function", "function": "{content}"},
}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "defaults": {"role": "assistant"},
    "fields": {"tool_calls": CALLS, "content": {"close": "<|im_end|>", "content": "text"}},
}
GOAL = "GOAL_REWARD"  # the variable with the held-out reward at which a run stops


class Stopwatch(TrainerCallback):
    """A `Stopwatch` prints each episode. With `evaluate`, it also evaluates before and after each, off the clock."""

    def __init__(self, evaluate: Callable[[], float] | None = None) -> None:
        self.steps, self.since, self.evaluate = 0, time.perf_counter(), evaluate
        register_optimizer_step_post_hook(self._count)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.evaluate:
            self._report({"seconds": 0.0, "ready_at": time.time()}, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.steps:
            episode = {"seconds": time.perf_counter() - self.since, "policy_steps": self.steps}
            self._report(episode | {name: logs.get(theirs) for name, theirs in LOGGED.items()}, control)

    def _report(self, episode: dict[str, Any], control: Any) -> None:
        if self.evaluate:
            episode["eval_reward_mean"] = self.evaluate()
            control.should_training_stop |= episode["eval_reward_mean"] >= float(os.environ.get(GOAL, "inf"))
        print(json.dumps(episode), flush=True)
        self.steps, self.since = 0, time.perf_counter()

    def _count(self, optimizer: Any, *_: Any) -> None:
        self.steps += isinstance(optimizer, torch.optim.AdamW)


def rows(path: str | None) -> list[dict[str, Any]]:
    file = CONF_DIR / "data" / f"{str(path).removeprefix('builtin:')}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()]


def conversations(path: str | None) -> list[dict[str, Any]]:
    """Return the rows with each prompt as messages, without which TRL applies no template."""
    return [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if isinstance(row["prompt"], str) else row
        for row in rows(path)
    ]


def ppo(config: Config, folder: str, micro_batch: int) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    path, judge, runtime = config.models["policy"].path, config.models["reward"].path, config.runtime
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left", pad_token="<|endoftext|>")
    judge_tokenizer, reward = (
        AutoTokenizer.from_pretrained(judge),
        AutoModelForSequenceClassification.from_pretrained(judge),
    )
    get_value = ppo_trainer.get_reward

    def get_reward(model: Any, ids: torch.Tensor, *args: Any) -> Any:
        """TRL hands the policy's token ids to the reward model, and this one has another tokenizer."""
        if model is not reward:
            return get_value(model, ids, *args)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        logits = model(**judge_tokenizer(texts, padding=True, return_tensors="pt")).logits
        return None, logits[:, 1] - logits[:, 0], None

    ppo_trainer.get_reward = get_reward
    step_size = runtime.train_global_batch_size or runtime.sample_per_episode
    settings = PPOConfig(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=runtime.sample_per_episode // micro_batch,
        num_mini_batches=runtime.sample_per_episode // step_size,
        num_ppo_epochs=runtime.num_training_epoch,
        total_episodes=runtime.num_episode * runtime.sample_per_episode,
        response_length=config.sampling.max_new_tokens,
        temperature=config.sampling.temperature,
        kl_coef=config.algorithm.kl_coef,
        learning_rate=config.models["ppo_policy"].optimizer.lr,
        num_sample_generations=0,
        **FASTEST,
    )
    data = Dataset.from_list([{"input_ids": tokenizer(row["prompt"])["input_ids"]} for row in rows(runtime.data_path)])
    policy, reference = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
    trainer = PPOTrainer(settings, tokenizer, policy, reference, reward, data, critic, eval_dataset=data)
    # As it comes, it would merge the mini-batches into one step.
    trainer.accelerator.gradient_accumulation_steps = step_size // micro_batch
    return trainer


def reward(prompts: list[Any], completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """Score the last turn of each completion with Rota's own rule."""
    samples = zip(prompts, completions, answer, strict=True)
    return [math_reward(prompt, turns[-1].get("content", ""), {"answer": truth}) for prompt, turns, truth in samples]


def grpo(config: Config, folder: str, micro_batch: int) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    path, optimizer = config.models["policy"].path, config.models["ppo_policy"].optimizer
    tools = [import_object(name) for name in config.rollout.tools]
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    has_images = bool(config.data.processor_args)
    if has_images:
        tokenizer = AutoProcessor.from_pretrained(path, padding_side="left", **config.data.processor_args)
    if tools:
        tokenizer.response_template = RESPONSE_TEMPLATE
    settings = GRPOConfig(
        folder,
        seed=config.runtime.seed,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.runtime.sample_per_episode // micro_batch,
        num_generations=config.workflow.samples_per_prompt,
        max_completion_length=config.sampling.max_new_tokens,
        max_tool_calling_iterations=config.rollout.max_turns - 1 if tools else None,
        max_steps=config.runtime.num_episode,
        temperature=config.sampling.temperature,
        beta=config.algorithm.kl_coef,
        loss_type="grpo",
        learning_rate=optimizer.lr,
        lr_scheduler_type=optimizer.schedule,
        model_init_kwargs={"dtype": torch.float32},
        **FASTEST,
    )
    prompts = conversations(config.runtime.data_path)
    data = Dataset.from_list([row | {"image": load_image(row["image"])} for row in prompts] if has_images else prompts)
    trainer = GRPOTrainer(path, reward, settings, data, processing_class=tokenizer, tools=tools or None)
    for name in other_modalities(trainer.model):  # frozen as in Rota, so that it has no backward pass
        trainer.model.get_parameter(name).requires_grad_(False)
    return trainer


def held_out_reward(trainer: Any, config: Config) -> float:
    """Return the mean reward of TRL's own rollouts on the held-out prompts. Its `evaluate` would add a loss."""
    held_out = conversations(config.runtime.eval_data_path)[: config.data.eval_limit]
    samples = [row for row in held_out for _ in range(config.workflow.samples_per_prompt)]
    scores, size = [], config.runtime.sample_per_episode
    # `_generate` calls the tools that a training step has dealt to each of its samples.
    trainer._sync_tool_dicts = [{tool.__name__: tool for tool in trainer.tools}] * size
    trainer._async_tool_dicts = [{}] * size
    trainer.model.eval()
    with torch.random.fork_rng():
        torch.manual_seed(config.runtime.seed)  # as in Rota, every evaluation makes the same draws
        for start in range(0, len(samples), size):
            prompts, answers = ([row[name] for row in samples[start : start + size]] for name in ("prompt", "answer"))
            scores += reward(prompts, trainer._generate(prompts)[3], answers)
    trainer.model.train()
    return mean(scores)


def main() -> None:
    micro_batch, *overrides = sys.argv[1:]
    config = load_config(overrides)
    reuse_freed_memory()  # as Rota's workers do
    with tempfile.TemporaryDirectory() as folder:
        trainer = {"ppo": ppo, "grpo": grpo}[config.workflow.name](config, folder, int(micro_batch))
        evaluate = partial(held_out_reward, trainer, config) if config.runtime.eval_data_path else None
        trainer.add_callback(Stopwatch(evaluate))
        trainer.train()


if __name__ == "__main__":
    main()
