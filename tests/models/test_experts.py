"""Mixtures of experts on one rank: the balancing loss, and replay of the sampler's routing."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from conf.errors import Refusal
from conf.load import load_config
from conf.schema import SamplingConfig
from flows.plan.compiler.compile import stage_graphs
from flows.plan.types import Hardware
from stages.backends.training.trainer import Trainer
from stages.batch import Ragged
from stages.engines.inputs import inputs_of
from stages.models.capabilities import expert_modules
from stages.models.packing import Pack, Padded
from tests.engines.support import assert_close, batch_of, first_gradients, loss_for, make, sample, sample_batch
from tests.models import sweep
from tests.models.tiny import save_tiny
from tests.support.in_process import Interrupted, resume, run, stop_at

pytestmark = pytest.mark.usefixtures("alone")
REPLAY = {"algorithm": {"replay_routing": True}}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"runtime": {"train_micro_batch_size": 1}, "gradient_checkpointing": True}),
        ("gpt_oss", {"router_loss_coef": 0.5}),
        ("qwen3_next", {"router_loss_coef": 0.5}),
    ],
)
def test_the_balancing_loss_is_the_mean_of_transformers_for_each_row(tmp_path, kind, settings):
    asked = {} if "router_loss_coef" in settings else {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, batch = save_tiny(tmp_path, kind, **asked), sample_batch()
    rows = [torch.tensor([[*row.prompt, *row.response]]) for row in inputs_of(batch)]
    expected = torch.stack([model(input_ids=ids, output_router_logits=True).aux_loss for ids in rows]).mean()
    (0.5 * expected).backward()
    trainer = make("trainer", tmp_path, **settings)
    result = trainer.step(batch, lambda _, outputs: (outputs.logprobs.sum() * 0, {}))
    assert (result.loss, result.sums["router_loss"]) == pytest.approx((expected.item() / 2, expected.item()), rel=1e-5)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert_close({name: grad for name, grad in first_gradients(trainer).items() if name in gradients}, gradients)


def choices_seen(model):
    """For each layer, the experts that each of its calls was given."""
    seen = defaultdict(list)
    for number, experts in enumerate(expert_modules(model).values()):
        experts.register_forward_pre_hook(lambda _, inputs, number=number: seen[number].append(inputs[1].numpy()))
    return seen


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "deepseek_v3", "mixtral", "granitemoe", "qwen3_next"])
def test_the_trainer_uses_the_samplers_experts_for_every_token_and_again_when_it_recomputes(tmp_path, kind):
    model = save_tiny(tmp_path, kind)
    sampler, prompts = make("sampler", tmp_path, generation_batch_size=3, **REPLAY), sweep.PROMPTS * 2
    sampler.chat.stop_ids = list(range(2, 30))
    generated = sample(sampler, prompts, max_new_tokens=8)
    batch, own = batch_of(prompts, generated.response_ids, routed_experts=generated.experts), choices_seen(model)
    for number, row in enumerate(inputs_of(batch)):
        model(input_ids=torch.tensor([[*row.prompt, *row.response[:-1]]]))
        expected = np.stack([calls[number] for calls in own.values()], axis=1)
        assert (np.sort(row.routed_experts) == np.sort(expected)).mean() > 0.95  # two scores may tie within rounding

    trainer = make("trainer", tmp_path, gradient_checkpointing=True, optimizer={"lr": 0.1}, **REPLAY)
    assert_close(trainer.logprobs(batch, 1.0), generated.logprobs, sweep.TOLERANCE)
    trainer.step(batch, loss_for(batch))  # after which its routers would choose otherwise
    free = batch_of(prompts, generated.response_ids)
    assert abs(trainer.logprobs(batch, 1.0).values - trainer.logprobs(free, 1.0).values).max() > 0.01

    seen, order = choices_seen(trainer.network.model), []
    trainer.step(batch, lambda part, outputs: order.append(part["sample_id"]) or loss_for(batch)(part, outputs))
    (members,) = order
    rows = [type(row)(row.prompt, row.response[:-1], row.routed_experts) for row in inputs_of(batch.select(members))]
    layout = Pack(rows, "cpu") if trainer.network.packed else Padded(rows, "cpu", 0)
    for layer, (forward, recomputed) in seen.items():
        for row, places in zip(rows, layout.places, strict=True):
            assert np.array_equal(forward[places], row.routed_experts[:, layer])
            assert np.array_equal(recomputed[places], row.routed_experts[:, layer])


def test_replaying_a_models_own_choices_changes_no_gradient(tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    generated = sample(make("sampler", tmp_path, **REPLAY), sweep.PROMPTS)
    found = []
    for columns in ({}, {"routed_experts": generated.experts}):
        trainer, batch = make("trainer", tmp_path), batch_of(sweep.PROMPTS, generated.response_ids, **columns)
        trainer.step(batch, loss_for(batch))
        found.append(first_gradients(trainer))
    assert_close(*found)


def test_rows_share_a_prompt_only_if_it_was_routed_alike(tmp_path):
    save_tiny(tmp_path, "mixtral")
    experts = [np.tile(np.array(pair, np.int16), (4, 4, 1)) for pair in ([0, 1], [2, 3])]
    batch = batch_of([[5, 6, 7]] * 2, [[8, 9]] * 2, routed_experts=Ragged.from_rows(experts, np.int16))
    model = make("frozen", tmp_path)
    alone = np.concatenate([model.logprobs(batch.select([row]), 1.0).values for row in range(2)])
    assert abs(alone[0] - alone[2]) > 0.01
    assert_close(model.logprobs(batch, 1.0), alone)


def test_instalments_give_the_experts_of_each_token_once(tmp_path):
    save_tiny(tmp_path, "mixtral")
    sampler, prompts = make("sampler", tmp_path, **REPLAY), Ragged.from_rows(sweep.PROMPTS, np.int32)
    sampling, seeds = SamplingConfig(max_new_tokens=7, tokens_per_round=4, ignore_eos=True), np.arange(len(prompts))
    first = sampler.generate(prompts, seeds, sampling, Ragged.from_rows([[]] * len(prompts), np.int32))
    second = sampler.generate(prompts, seeds, sampling, first.response_ids)
    joined, whole = first.experts.extended(second.experts), sampler.generate(prompts, seeds, sampling).experts
    assert np.array_equal(joined.lengths, prompts.lengths + 6)
    assert (joined.values == whole.values).mean() > 0.95


@pytest.mark.parametrize("rounds", [[], ["sampling.tokens_per_round=4"]], ids=str)
def test_a_run_hands_the_experts_to_every_update_and_resumes(tmp_path, rounds, monkeypatch):
    save_tiny(tmp_path / "model", "qwen3_moe")
    covered, step = [], Trainer.step

    def watched(trainer, batch, *args, **options):
        covered.extend(len(row.routed_experts) == len(row.prompt) + len(row.response) - 1 for row in inputs_of(batch))
        return step(trainer, batch, *args, **options)

    monkeypatch.setattr(Trainer, "step", watched)
    settings = [
        *("workflow=grpo", f"models.policy.path={tmp_path}/model", "algorithm.replay_routing=true", *rounds),
        *("runtime.num_episode=2", "runtime.sample_per_episode=16", "sampling.max_new_tokens=6"),
        *("cluster.peak_tflops=1", "models.ppo_policy.router_loss_coef=0.01"),
    ]
    with pytest.raises(Interrupted):
        run(tmp_path / "run", *settings, before_step=stop_at(2, "policy_update"))
    metrics = resume(tmp_path / "run").metrics.read()
    assert len(covered) >= 32
    assert all(covered)
    assert metrics[0]["logprob_gap"] < sweep.TOLERANCE
    assert [row["policy_router_loss"] > 1 for row in metrics if "policy_loss" in row] == [True, True]


def test_replay_is_refused_where_it_could_do_nothing(tmp_path):
    with pytest.raises(Refusal, match=r"would do nothing.*has no experts"):
        run(tmp_path, "algorithm.replay_routing=true")
    with pytest.raises(Refusal, match="trains on nothing"):
        stage_graphs(load_config(["workflow=sft", "algorithm.replay_routing=true"]), Hardware("cpu"))


def test_a_router_that_does_not_take_the_top_k_is_refused(tmp_path):
    save_tiny(tmp_path, "phimoe")
    with pytest.raises(Refusal, match="top-k"):
        make("trainer", tmp_path, **REPLAY)
