"""TRL's side of `make bench`: the work of one of Rota's bench experiments, read from the same settings.

Run in a TRL environment. It prints one JSON line for each episode.
"""

import json
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from conf.load import CONF_DIR, load_config
from conf.schema import Config
from stages.distributed.offload import reuse_freed_memory
from stages.rewards.maths import math_reward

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


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.steps, self.since = 0, time.perf_counter()
        register_optimizer_step_post_hook(self._count)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.steps:
            now, length = time.perf_counter(), logs.get("completions/mean_length")
            print(
                json.dumps({"seconds": now - self.since, "policy_steps": self.steps, "response_length": length}),
                flush=True,
            )
            self.steps, self.since = 0, now

    def _count(self, optimizer: Any, *_: Any) -> None:
        self.steps += isinstance(optimizer, torch.optim.AdamW)


def rows(config: Config) -> list[dict[str, Any]]:
    file = CONF_DIR / "data" / f"{config.runtime.data_path.removeprefix('builtin:')}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()]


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
    data = Dataset.from_list([{"input_ids": tokenizer(row["prompt"])["input_ids"]} for row in rows(config)])
    policy, reference = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
    trainer = PPOTrainer(settings, tokenizer, policy, reference, reward, data, critic, eval_dataset=data)
    # As it comes, it would merge the mini-batches into one step.
    trainer.accelerator.gradient_accumulation_steps = step_size // micro_batch
    return trainer


def grpo(config: Config, folder: str, micro_batch: int) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    def reward(prompts: list[Any], completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        samples = zip(prompts, completions, answer, strict=True)
        return [math_reward(prompt, reply[0]["content"], {"answer": truth}) for prompt, reply, truth in samples]

    settings = GRPOConfig(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.runtime.sample_per_episode // micro_batch,
        num_generations=config.workflow.samples_per_prompt,
        max_completion_length=config.sampling.max_new_tokens,
        max_steps=config.runtime.num_episode,
        temperature=config.sampling.temperature,
        beta=config.algorithm.kl_coef,
        loss_type="grpo",
        learning_rate=config.models["ppo_policy"].optimizer.lr,
        model_init_kwargs={"dtype": torch.float32},
        **FASTEST,
    )
    return GRPOTrainer(config.models["policy"].path, reward, settings, Dataset.from_list(rows(config)))


def main() -> None:
    micro_batch, *overrides = sys.argv[1:]
    config = load_config(overrides)
    reuse_freed_memory()  # as Rota's workers do
    with tempfile.TemporaryDirectory() as folder:
        trainer = {"ppo": ppo, "grpo": grpo}[config.workflow.name](config, folder, int(micro_batch))
        trainer.add_callback(Stopwatch())
        trainer.train()


if __name__ == "__main__":
    main()
