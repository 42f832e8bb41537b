"""A trainer on one rank, against transformers and torch alone."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.errors import Refusal
from stages.engines.base import NotResident, Outputs
from stages.engines.inputs import ModelInput
from stages.model_files.folders import model_folder
from stages.models import kernels, logprobs, packing
from tests.engines.support import (
    assert_close,
    batch_of,
    first_gradients,
    loss_for,
    make,
    sample_batch,
    save_model,
    saved,
    state_of,
    train,
    weights_of,
)
from tests.models.sweep import reference_gradients

pytestmark = pytest.mark.usefixtures("alone")


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3", "mistral", "gpt_neox", "gemma2"])
def test_logprobs_and_gradients_equal_transformers(kind, fast, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN_ABOVE", 0)
    if kind in ("gpt2", "llama"):  # whatever this processor prefers; the others take its own choice
        monkeypatch.setattr(kernels, "_prefers_onednn", kernels._suits_onednn)
    if kind in ("qwen2", "gemma2"):
        monkeypatch.setattr(packing, "SPLIT_SAVES", 1)
    monkeypatch.setitem(logprobs.LOGIT_CHUNK, "cpu", 260 * 5)
    monkeypatch.setitem(logprobs.LOGITS_KEPT, "cpu", 260 * 12)
    extra = {"mistral": {"sliding_window": None}, "gemma2": {"final_logit_softcapping": 0.5}}.get(kind, {})
    path = save_model(tmp_path, kind, initializer_range=0.1, **extra)
    trainer, batch = make("trainer", path, runtime={"fast_paths": fast}), sample_batch()
    assert trainer.network.packed == fast
    expected, gradients = reference_gradients(path, batch, 0.7)
    assert_close(trainer.logprobs(batch, 0.7), expected)
    result = train(trainer, temperature=0.7, entropy=True)
    assert_close(first_gradients(trainer), gradients)
    assert result.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-5)


def test_one_long_response_does_not_pad_the_attention_of_the_others():
    rows = [ModelInput(np.arange(20), np.full(length, length)) for length in (10, 1000, 12, 11)]
    pack = packing.Pack(rows, "cpu")
    attention = packing.PaddedAttention(pack.segments, pack.ids.device)
    assert [batch.queries.shape for batch in attention.batches] == [(1, 20), (3, 12), (1, 1000)]


@pytest.mark.parametrize("head", ["value", "score"])
@pytest.mark.parametrize("path", ["random:gpt2", "random:llama", "random:qwen2"])
def test_scalar_heads_have_the_plain_gradients(path, head):
    fast, plain = (make("trainer", path, head, runtime={"fast_paths": flag}) for flag in (True, False))
    assert train(fast).loss == pytest.approx(train(plain).loss, abs=1e-5)
    assert_close(first_gradients(fast), first_gradients(plain))


@pytest.mark.parametrize("stage", range(4))
def test_clipped_steps_equal_torch_adamw(stage):
    settings = {"lr": 1e-3, "clip_grad": 0.05, "weight_decay": 0.1, "eps": 1e-4}
    trainer = make("trainer", "random:gpt2", zero_stage=stage, optimizer=settings, gradient_checkpointing=stage % 2)
    model = AutoModelForCausalLM.from_pretrained(model_folder("random:gpt2")).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1, eps=1e-4)
    for seed in range(3):
        batch, chosen = sample_batch(seed), []
        for prompt, response in zip(batch["prompt_ids"], batch["response_ids"], strict=True):
            logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
            chosen.append(logits.log_softmax(-1)[range(len(response)), response.tolist()])
        optimizer.zero_grad()
        loss_for(batch)(batch, Outputs(torch.cat(chosen)))[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        assert train(trainer, seed).grad_norm == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.05
    assert_close(weights_of(trainer), {name: parameter.data for name, parameter in model.named_parameters()})


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_restored_trainer_repeats_bit_for_bit_on_several_threads(tmp_path, kind):
    path = save_model(tmp_path, kind, hidden_size=256, vocab_size=5000, tie_word_embeddings=True)
    rng = np.random.default_rng(0)
    batch = batch_of([rng.integers(0, 9, 30)] * 6, [rng.integers(0, 9, length) for length in range(40, 46)])
    first, second = make("trainer", path), make("trainer", path)
    torch.set_num_threads(2)
    try:
        first.step(batch, loss_for(batch))
        second.restore(saved(first))
        assert first.step(batch, loss_for(batch)) == second.step(batch, loss_for(batch))
    finally:
        torch.set_num_threads(1)
    assert_close(state_of(first), state_of(second), 0)


def test_dropout_is_off(tmp_path):
    """With dropout on, a policy's ratio to itself would not be 1."""
    path = save_model(tmp_path, "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    old, seen = make("frozen", path).logprobs(sample_batch(), 1.0), {}

    def loss(batch, outputs):
        seen.update(
            zip(
                batch["sample_id"], outputs.logprobs.detach().split(batch["response_ids"].lengths.tolist()), strict=True
            )
        )
        return outputs.logprobs.sum(), {}

    make("trainer", path, gradient_checkpointing=True).step(sample_batch(), loss)
    assert_close(torch.cat([seen[row] for row in range(7)]).numpy(), old)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_a_nan_gradient_changes_nothing(stage, dtype):
    """A gradient that overflows must never reach the weights."""
    trainer, untouched = (make("trainer", zero_stage=stage, dtype=dtype, optimizer={"warmup_steps": 5}) for _ in "ab")
    train(trainer), train(untouched)
    assert trainer.step(sample_batch(), lambda _, outputs: (outputs.logprobs.sum() * math.nan, {})).skipped
    assert_close(state_of(trainer), state_of(untouched), 0)
    assert train(trainer, 1) == train(untouched, 1)
    assert_close(weights_of(trainer), weights_of(untouched), 0)


@pytest.mark.parametrize("stage", [0, 3])
def test_bf16_keeps_small_updates(stage):
    """Without fp32 masters, bf16 rounds small updates away.

    The final norm's weights start at 1, where bf16 cannot tell 1 - 1e-4 from 1.
    """
    trainer = make("trainer", dtype="bf16", zero_stage=stage, optimizer={"lr": 1e-4})
    trainer.network.weights["model.norm.weight"].parameter.register_hook(torch.ones_like)
    for _ in range(100):
        trainer.step(batch_of([[5]], [[6]]), lambda _, outputs: (outputs.logprobs.sum() * 0, {}))
    assert_close(state_of(trainer)["master/model.norm.weight"], torch.full((64,), 0.99))
    assert_close(weights_of(trainer)["model.norm.weight"], torch.full((64,), 0.99).bfloat16(), 0)
    assert trainer.network.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.5, 1, 1, 0.8828, 0.6, 0.3172, 0.2]),
    ],
)
def test_the_schedule_ends_with_the_run_and_survives_a_restore(schedule, rates):
    def trainer():
        runtime = {"num_episode": 3, "sample_per_episode": 7, "train_global_batch_size": 4}
        return make(
            "trainer", runtime=runtime, optimizer={"lr": 1e-3, "min_lr": 2e-4, "warmup_steps": 2, "schedule": schedule}
        )

    first, second = trainer(), trainer()
    found = [train(first).lr for _ in range(3)]
    second.restore(saved(first))
    found += [train(second).lr for _ in range(4)]
    assert np.array(found) * 1000 == pytest.approx(rates, abs=1e-4)


def test_empty_batches_and_responses():
    trainer = make("trainer")
    before = weights_of(trainer)
    assert not trainer.step(batch_of([], []), None).skipped
    assert len(trainer.logprobs(batch_of([], []), 1.0)) == 0
    silent = batch_of([[5, 6], [5, 6]], [[], []])
    assert trainer.logprobs(silent, 1.0).lengths.tolist() == [0, 0]
    assert trainer.step(silent, lambda _, outputs: (outputs.logprobs.sum(), {})).grad_norm == 0
    assert_close(weights_of(trainer), before, 0)


@pytest.mark.parametrize(("whole_groups", "column"), [(True, "group_id"), (False, "sample_id")])
def test_what_belongs_together_stays_in_one_micro_batch(whole_groups, column):
    batch, seen = sample_batch().with_columns(sample_id=np.array([0, 0, 1, 1, 2, 2, 3])), []

    def loss(part, outputs):
        seen.append(part[column].tolist())
        return outputs.logprobs.sum(), {}

    make("trainer", runtime={"train_micro_batch_size": 1}).step(batch, loss, whole_groups=whole_groups)
    assert sorted(seen) == [batch[column][rows].tolist() for rows in batch.groups(column)]


def test_an_offloaded_trainer_refuses_work(tmp_path):
    trainer = make("trainer")
    sampler = make("sampler", source="trainer", shared=trainer)
    trainer.offload(["optimizer"])
    trainer.export(tmp_path)
    for work in (lambda: train(trainer), lambda: trainer.save(tmp_path)):
        with pytest.raises(NotResident, match="optimizer"):
            work()
    trainer.offload(["weights"])
    for work in (lambda: trainer.logprobs(sample_batch(), 1.0), lambda: weights_of(sampler)):
        with pytest.raises(NotResident, match=r"'trainer'.*weights"):
            work()


def test_another_models_checkpoint_is_refused():
    with pytest.raises(Refusal, match="another model"):
        make("trainer", lora={"rank": 2}).restore(saved(make("trainer")))


def test_a_full_disk_is_the_writers_error(tmp_path):
    (tmp_path / "rank-0.json").symlink_to("/dev/full")
    write = make("trainer").save(tmp_path)
    with pytest.raises(OSError, match="No space"):
        write()


def test_measured_bytes_and_flops():
    trainer = make("trainer")
    size = sum(tensor.numel() for tensor in weights_of(trainer).values())
    trainer.step(batch_of([[5, 6, 7]] * 2, [[8, 9], [10, 11]]), lambda _, outputs: (outputs.logprobs.sum(), {}))
    assert trainer.measured_bytes() == {"weights": 4 * size, "gradients": 4 * size, "optimizer": 8 * size}
    body, head = size - 2 * 260 * 64, 260 * 64
    assert trainer.meter.tokens == 5
    assert trainer.meter.flops == 3 * (2 * body * 5 + 2 * head * 4 + 4 * 2 * 64 * (1 + 2 + 3 + 4 + 4))
