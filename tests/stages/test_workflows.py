"""The small stages, and what the shipped workflows refuse."""

import subprocess
import sys

import numpy as np
import pytest

from conf.errors import Refusal
from conf.load import load_config
from conf.schema.workflow import StageConfig
from stages import Batch
from stages.engines.requests import Completion
from stages.ops.generate import generate
from stages.ops.preference import implicit_reward, pair_accuracy
from stages.ops.registry import find_op
from stages.ops.reward import pass_at_k, score
from stages.ops.sums import weighted_sum
from stages.supervised import token_loss
from tests.stages.helpers import context_for, episode, metric, named, ragged

WORKFLOWS = ["ppo", "grpo", "rloo", "reinforce_pp", "dpo", "online_dpo", "sft", "reward_model", "evaluate"]


def check(workflow, *overrides):
    config = load_config([f"workflow={workflow}", *overrides])
    for entry in [*config.workflow.stages.values(), *config.workflow.eval.values()]:
        if (op := find_op(entry.op)).check:
            op.check(config)
    return config


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_shipped_workflow_passes_its_own_checks_and_names_known_models(workflow):
    config = check(workflow)
    for entry in [*config.workflow.stages.values(), *config.workflow.eval.values()]:
        assert (entry.model in config.models) == (find_op(entry.op).needs is not None)


@pytest.mark.parametrize(
    ("workflow", "overrides", "cause"),
    [
        ("ppo", ["sampling.temperature=0"], "eval_temperature"),
        ("online_dpo", ["sampling.top_k=1"], "never explores"),
        ("grpo", ["workflow.samples_per_prompt=1"], "group of one"),
        ("rloo", ["workflow.samples_per_prompt=1"], "group of one"),
        ("online_dpo", ["runtime.train_global_batch_size=1"], "split a pair"),
        ("ppo", ["algorithm.kl_coef=0", "algorithm.kl_target=6"], "first value"),
    ],
)
def test_settings_that_cannot_learn_are_refused(workflow, overrides, cause):
    with pytest.raises(Refusal, match=cause):
        check(workflow, *overrides)


def test_the_driver_can_import_every_stage_without_torch():
    program = (
        "import sys, stages.ops.registry, stages.rewards.engine, stages.backends.sglang; "
        "stages.ops.registry.built_in_ops(); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def sample(episode, phase, seed=0):
    calls = []

    def run(requests):
        calls.append(([request.seed for request in requests], requests[0].sampling.temperature))
        return [Completion(np.array(ids), np.zeros(len(ids)), ids[-1] == 2, np.ones(len(ids))) for ids in ([4, 2], [5])]

    context = context_for(named("policy", complete=run, max_length=9, version=1, decode=lambda ids: ("", "")))
    context.episode, context.phase = episode, phase
    context.config.runtime.seed, context.config.sampling.eval_temperature = seed, 0.0
    generate(Batch({"sample_id": [0, 1], "prompt_ids": ragged([[1], [1]], np.int32)}), context)
    return (*calls[0], context)


def test_training_draws_anew_and_evaluation_repeats_its_draws():
    seeds, temperature, context = sample(3, "train")
    assert len({*seeds, *sample(4, "train")[0], *sample(3, "train", seed=1)[0], *sample(3, "eval")[0]}) == 8
    assert sample(3, "eval")[:2] == (sample(9, "eval")[0], 0)
    assert (temperature, metric(context, "response_tokens"), metric(context, "staleness")) == (1, 3, 1)


@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_a_missing_score_is_counted_and_left_out_of_the_mean(missing):
    """A missing reward must count as neither 0 nor NaN."""
    context = context_for(named("reward", scores=lambda batch: np.array([1, missing, 3])))
    assert np.isnan(score(episode([0, 0, 0]), context)["score"]).tolist() == [False, True, False]
    assert (metric(context, "reward_mean"), metric(context, "reward_failures")) == (2, 1)
    assert "1 of 3" in context.warnings[0]


def test_a_weighted_sum_logs_each_part_and_the_mean_once():
    parts = {"a": [1, 3, np.nan], "b": [10, 20, 60], "watched": [np.nan, 1, 1]}
    context, columns = context_for(), {}
    context.config.workflow.stages["reward"] = StageConfig(sum_of={"a": 1, "b": 0.1, "watched": 0})
    for name, values in parts.items():
        context.model = named(name, scores=lambda batch, values=values: np.array(values))
        columns[f"score_{name}"] = score(episode([0, 0, 0]), context)["score"]
    total = weighted_sum(
        episode([0, 0, 0], **columns), context, weights={"score_a": 1, "score_b": 0.1, "score_watched": 0}
    )["score"]
    np.testing.assert_allclose(total, [2, 5, np.nan])
    means = {name: metric(context, name) for name in context.metrics}
    assert means == {
        "reward_mean": 3.5,
        "reward_failures": 1,
        "reward_a_mean": 4 / 3,
        "reward_b_mean": 30,
        "reward_watched_mean": 2 / 3,
    }


def test_pass_at_k_is_the_chance_over_all_subsets():
    context = context_for(group=4)
    pass_at_k(episode([1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0], groups=[0] * 4 + [1] * 4 + [2] * 4), context)
    assert [metric(context, f"pass_at_{k}") for k in (1, 2, 4)] == pytest.approx([1 / 4, (3 / 6 + 5 / 6) / 3, 2 / 3])


def test_held_out_accuracy_and_loss():
    batch = episode(
        [0] * 6,
        groups=[0, 1, 2, 2, 1, 0],
        chosen=[True, False, True, False, True, False],
        logprobs=ragged([[-1], [-4], [-2], [-2], [-3], [-6]]),
        ref_logprobs=ragged([[-2]] * 6),
    )
    context = context_for(dpo_beta=0.5)
    pair_accuracy(batch.with_columns(**implicit_reward(batch, context)), context)
    token_loss(batch, context)
    assert [metric(context, name) for name in ("accuracy", "margin", "loss")] == pytest.approx([2.5 / 3, 1, 3])
