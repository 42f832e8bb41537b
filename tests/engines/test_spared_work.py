"""The prefix tree, skipped rows and old log-probabilities from the update give the plain path's gradients."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.schema import AlgorithmConfig, Config
from stages import Context
from stages.batch import Ragged
from stages.engines.base import Meter
from stages.engines.inputs import ModelInput
from stages.models.packing import Pack
from stages.ops.advantage import group_advantage
from stages.ops.update import ppo_policy_update
from tests.engines.support import (
    WorkerGroup,
    assert_close,
    batch_of,
    first_gradients,
    loss_for,
    make,
    save_model,
    state_of,
)
from tests.stages.helpers import context_for

pytestmark = pytest.mark.usefixtures("alone")
quickly = settings(derandomize=True, deadline=None, database=None, max_examples=25)
# With so few tokens to choose from, rows are often equal, begin alike, or are the start of one another.
tokens = st.lists(st.integers(5, 6), min_size=1, max_size=6)
some_rows = st.lists(st.tuples(tokens, tokens), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def pair():
    started = WorkerGroup(2)
    yield started
    started.close()


def inputs(rows, **more):
    return [ModelInput(np.array(prompt), np.array(response), **more) for prompt, response in rows]


@settings(quickly, max_examples=200)
@given(some_rows)
def test_a_pack_holds_each_distinct_start_once(rows):
    pack, whole = Pack(inputs(rows), "cpu"), [(*prompt, *response) for prompt, response in rows]
    assert pack.size == len({row[:end] for row in whole for end in range(1, len(row) + 1)})
    for row, places in zip(whole, pack.places, strict=True):
        assert pack.ids[places].tolist() == list(row)
        assert pack.positions[places].tolist() == list(range(len(row)))


def test_a_first_token_alone_is_not_shared_but_an_equal_prompt_always_is():
    long = [np.arange(start, start + 100) for start in (10, 200)]
    assert Pack(inputs([([1, *ids], [7]) for ids in long]), "cpu").size == 2 * 102
    assert Pack(inputs([([1], ids) for ids in long]), "cpu").size == 1 + 2 * 100


def test_rows_part_where_their_experts_do():
    experts = np.zeros((5, 1, 2), np.int16)
    others = experts.copy()
    others[3] = 1
    row = ([5, 6], [7, 8, 9])
    rows = [*inputs([row], routed_experts=experts), *inputs([row], routed_experts=others), *inputs([row])]
    assert Pack(rows, "cpu").size == 5 + 2 + 5


@cache
def network_of(path, head, fast):
    return make("trainer", path, head, runtime={"fast_paths": fast}).network


def outputs_and_gradients(network, rows):
    output = network(rows, Meter(), 0.7, True)
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)  # equal rows must not get equal weights
    parameters = list(network.parameters())
    return output.detach(), [one.to_dense() for one in torch.autograd.grad((output * weights).sum(), parameters)]


@pytest.mark.parametrize(("path", "head"), [("random:llama", "lm"), ("random:gpt2", "lm"), ("random:qwen2", "value")])
@quickly
@given(some_rows)
def test_the_tree_gives_the_plain_outputs_and_gradients(path, head, rows):
    fast, plain = (network_of(path, head, flag) for flag in (True, False))
    assert (fast.packed, plain.packed) == (True, False)
    assert_close(outputs_and_gradients(fast, inputs(rows)), outputs_and_gradients(plain, inputs(rows)), 2e-4)


def test_the_head_runs_once_for_equal_responses_unless_their_temperatures_differ():
    network, row = network_of("random:llama", "lm", True), ([5, 6], [7, 8, 9])
    one, four = Meter(), Meter()
    with torch.no_grad():
        network(inputs([row]), one), network(inputs([row] * 4), four)
        warm, cold = (inputs([row], temperatures=np.full(3, value))[0] for value in (2.0, 0.5))
        together, apart = network([warm, cold], Meter()), [network([own], Meter()) for own in (warm, cold)]
    assert four == one
    assert_close(together, torch.cat(apart, dim=1))


def test_the_turns_that_an_agents_sequences_have_in_common_are_computed_once():
    """The second sequence's prompt has the first turn without its last token, as if a template had dropped that."""
    first, later = [20, 21, 22], [5, 6, 7, 20, 21, 30, 31]
    mask = Ragged.from_rows([[False] * 3 + [True] * 7 + [False] * 2], bool)
    batch, found = batch_of([[5, 6, 7]], [[*first, *later, 40, 41]], prompt_mask=mask), []
    for fast in (True, False):
        trainer = make("trainer", runtime={"fast_paths": fast})
        trainer.step(batch, loss_for(batch))
        found.append((first_gradients(trainer), trainer.meter.tokens))
    assert_close(found[0][0], found[1][0])
    assert (found[0][1], found[1][1]) == (8, 5 + 8)


def episode(seed, tied):
    """Four groups of three, whose rows begin alike. The groups `tied` have no advantage, and one row is not usable."""
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(4), 3)
    prompts = [random.integers(5, 7, random.integers(1, 6)) for _ in range(4)]
    responses = [random.integers(5, 7, random.integers(1, 7)) for _ in groups]
    batch = batch_of([prompts[group] for group in groups], responses, group_id=groups)
    ids = batch["response_ids"]
    return batch.with_columns(
        loss_mask=ids.like(np.ones(len(ids.values), bool)),
        sampler_logprobs=ids.like(random.normal(-5.5, 0.2, len(ids.values)).astype(np.float32)),
        advantages=np.where(np.isin(groups, tied), 0, random.normal(size=12)).astype(np.float32),
        usable=np.arange(12) != 4,
        weight_version=np.where(groups < 2, 0, 1),
    )


def updated(batch, spares, step_size=12, epochs=1, algorithm=None, path="random:llama", **model):
    """Return AdamW's state after the update, its metrics, and the tokens that this rank computed."""
    runtime = {"fast_paths": spares, "train_micro_batch_size": 2, "sample_per_episode": 12, "bucket_mb": 0.05}
    runtime |= {"train_global_batch_size": step_size, "num_training_epoch": epochs}
    optimizer = {"eps": 1e-2, "weight_decay": 0.1}  # with a small eps, AdamW would magnify rounding
    trainer = make("trainer", path, runtime=runtime, optimizer=optimizer, **model)
    config = Config(algorithm=AlgorithmConfig(**{"kl_coef": 0.0, "importance_cap": 1.1, **(algorithm or {})}))
    vars(config.runtime).update(runtime)
    config.workflow.samples_per_prompt = 3
    if not spares:
        batch = batch.with_columns(old_logprobs=trainer.logprobs(batch, 1.0))
    context = Context(config, episode=2, model=trainer, recomputes_logprobs=spares)
    trainer.meter = Meter()
    ppo_policy_update(batch, context)
    metrics = {name: total / (count or 1) for name, (total, count) in context.metrics.items()}
    return state_of(trainer), metrics, trainer.meter.tokens


def assert_same_update(found, expected):
    assert_close(found[0], expected[0], 2e-5)
    for name in ("policy_loss", "policy_grad_norm", "policy_steps"):
        assert found[1][name] == pytest.approx(expected[1][name], rel=1e-4, abs=1e-5)


updates = st.fixed_dictionaries(
    {
        "step_size": st.sampled_from([12, 6, 3]),
        "epochs": st.integers(1, 2),
        "algorithm": st.fixed_dictionaries(
            {
                "loss_normalization": st.sampled_from(["token", "sequence", "constant"]),
                "loss": st.sampled_from(["default", "cispo"]),
                "importance_level": st.sampled_from(["token", "geometric_mean"]),
            }
        ),
    }
)
ties = st.lists(st.integers(0, 3), unique=True)


@settings(quickly, max_examples=12)
@given(st.integers(0, 99), ties, updates)
def test_skipping_gives_the_plain_update_on_one_rank(seed, tied, update):
    batch = episode(seed, tied)
    assert_same_update(updated(batch, True, **update), updated(batch, False, **update))


@pytest.mark.parametrize("zero_stage", range(4))
@settings(quickly, max_examples=4)
@given(seed=st.integers(0, 99), tied=ties.map(lambda tied: [0, 1, 2, 3][len(tied) // 2 :]), update=updates)
def test_skipping_gives_the_plain_update_on_two_ranks(pair, zero_stage, seed, tied, update):
    batch = episode(seed, tied)
    expected = updated(batch, False, **update)
    for found in pair.run(updated, batch, True, zero_stage=zero_stage, **update):
        assert_same_update(found, expected)


def test_ranks_share_the_rows_that_are_left(pair):
    batch = episode(0, [0, 1, 2])
    batch = batch.with_columns(prompt_ids=Ragged.from_rows([[5]] * 12, np.int32))
    (_, metrics, first), (_, _, second) = pair.run(updated, batch, True)
    assert metrics["computed_fraction"] == 3 / 12
    assert min(first, second) > 1  # an idle pass has one token
    assert first + second <= 3 + batch["response_ids"].lengths[9:].sum()


def test_an_episode_in_which_every_group_ties_still_steps_and_measures_the_gap():
    batch = episode(0, [0, 1, 2, 3])
    found = updated(batch, True, step_size=6)
    assert_same_update(found, updated(batch, False, step_size=6))
    assert (found[1]["policy_steps"], found[1]["computed_fraction"]) == (2, 1 / 12)
    assert found[1]["logprob_gap"] > 0.05


@pytest.mark.parametrize("step_size", [12, 6])
def test_the_update_measures_the_gaps_that_a_stage_of_old_logprobs_would(step_size):
    batch = episode(0, []).without("usable")
    (_, found, _), (_, expected, _) = (updated(batch, spares, step_size) for spares in (True, False))
    assert "fresh_logprob_gap" in expected
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_one_step_runs_each_row_once():
    batch = episode(0, []).without("usable")
    alone = batch.with_columns(prompt_ids=Ragged.from_rows([[5 + row] for row in range(12)], np.int32))
    assert updated(alone, True)[2] == alone["response_ids"].lengths.sum()


def own_loss(logprobs):
    return -logprobs


@pytest.mark.parametrize(
    "algorithm", [{"entropy_coef": 0.1}, {"kl_coef": 0.1, "kl_in": "loss"}, {"loss": f"{__name__}:own_loss"}], ids=str
)
def test_a_tied_row_is_computed_if_the_loss_has_another_term(algorithm):
    batch = episode(0, [0, 1, 2])
    batch = batch.with_columns(ref_logprobs=batch["sampler_logprobs"])
    found = updated(batch, True, algorithm=algorithm)
    assert_same_update(found, updated(batch, False, algorithm=algorithm))
    assert found[1]["computed_fraction"] == 11 / 12


def test_a_tied_row_is_computed_if_an_estimator_weighs_the_kl_by_itself():
    batch = episode(0, [0, 1, 2])
    batch = batch.with_columns(ref_logprobs=batch["sampler_logprobs"], kl_coef=np.full(12, 0.1))
    assert updated(batch, True, algorithm={"kl_in": "loss"})[1]["computed_fraction"] == 11 / 12


def test_a_tied_row_is_computed_if_the_routers_are_balanced(tmp_path):
    path = save_model(tmp_path, "mixtral", num_local_experts=4)
    for coefficient, share in ((0.1, 11 / 12), (0.0, 3 / 12)):
        found = updated(episode(0, [0, 1, 2]), True, path=path, router_loss_coef=coefficient)
        assert found[1]["computed_fraction"] == share


def test_the_first_steps_ratio_is_exactly_1_in_bf16():
    _, metrics, _ = updated(episode(0, []), True, dtype="bf16", algorithm={"clip_ratio": 1e-6})
    assert (metrics["clip_fraction"], metrics["approx_kl"]) == (0, 0)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_a_tie_is_found_whatever_scales_the_advantages_and_a_failure_breaks_it(scale):
    scores = [0.1, 0.1, 0.1, 0.7, 0.7, np.nan, 0.1, 0.2, 0.7, 1 / 3, 1 / 3, 1 / 3]
    batch = episode(0, []).with_columns(score=np.array(scores, np.float32), finish_reason=["stop"] * 12)
    batch = batch.with_columns(**group_advantage(batch, context_for(group=3, advantage_scale=scale)))
    assert updated(batch, True)[1]["computed_fraction"] == 6 / 12
