"""Checks Rota's advantages, losses and gradients against TRL's own trainers, on the same batch, to 1e-5.

TRL is not a dependency, and has an environment of its own:

    benchmarks/build_trl.sh
    .venv-trl-1.12.0/bin/python -m benchmarks.trl_losses
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset

from conf.load import load_config
from conf.schema import ModelConfig
from conf.schema.optimizer import OptimizerConfig
from stages import Batch, Context, Ragged
from stages.distributed.process_group import join_process_group, open_store
from stages.engines.base import ModelSpec, RankContext, create_engine
from stages.engines.settings import EngineSettings
from stages.model_files.folders import model_folder
from stages.ops.registry import find_op

TOLERANCE = 1e-5
MODEL, GROUP, NEW_TOKENS, TEMPERATURE = "random:llama", 4, 24, 0.7
PROMPTS = ["The film", "A", "Nobody expected that"]
Weights = dict[str, torch.Tensor]

# For each case: Rota's workflow and `algorithm` settings, and TRL's settings for the same thing.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "GRPO": ("grpo", "", {"loss_type": "grpo", "beta": 0.04}),
    "GRPO, plain KL": (
        "grpo",
        "kl_times_ratio=false",
        {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    ),
    "Dr. GRPO": (
        "grpo",
        "loss_normalization=constant advantage_scale=none kl_coef=0",
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "DAPO": (
        "grpo",
        "loss_normalization=token clip_ratio_high=0.28 kl_coef=0",
        {"loss_type": "dapo", "epsilon_high": 0.28},
    ),
    "GSPO": (
        "grpo",
        "ratio=geometric_mean clip_ratio=0.02 advantage_scale=batch kl_coef=0",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02, "scale_rewards": "batch"},
    ),
    "RLOO": ("rloo", "", {"beta": 0.05}),
    "DPO": ("dpo", "", {"beta": 0.1}),
    "IPO": ("dpo", "dpo_loss=ipo", {"beta": 0.1, "loss_type": ["ipo"]}),
}


@dataclass
class Result:
    loss: float
    gradients: Weights
    advantages: np.ndarray


@dataclass
class Evidence:
    """TRL's batch and result. The reference, the model that sampled and the one in training all differ."""

    batch: Batch
    sampled: Weights
    trained: Weights
    result: Result


def reward(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isalpha, text)) / 10 for text in completions]


def drift(model: Any) -> Weights:
    for weight in model.parameters():
        weight.data += 0.005 * torch.randn_like(weight)
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def unpadded(ids: torch.Tensor, mask: torch.Tensor) -> Ragged:
    return Ragged.from_rows((row[keep.bool()] for row, keep in zip(ids, mask, strict=True)), np.int32)


def run_trl(workflow: str, options: dict[str, Any], scratch: str) -> Evidence:
    folder, size = str(model_folder(MODEL)), len(PROMPTS) * GROUP
    options = {**options, "output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": "none"}
    options |= {"gradient_checkpointing": False, "per_device_train_batch_size": size}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    if workflow == "dpo":
        rows = [row | {"chosen": " was good" * (n + 1), "rejected": " dull" * (3 - n)} for n, row in enumerate(rows)]
        trainer = trl.DPOTrainer(folder, args=trl.DPOConfig(**options), train_dataset=Dataset.from_list(rows))
        sampled = drift(trainer.model)
        inputs = trainer.data_collator(list(trainer.train_dataset))
        ids, response = inputs["input_ids"], inputs["completion_mask"]
        pairs = np.tile(np.arange(len(rows)), 2)
        columns = {"sample_id": pairs, "group_id": pairs, "chosen": np.arange(len(ids)) < len(rows)}
        prompts, responses = unpadded(ids, inputs["attention_mask"] - response), unpadded(ids, response)
    else:
        options |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "temperature": TEMPERATURE}
        options |= {"num_iterations": 2}  # so that it keeps the old log-probabilities
        args = getattr(trl, f"{workflow.upper()}Config")(**options)
        trainer = getattr(trl, f"{workflow.upper()}Trainer")(folder, reward, args, Dataset.from_list(rows))
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = 1
        trainer.model.lm_head.weight.data[2] *= 20  # EOS comes at times, so that lengths differ
        sampled = drift(trainer.model)
        inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(GROUP)])
        prompts = unpadded(inputs["prompt_ids"], inputs["prompt_mask"])
        responses = unpadded(inputs["completion_ids"], inputs["completion_mask"])
        texts = trainer.processing_class.batch_decode(responses.tolist(), skip_special_tokens=True)
        columns = {"sample_id": np.arange(size), "group_id": np.arange(size) // GROUP}
        columns |= {"score": np.array(reward(texts), np.float32), "finish_reason": np.array(["stop"] * size)}
    assert len(set(responses.lengths)) > 2
    mask = responses.like(np.ones(len(responses.values), bool))
    batch = Batch({**columns, "prompt_ids": prompts, "response_ids": responses, "loss_mask": mask})
    trained = drift(trainer.model)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    gradients = {name: weight.grad for name, weight in trainer.model.named_parameters()}
    return Evidence(batch, sampled, trained, Result(loss.item(), gradients, np.asarray(inputs.get("advantages", []))))


def run_rota(workflow: str, settings: str, evidence: Evidence, scratch: str) -> Result:
    overrides = [f"workflow={workflow}", f"sampling.max_new_tokens={NEW_TOKENS}", f"sampling.temperature={TEMPERATURE}"]
    config = load_config([*overrides, *(f"algorithm.{setting}" for setting in settings.split())])
    # With no momentum, AdamW moves a weight by lr g / (|g| + eps), from which g follows.
    optimizer = OptimizerConfig(lr=1e3, eps=1e3, betas=[0.0, 0.0], clip_grad=0)
    spec = ModelSpec("trainer", ModelConfig(path=MODEL, optimizer=optimizer), "trainer")
    engine: Any = create_engine(spec, RankContext(EngineSettings.of(config), Path(scratch)))
    context, batch, stages = Context(config, model=engine), evidence.batch, config.workflow.stages

    def run(op: str) -> dict[str, Any]:
        return dict(find_op(op)(batch, context) or {})

    batch = batch.with_columns(ref_logprobs=run("logprobs")["logprobs"])
    if "advantage" in stages:
        engine.receive_weights(iter([list(evidence.sampled.items())]), 0)
        batch = batch.with_columns(sampler_logprobs=run("logprobs")["logprobs"])
        batch = batch.with_columns(**run(stages["advantage"].op))
    engine.receive_weights(iter([list(evidence.trained.items())]), 0)
    run(stages["policy_update"].op)
    moves = {name: evidence.trained[name].double() - new for bucket in engine.weight_buckets() for name, new in bucket}
    gradients = {name: optimizer.eps * move / (optimizer.lr - move.abs()) for name, move in moves.items()}
    return Result(context.metrics["policy_loss"][0], gradients, np.asarray(batch.columns.get("advantages", [])))


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        theirs = {name: run_trl(workflow, options, scratch) for name, (workflow, _, options) in CASES.items()}
        join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)
        ours = {name: run_rota(*CASES[name][:2], theirs[name], scratch) for name in CASES}
    print(f"TRL {trl.__version__}. Differences are relative to the largest of TRL's values, where that is over 1.")
    print(f"{'':16}{'TRL loss':>12}{'gradient':>12} |{'advantages':>12}{'loss':>12}{'gradient':>12}")
    agree = True
    for name, mine in ours.items():
        other = theirs[name].result
        flat = [np.concatenate([one.gradients[key].flatten() for key in other.gradients]) for one in (mine, other)]
        pairs: list[Any] = [(mine.advantages, other.advantages), (mine.loss, other.loss), flat]
        errors = [np.abs(a - b).max(initial=0) / np.abs(b).max(initial=1) for a, b in pairs]
        agree &= all(error < TOLERANCE for error in errors)
        print(f"{name:16}{other.loss:12.5f}{np.abs(flat[1]).max():12.5f} |" + "".join(f"{e:12.1e}" for e in errors))
    print("They agree." if agree else f"They differ by more than {TOLERANCE}.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
