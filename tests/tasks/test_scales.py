"""Rewards on unlike scales: GDPO against TRL's own code, and normalising by task."""

import inspect
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from conf.schema import Config, ModelConfig
from conf.schema.task import TaskConfig
from flows.runtime.rounds.groups import dropped_groups
from flows.runtime.schedule_run import InForce
from flows.store.metadata import RunChange
from stages.batch import Batch, Ragged
from stages.ops.advantage import discounted_returns, group_advantage, leave_one_out
from stages.ops.failures import NOT_APPLICABLE
from stages.ops.sums import weighted_sum
from stages.stage import Context


def samples(groups, **columns):
    tokens = Ragged.from_rows([[0.0]] * len(groups), np.float32)
    mask, reasons = tokens.like(np.ones(len(groups), bool)), ("stop",) * len(groups)
    common = {"loss_mask": mask, "sampler_logprobs": tokens, "finish_reason": reasons}
    return Batch({"group_id": np.array(groups), **common, **columns})


def config_with(tasks=(), **algorithm):
    config = Config(tasks={task: TaskConfig() for task in tasks})
    for name, value in algorithm.items():
        setattr(config.algorithm, name, value)
    return config


def gdpo(parts, weights, size):
    context = Context(config_with(advantage_scale="parts"))
    columns = {f"score_{n}": np.array(part, np.float32) for n, part in enumerate(parts)}
    batch = samples(np.arange(len(parts[0])) // size, **columns)
    summed = weighted_sum(batch, context, weights=dict(zip(columns, weights, strict=True)))
    return group_advantage(batch.with_columns(**summed), context)["advantages"]


def trls_gdpo(parts, weights, size):
    """The lines of TRL's trainer that turn each function's rewards into advantages, run as they are."""
    import torch
    from trl.trainer import grpo_trainer

    source = inspect.getsource(grpo_trainer.GRPOTrainer._generate_and_score_completions)
    start = source.index('        if self.multi_objective_aggregation == "sum_then_normalize"')
    end = source.index("        else:", source.index('elif self.multi_objective_aggregation == "normalize_then_sum"'))
    trainer = SimpleNamespace(
        multi_objective_aggregation="normalize_then_sum", reward_weights=torch.tensor(weights), reward_funcs=parts
    )
    rewards = torch.tensor(np.array(parts, np.float32).T).contiguous()
    names = {"self": trainer, "rewards_per_func": rewards, "num_generations": size, "device": "cpu"}
    names = vars(grpo_trainer) | names | {"unscorable_mask": rewards.isnan().all(1)}
    exec(textwrap.dedent(source[start:end]), names)
    return names["advantages"].numpy()


@pytest.mark.parametrize("weights", [[1.0, 1.0, 1.0], [2.0, -0.5, 0.0]])
def test_gdpo_equals_trls(weights):
    random = np.random.default_rng(0)
    parts = [random.integers(0, 2, 24), 1000 * random.normal(size=24), random.random(24)]
    parts[0][:4] = 1  # a part that ties in a group
    parts[2] = np.where(np.arange(24) >= 20, NOT_APPLICABLE, parts[2].astype(np.float32))
    np.testing.assert_allclose(gdpo(parts, weights, 4), trls_gdpo(parts, weights, 4), atol=1e-4)


def test_under_gdpo_a_failed_part_ranks_its_response_last():
    advantages = gdpo([[0, 1, 1, 0], [5, 9, np.nan, 1]], [1.0, 1.0], 4)
    assert advantages.argsort().tolist() == [2, 3, 0, 1]


def test_under_gdpo_dynamic_sampling_keeps_a_group_whose_parts_differ_and_whose_sums_tie():
    context = Context(config_with(advantage_scale="parts"))
    parts = {"score_a": [2, 0, 1, 1], "score_b": [0, 1, 1, 1], "score_c": [0, 1, 1, 1]}
    batch = samples([0, 0, 1, 1], **{name: np.array(part, np.float32) for name, part in parts.items()})
    batch = batch.with_columns(**weighted_sum(batch, context, weights=dict.fromkeys(parts, 1.0)))
    assert batch["score"].tolist() == [2, 2, 3, 3]
    assert dropped_groups(batch, ("tied",), context.config) == {1: "tied"}


def test_by_task_neither_scale_nor_offset_changes_an_advantage():
    def advantages(scale, offset):
        scores = np.array([0, 1, 1, 1, 0, 3, 2, 0], np.float32)
        scores[4:] = scores[4:] * scale + offset
        batch = samples(np.arange(8) // 2, score=scores, task=("a",) * 4 + ("b",) * 4)
        return leave_one_out(batch, Context(config_with("ab", normalize_by_task=True)))["advantages"]

    np.testing.assert_allclose(advantages(1000, -70), advantages(1, 0), rtol=1e-5)
    assert advantages(1000, -70)[1] == pytest.approx(1 / np.std([0, 1, 1, 1]))


def test_a_task_with_few_scores_is_scaled_by_its_recent_ones_too():
    context = Context(config_with("a", normalize_by_task=True))
    for scores in ([0, 100], [0, 1]):
        found = leave_one_out(samples([0, 0], score=np.array(scores, np.float32), task=("a", "a")), context)
    assert found["advantages"][1] == pytest.approx(1 / np.std([0, 100, 0, 1]))


@pytest.mark.parametrize("has_history", [False, True])
def test_without_groups_a_tasks_only_sample_gains_nothing_by_failing(has_history):
    def advantages(score):
        context = Context(config_with("ab", whiten_advantages=False))
        for last in [-90, -70, score] if has_history else [score]:
            batch = samples([0, 1, 2], score=np.array([0, 1, last], np.float32), task=("a", "a", "b"))
            found = discounted_returns(batch, context)
        assert found["usable"].all()
        return found["advantages"].values

    assert advantages(np.nan)[2] == (-110 if has_history else -1)


def test_an_edited_reward_is_not_scaled_by_its_old_scores():
    context = Context(config_with("a", normalize_by_task=True))
    leave_one_out(samples([0, 0], score=np.array([1000, 1001], np.float32), task=("a", "a")), context)
    config = Config(models={"reward": ModelConfig(function="reward.py:score")})
    in_force = InForce(config, None, [RunChange(2, notes=["reward.py was edited"])], Path())
    context.changed = in_force.just_changed(2)
    found = leave_one_out(samples([0, 0], score=np.array([0, 1], np.float32), task=("a", "a")), context)
    assert found["advantages"].tolist() == [-2, 2]
