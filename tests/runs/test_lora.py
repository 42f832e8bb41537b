"""Whole runs in which the generator uses a LoRA trainer's adapters, with no merged copy."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from flows.store.samples import read_samples
from stages.model_files.folders import load_tokenizer, model_folder
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.results import responses

LORA = [
    "models.ppo_policy.lora={rank:4,export:adapter}",
    *("models.ppo_policy.optimizer.lr=0.05", "algorithm.recompute_logprobs=always", "algorithm.kl_coef=0.01"),
    *("workflow=grpo", "runtime.sample_per_episode=8", "sampling.max_new_tokens=5", "runtime.keep_best=false"),
    *("sampling.eval_temperature=0", "data.eval_limit=4", "runtime.eval_episode_interval=3"),
]


def transports(directory):
    steps = json.loads((directory.path / "plan.json").read_text())["steps"]
    return [step["transport"] for step in steps if step["kind"] == "sync"]


def assert_sampled_with_the_adapters(directory):
    first, *later = directory.metrics.read()
    assert max(row["logprob_gap"] for row in (first, *later)) < 1e-4
    assert abs(first["kl"]) < 1e-5
    assert all(abs(row["kl"]) > 1e-4 for row in later), "the reference leaves them out"
    base = AutoModelForCausalLM.from_pretrained(model_folder("random:llama"))
    trained = peft.PeftModel.from_pretrained(base, directory.export)
    for sample in read_samples(directory.path, "eval", 3):
        prompt = load_tokenizer("random:llama")(sample["prompt"])["input_ids"]
        logits = trained(torch.tensor([prompt + sample["response_ids"]])).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == sample["response_ids"]
    assert responses(directory, 3, "eval") != responses(directory, 0, "eval")


def test_a_run_that_began_with_a_merged_copy_goes_on_without_it(tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, *LORA, "models.ppo_policy.lora.sync=merged", before_step=stop_at(3, "generation"))
    directory = resume(tmp_path, "models.ppo_policy.lora.sync=auto")
    assert transports(directory) == ["alias"]
    assert_sampled_with_the_adapters(directory)
