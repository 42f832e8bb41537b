"""The metrics that the signs rest on, held against transformers, with several optimizer steps and stale samples."""

from statistics import fmean, pstdev, stdev

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flows.health.measures import response_metrics
from flows.launch.exporting import export_run
from flows.store.journal import Round
from flows.store.samples import read_samples
from stages.batch import Batch
from stages.chat.call_formats import is_malformed_call
from stages.model_files.random_models import random_model
from tests.support.in_process import run

# Eight large steps an episode take the weights far from those that sampled.
SETTINGS = ["models.ppo_policy.optimizer.lr=1e-2", "runtime.num_training_epoch=4", "runtime.eval_data_path=null"]
SETTINGS += ["runtime.save_episode_interval=1", "runtime.keep_checkpoints=9"]


def logprobs(folder, samples):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = []
    for sample in samples:
        prompt, response = tokenizer(sample["prompt"]).input_ids, sample["response_ids"]
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].detach()
        rows.append(logits.log_softmax(-1)[range(len(response)), response])
    return rows


@pytest.mark.parametrize(("stale", "sampled_by"), [([], 2), (["runtime.max_staleness=1", "runtime.colocation=[]"], 1)])
def test_entropy_and_kl_are_those_of_the_weights_that_sampled(tmp_path, stale, sampled_by):
    ended = run(tmp_path / "run", *SETTINGS, *stale)
    for episode in (1, 2):
        export_run(str(ended.path), str(tmp_path / str(episode)), episode)
    row, samples = ended.metrics.read()[2], read_samples(ended.path, "train", 3)
    sampler, trainer = (logprobs(tmp_path / str(episode), samples) for episode in (sampled_by, 2))
    reference = logprobs(random_model("random:llama"), samples)
    assert row["entropy"] == pytest.approx(-float(torch.cat(sampler).mean()), abs=1e-3)
    assert row["kl"] == pytest.approx(
        fmean(float((p - q).sum()) for p, q in zip(sampler, reference, strict=True)), abs=1e-2
    )
    assert row["logprob_gap"] == pytest.approx(float((torch.cat(sampler) - torch.cat(trainer)).abs().mean()), abs=1e-3)


def test_the_gap_of_fresh_samples_is_apart_from_that_of_stale_ones(tmp_path):
    settings = ["sampling.tokens_per_round=4", "sampling.stop=[a,e,i,o,u,A,E,I,O,U,b,c,d,f,g,h,1,2,3,4,5,6,7,8]"]
    rows = run(tmp_path, *SETTINGS, *settings, "models.ppo_policy.optimizer.lr=1e-3").metrics.read()
    mixed = [row for row in rows if "fresh_logprob_gap" in row]
    assert mixed
    assert all(row["fresh_logprob_gap"] < 1e-4 < 1e-2 < row["logprob_gap"] for row in mixed)


def test_the_critics_explained_variance_and_the_rewards_spread(tmp_path):
    ended = run(tmp_path, *SETTINGS, "workflow.samples_per_prompt=4")
    row, scores = ended.metrics.read()[2], [sample["score"] for sample in read_samples(ended.path, "train", 3)]
    assert row["reward_std"] == pytest.approx(pstdev(scores))
    assert row["reward_stderr"] == pytest.approx(
        stdev(fmean(scores[first : first + 4]) for first in range(0, 16, 4)) / 2
    )

    def column(stage, name):
        return np.concatenate([one.outcome.batch[name].values for one in ended.journal.read(Round("train", 3), stage)])

    returns, values = column("advantage", "returns"), column("value", "values")
    assert row["value_explained_variance"] == pytest.approx(1 - np.var(returns - values) / np.var(returns), abs=1e-3)


def test_rollouts_that_differ_before_their_last_turn_are_not_alike():
    def turns(first):
        return [
            {"trained": False, "text": "the same tools"},
            {"trained": True, "text": first},
            {"trained": True, "text": "Done."},
        ]

    columns = {
        "prompt": ("a", "b"),
        "response": ("Done.",) * 2,
        "finish_reason": ("stop",) * 2,
        "group_id": np.arange(2),
    }
    assert response_metrics(Batch(columns))["response_similarity"] == 1
    transcript = (turns("ls -l /home"), turns("cat notes.txt"))
    assert response_metrics(Batch(columns | {"transcript": transcript}))["response_similarity"] < 0.1


@pytest.mark.parametrize(
    ("content", "is_malformed"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": 1</tool_call>', True),
        ("[TOOL_CALLS]add[ARGS]{", True),
        ('{"name": "add", "parameters": {"a": }', True),
        ("<|tool_call_start|>add(1)<|tool_call_end|>", True),
        ('{"name": "Ann"}', False),
        ("I need no tool call for that.", False),
    ],
)
def test_a_call_that_stays_text_is_malformed(content, is_malformed):
    assert is_malformed_call({"role": "assistant", "content": content}) == is_malformed
