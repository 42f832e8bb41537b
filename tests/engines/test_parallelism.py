"""Sequence and expert parallelism over gloo, against one rank. The functions without `test_` run on every rank."""

import math
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stages.batch import Ragged
from stages.models import logprobs
from tests.engines.support import (
    WorkerGroup,
    assert_close,
    assert_same_step,
    batch_of,
    loss_for,
    make,
    resumed,
    sample_batch,
    state_of,
    stepped,
    train,
    weights_of,
)
from tests.models import sweep
from tests.models.tiny import load_whole, save_separate_experts, save_tiny

pytestmark = pytest.mark.usefixtures("alone")
SP, EP = {"sequence_parallel_size": 2}, {"expert_model_parallel_size": 2}
RANKS = [2, pytest.param(4, marks=pytest.mark.long)]
RESULT_SETTINGS = ("head", "lora", "router_loss_coef", "trust_remote_code")
UNEVEN = batch_of([[9] * 40, *([row] for row in range(5))], [[7] * 20, *[[8, 9]] * 5])


@pytest.fixture(scope="module")
def on_ranks():
    started = {}

    def run(ranks, function, *args, **settings):
        if ranks not in started or not started[ranks].pipes:
            started[ranks] = WorkerGroup(ranks)
        return started[ranks].run(function, *args, **settings)

    yield run
    for worker_group in started.values():
        worker_group.close()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    def folder(kind, **changes):
        path = tmp_path_factory.mktemp(kind)
        save_tiny(path, kind, **{"initializer_range": 0.1, "num_hidden_layers": 2, **changes})
        return path

    return folder


def assert_as_on_one_rank(on_ranks, ranks, path, batch=None, **settings):
    batch, same = batch or sample_batch(), {name: settings[name] for name in RESULT_SETTINGS if name in settings}
    settings = {"runtime": {"train_micro_batch_size": 2}, **settings}
    assert_same_step(on_ranks(ranks, stepped, batch, path, **settings), stepped(batch, path, **same))


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("layout", [SP, EP], ids=str)
def test_gradients_are_one_ranks_at_every_zero_stage(on_ranks, tiny, ranks, stage, layout):
    assert_as_on_one_rank(on_ranks, ranks, tiny("qwen3_moe"), zero_stage=stage, router_loss_coef=0.1, **layout)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", {**SP, **EP, "zero_stage": 3, "gradient_checkpointing": True, "router_loss_coef": 0.1}),
        ("gemma2", {**SP, "head": "value", "zero_stage": 2, "mlp_tile_tokens": 5}),
        ("deepseek_v3", {**EP, "zero_stage": 3, "mlp_tile_tokens": 5, "optimizer": {"offload": True}}),
        ("gpt2", {**SP, "head": "score", "lora": {"rank": 2}, "zero_stage": 3}),
        ("mixtral", {**EP, "lora": {"rank": 2}, "gradient_checkpointing": True}),
        ("qwen3_5_moe", {**EP, "zero_stage": 2}),
        ("qwen2_moe", {"zero_stage": 3}),
        ("llama", {"zero_stage": 3, "mlp_tile_tokens": 4, "lora": {"rank": 2, "targets": ["up_proj"]}}),
        ("llama", {"zero_stage": 3, "mlp_tile_tokens": 4, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_options_change_no_gradient(on_ranks, tiny, kind, settings):
    assert_as_on_one_rank(on_ranks, 2, tiny(kind), **settings)


@pytest.mark.parametrize("ranks", RANKS)
def test_more_ranks_than_key_heads_or_than_tokens(on_ranks, tiny, ranks):
    path = tiny("llama", num_key_value_heads=ranks // 2)
    for batch in (sample_batch(), batch_of([[5]], [[6]])):
        assert_as_on_one_rank(on_ranks, ranks, path, batch, sequence_parallel_size=ranks, zero_stage=3)


@pytest.mark.parametrize("settings", [EP, {**EP, "zero_stage": 3}, {"zero_stage": 3}], ids=str)
def test_an_idle_rank_and_experts_that_nobody_chooses(on_ranks, tiny, settings):
    path = tiny("mixtral", num_local_experts=16, num_experts_per_tok=1)
    for batch in (UNEVEN, batch_of([[9]], [[7]])):
        assert_as_on_one_rank(on_ranks, 2, path, batch, runtime={"train_micro_batch_size": 1}, **settings)


@pytest.mark.parametrize("stage", range(4))
def test_ranks_that_call_different_modules_of_a_models_own_experts(on_ranks, tmp_path, stage):
    save_separate_experts(tmp_path)
    assert_as_on_one_rank(on_ranks, 2, tmp_path, UNEVEN, zero_stage=stage, trust_remote_code=True)


def test_routing_is_replayed_across_ranks(on_ranks, tiny):
    batch, random = sample_batch(), np.random.default_rng(0)
    lengths = batch["prompt_ids"].lengths + batch["response_ids"].lengths - 1
    experts = random.permuted(np.tile(np.arange(4, dtype=np.int16), (lengths.sum(), 2, 1)), axis=2)[..., :2]
    batch = batch.with_columns(routed_experts=Ragged(experts, lengths))
    assert_as_on_one_rank(on_ranks, 2, tiny("qwen3_moe"), batch, zero_stage=3, gradient_checkpointing=True, **SP, **EP)


def clipped_and_skipped(path, **settings):
    """A clipped step, one whose gradient is not finite in the experts alone, and one after an offload."""
    trainer = make("trainer", path, optimizer={"clip_grad": 0.01, "eps": 1e-3, "weight_decay": 0.1}, **settings)
    results = [train(trainer)]
    experts = trainer.network.weights["model.layers.0.mlp.experts.down_proj"].parameter
    with experts.register_hook(lambda grad: grad * (math.nan if dist.get_rank() == 0 else 1)):
        results.append(train(trainer, 1))
    trainer.offload(["weights", "optimizer"])
    assert not experts.untyped_storage().nbytes() or not trainer.experts
    trainer.onload(["weights", "optimizer"])
    results.append(train(trainer, 2))
    return [result.skipped for result in results], results[2].grad_norm, state_of(trainer), weights_of(trainer)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_experts_are_clipped_and_skipped_together_with_the_rest(on_ranks, tiny, stage):
    path = tiny("mixtral")
    _, norm, *expected = clipped_and_skipped(path)
    for skipped, found_norm, *found in on_ranks(2, clipped_and_skipped, path, zero_stage=stage, **EP):
        assert skipped == [False, True, False]
        assert found_norm == pytest.approx(norm, rel=1e-5)
        assert_close(found, expected)


def exported(folder, path, **settings):
    trainer = make("trainer", path, runtime={"bucket_mb": 0.02}, optimizer={"eps": 1e-3}, **settings)
    train(trainer)
    trainer.export(folder)
    frozen = make("frozen", path, **settings)
    frozen.receive_weights(trainer.weight_buckets(), 1)
    is_first = dist.get_rank() < trainer.spec.replica_size  # the other replicas have no rows
    return frozen.logprobs(batch_of(sweep.PROMPTS * is_first, sweep.RESPONSES * is_first), 1.0)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("layout", [{**SP, "zero_stage": 3}, {**EP, "zero_stage": 2}], ids=str)
def test_a_checkpoint_restores_on_another_layout_and_transformers_loads_the_export(
    on_ranks, tiny, tmp_path, ranks, layout
):
    path = tiny("qwen3_moe")
    folder, expected = on_ranks(ranks, resumed, None, path=path, **layout)[0]
    assert_close(on_ranks(ranks, resumed, folder, path=path, **layout)[0][1], expected, 0)
    assert_close(resumed(folder, path=path)[1], expected)
    other = {"expert_model_parallel_size": ranks, "zero_stage": 3} if "sequence_parallel_size" in layout else SP
    assert_close(on_ranks(ranks, resumed, folder, path=path, **other)[0][1], expected)

    found = on_ranks(ranks, exported, tmp_path / "export", path, **layout)[0]
    assert_close(found, sweep.logprobs_by_transformers(load_whole(tmp_path / "export"), sweep.PROMPTS, sweep.RESPONSES))
    assert_close(found, exported(tmp_path / "one", path))


def test_experts_in_bf16_resume_bit_for_bit(on_ranks, tiny):
    settings = {"path": tiny("qwen3_moe"), "dtype": "bf16", "zero_stage": 3, **EP, **SP}
    folder, expected = on_ranks(2, resumed, None, **settings)[0]
    assert_close(on_ranks(2, resumed, folder, **settings)[0][1], expected, 0)


class LiveTensors(TorchDispatchMode):
    """The most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in tree_leaves((args, kwargs)) if torch.is_tensor(tensor)}
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not tensor.is_meta and tensor.untyped_storage() not in given:
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def activation_peak(path, **settings):
    trainer, row = make("trainer", path, **settings), np.arange(4000) % 250 + 5
    batch = batch_of([row[:100]], [row[100:]])
    with pytest.MonkeyPatch.context() as patch, LiveTensors() as live:
        patch.setitem(logprobs.LOGIT_CHUNK, "cpu", 260 * 64)  # as far below the row's logits as at a real size
        patch.setitem(logprobs.LOGITS_KEPT, "cpu", 0)
        trainer.step(batch, loss_for(batch))
    return live.peak


@pytest.mark.parametrize("recomputes", [False, True])
def test_two_ranks_each_hold_about_half_of_a_long_rows_activations(on_ranks, tiny, recomputes):
    path = tiny("llama", max_position_embeddings=4096, intermediate_size=128)
    peaks = on_ranks(2, activation_peak, path, gradient_checkpointing=recomputes, **SP)
    assert max(peaks) <= 0.6 * activation_peak(path, gradient_checkpointing=recomputes)


def test_a_tiled_mlp_holds_less(tiny):
    path = tiny("llama", max_position_embeddings=4096, intermediate_size=256)
    whole, tiled = (activation_peak(path, gradient_checkpointing=True, mlp_tile_tokens=tile) for tile in (None, 250))
    assert tiled < 0.5 * whole


def peaks_of_a_mixture(path, folder, **settings):
    """The most that a rank held, with its own share: in loading a frozen model, in a sync to it, and in an export."""
    trainer = make("trainer", path, runtime={"bucket_mb": 0.05}, **settings)
    with LiveTensors() as loading:
        frozen = make("frozen", path, **settings)
    with LiveTensors() as syncing:
        frozen.receive_weights(trainer.weight_buckets(), 1)
    with LiveTensors() as exporting:
        trainer.export(folder)
    share = frozen.measured_bytes()["weights"]
    return loading.peak, share + syncing.peak, share + exporting.peak


@pytest.mark.parametrize("layout", [EP, {"zero_stage": 3}], ids=str)
def test_no_rank_holds_a_whole_mixture(on_ranks, tiny, tmp_path, layout):
    # As at a real size, a layer's experts are above the 100,000 numbers that ZeRO-3 would keep gathered.
    path = tiny("qwen3_moe", num_hidden_layers=12, moe_intermediate_size=1024)
    whole = (path / "model.safetensors").stat().st_size
    assert np.max(on_ranks(2, peaks_of_a_mixture, path, tmp_path, **layout)) < 0.85 * whole
