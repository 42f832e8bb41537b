import math
import re
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.schema import SamplingConfig
from stages.backends.sampling import decoding, kv_cache
from stages.backends.sampling.generation import draw
from stages.batch import Ragged
from stages.engines.base import Meter, NotResident
from stages.engines.inputs import ModelInput
from stages.engines.requests import Request
from stages.models import kernels
from stages.models.logprobs import Targets, chosen_logprobs, plain_logprobs
from tests.engines.support import assert_close, batch_of, in_instalments, make, sample, sample_batch, save_model, train

pytestmark = pytest.mark.usefixtures("alone")
PROMPTS = list(sample_batch()["prompt_ids"])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox"])
def test_samples_depend_on_neither_the_path_nor_the_batch(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN_ABOVE", 0)
    ends = list(range(2, 260, 15))  # rows end at different steps, and waiting ones take their slots
    path = save_model(tmp_path, kind, initializer_range=0.2, eos_token_id=ends)
    plain = sample(make("sampler", path, runtime={"fast_paths": False}), PROMPTS, temperature=0.7)
    assert set(plain.finish_reason) == {"stop", "length"}
    for row, reason in zip(plain.response_ids, plain.finish_reason, strict=True):
        assert np.isin(row, ends).tolist() == [False] * (len(row) - 1) + [reason == "stop"]
    assert_close(plain.logprobs, make("frozen", path).logprobs(batch_of(PROMPTS, plain.response_ids), 0.7))
    for slots, tokens in ((1, 99), (3, 10), (32, 99)):
        sampler = make("sampler", path, generation_batch_size=slots, runtime={"max_tokens_per_pass": tokens})
        fast = sample(sampler, PROMPTS, temperature=0.7)
        assert fast.response_ids.tolist() == plain.response_ids.tolist()
        assert_close(fast.logprobs, plain.logprobs)
    assert set(sample(sampler, PROMPTS, ignore_eos=True).response_ids.lengths) == {12}


def test_short_rows_are_not_padded_to_long_ones_and_sample_the_same(tmp_path, monkeypatch):
    path = save_model(tmp_path, initializer_range=0.2, eos_token_id=list(range(2, 260, 15)))
    prompts = [*PROMPTS * 3, np.arange(100) + 3, *PROMPTS, np.arange(70) + 5]
    plain = sample(make("sampler", path, runtime={"fast_paths": False}), prompts)
    attend, shapes = kv_cache.scaled_dot_product_attention, []

    def recording(query, keys, *others, **options):
        shapes.append((keys.shape[0], keys.shape[2]))
        return attend(query, keys, *others, **options)

    monkeypatch.setattr(kv_cache, "scaled_dot_product_attention", recording)
    fast = sample(make("sampler", path, generation_batch_size=32), prompts)
    assert fast.response_ids.tolist() == plain.response_ids.tolist()
    assert_close(fast.logprobs, plain.logprobs)
    (long_rows, long), (short_rows, short) = shapes[:2]
    assert long_rows <= 2 < short_rows
    assert short <= max(map(len, PROMPTS)) + 1 < long


@pytest.mark.parametrize(
    ("kind", "config"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 44})], ids=["gqa", "mha", "window"]
)
def test_a_groups_prompt_is_read_once_and_its_rows_sample_the_same(kind, config, tmp_path, monkeypatch):
    path = save_model(tmp_path, kind, initializer_range=0.2, eos_token_id=list(range(2, 260, 15)), **config)
    prompts = [np.arange(length) + length for length in (40, 33, 36) for _ in range(6)] + [np.arange(35) + 3]
    plain = sample(make("sampler", path, runtime={"fast_paths": False}), prompts)
    attend, shapes = kv_cache.cpu_attention, []

    def recording(query, keys, *others):
        shapes.append((keys.shape[0], keys.shape[2]))
        return attend(query, keys, *others)

    monkeypatch.setattr(kv_cache, "cpu_attention", recording)
    monkeypatch.setattr(kv_cache, "CALL_COSTS", 1)
    fast = sample(make("sampler", path, generation_batch_size=14), prompts)
    assert fast.response_ids.tolist() == plain.response_ids.tolist()
    assert_close(fast.logprobs, plain.logprobs)
    (_, own_tokens), *of_prompts = shapes[:4]
    assert (own_tokens, of_prompts) == (41 - 33, [(1, 33)] * 3)


def test_the_fixed_sizes_of_cuda_graphs_change_no_sample(tmp_path, monkeypatch):
    """Capture needs a GPU. The stand-in, like a graph, reads and writes only the tensors that it was made with."""

    def capture(cache, inputs, length):
        spans = [kv_cache.Span(slice(None), length)]
        hidden = cache._step(inputs, spans)
        return SimpleNamespace(replay=lambda: hidden.copy_(cache._step(inputs, spans))), inputs, hidden

    monkeypatch.setattr(kv_cache.KVCache, "_capture", capture)
    monkeypatch.setattr(kv_cache, "GRAPH_LENGTH_STEP", 8)
    path = save_model(tmp_path, initializer_range=0.2, eos_token_id=list(range(2, 260, 15)))
    sampler = make("sampler", path, generation_batch_size=20)
    expected = sample(sampler, PROMPTS * 5)
    sampler.cache.use_graphs = True
    assert_close(sample(sampler, PROMPTS * 5).logprobs, expected.logprobs)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_stop_string_ends_a_response_where_transformers_ends_it(tmp_path, fast_paths):
    path = save_model(tmp_path, initializer_range=0.3)
    sampler = make("sampler", path, runtime={"fast_paths": fast_paths}, generation_batch_size=2)
    whole, tokenizer = sample(sampler, PROMPTS, temperature=0, max_new_tokens=30), sampler.chat.tokenizer
    stop = [re.search("[!-~]{2}", text[3:])[0] for text in sampler.decode(whole.response_ids)[:2]]
    cut = sample(sampler, PROMPTS, temperature=0, max_new_tokens=30, stop=stop)
    assert set(cut.finish_reason) == {"stop", "length"}
    model = AutoModelForCausalLM.from_pretrained(path)
    for row, prompt in enumerate(PROMPTS):
        expected = model.generate(torch.tensor(prompt)[None], max_new_tokens=30, stop_strings=stop, tokenizer=tokenizer)
        assert cut.response_ids[row].tolist() == expected[0, len(prompt) :].tolist()
        assert np.allclose(cut.logprobs[row], whole.logprobs[row][: len(cut.logprobs[row])], atol=1e-4)


def test_greedy_equals_transformers(tmp_path):
    path = save_model(tmp_path, initializer_range=0.3)
    expected = AutoModelForCausalLM.from_pretrained(path).generate(torch.tensor([[9, 8, 7]]), max_new_tokens=12)
    for sampling in ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}):
        assert sample(make("sampler", path), [[9, 8, 7]], **sampling).response_ids.tolist() == expected[:, 3:].tolist()


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
    ],
)
def test_draws_follow_the_distribution(sampling, shares):
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log()
    tokens, logprobs, _ = draw(logits.expand(1000, -1), torch.arange(1000) / 1000, SamplingConfig(**sampling))
    assert (torch.bincount(tokens, minlength=5) / 1000).tolist() == pytest.approx(shares, abs=2e-3)
    assert_close(logprobs, logits[tokens])


def test_temperature_is_in_every_logprob():
    """Log-probabilities that leave the temperature out are not those of the distribution sampled."""
    logits, first = torch.tensor([[2.0, 0.0]]), torch.tensor([0])
    found = [
        draw(logits, torch.tensor([0.5]), SamplingConfig(temperature=0.5))[1],
        chosen_logprobs(logits, torch.eye(2), Targets(first, 0.5), False)[0],
        plain_logprobs(logits, Targets(first, 0.5), False)[0],
    ]
    assert torch.cat(found).tolist() == pytest.approx([-0.01815] * 3, abs=1e-5)
    with pytest.raises(ValueError, match="temperature above 0"):
        train(make("trainer"), temperature=0)


def test_a_seed_alone_decides_a_sample():
    sampler = make("sampler")
    first = sample(sampler, [[5]] * 3, seeds=[1, 2**62, 1]).response_ids.tolist()
    assert first[0] == first[2] != first[1]
    assert sample(sampler, [[7, 7], [5]], seeds=[9, 2**62]).response_ids.tolist()[1] == first[1]
    assert len(sample(sampler, []).response_ids) == 0


def test_a_shared_prompt_is_computed_once():
    sampler = make("sampler", generation_batch_size=3)
    sample(sampler, [[5] * 50] * 8, ignore_eos=True)
    assert sampler.meter.tokens == 50 + 8 * 11
    assert sampler.measured_bytes()["kv_cache"] == 2 * 2 * 3 * 2 * 62 * 16 * 4


def test_ids_outside_the_tokenizer(tmp_path):
    """The embedding table may have more rows than the tokenizer has tokens."""
    path = save_model(tmp_path, vocab_size=2000)
    sampler = make("sampler", path)
    generated = sample(sampler, PROMPTS)
    assert generated.response_ids.values.max() >= 260
    assert_close(generated.logprobs, make("trainer", path).logprobs(batch_of(PROMPTS, generated.response_ids), 1.0))
    letter = sampler.chat.tokenizer.convert_tokens_to_ids("a")
    assert sampler.decode(Ragged.from_rows([[1999, letter, 260, 2], []], np.int32)) == ("a", "")


def test_learned_positions_end_a_response(tmp_path):
    sampler = make("sampler", save_model(tmp_path, "gpt2", n_positions=40))
    generated = sample(sampler, [[5] * 39, [5] * 34], ignore_eos=True)
    assert (generated.response_ids.lengths.tolist(), generated.finish_reason) == ([1, 6], ("length", "length"))
    with pytest.raises(ValueError, match="fewer than the model's 40"):
        sample(sampler, [[5] * 40])


def test_an_alias_follows_its_trainer(monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN_ABOVE", 0)
    trainer, copy = make("trainer"), make("sampler", source="trainer")
    alias = make("sampler", source="trainer", shared=trainer)
    before = sample(alias, PROMPTS)
    train(trainer)
    alias.receive_weights(iter(()), 1)
    copy.receive_weights(trainer.weight_buckets(), 1)
    after = sample(alias, PROMPTS)
    assert after.version == 1
    assert after.response_ids.tolist() != before.response_ids.tolist()
    assert_close(after.logprobs, sample(copy, PROMPTS).logprobs, 0)
    for engine, part in ((alias, "kv_cache"), (trainer, "weights")):
        engine.offload([part])
        with pytest.raises(NotResident, match=part):
            sample(alias, PROMPTS)
        engine.onload([part])
    trainer.network.weights["model.norm.weight"].held.fill_(math.nan)
    with pytest.raises(FloatingPointError, match="diverged"):
        sample(alias, PROMPTS)


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("per_round", [1, 5])
def test_instalments_equal_whole_responses(tmp_path, fast_paths, per_round):
    path = save_model(tmp_path, initializer_range=0.2, eos_token_id=list(range(2, 260, 30)))
    sampler = make("sampler", path, runtime={"fast_paths": fast_paths})
    texts = sampler.decode(sample(sampler, PROMPTS).response_ids)
    stop = [found[0] for text in texts if (found := re.search("[!-~]{2}", text))][:1]  # it spans two rounds
    whole = sample(sampler, PROMPTS, stop=stop)
    assert (len(stop), set(whole.finish_reason)) == (1, {"stop", "length"})
    pieces = in_instalments(sampler, PROMPTS, SamplingConfig(max_new_tokens=12, stop=stop, tokens_per_round=per_round))
    assert (pieces.response_ids.tolist(), pieces.finish_reason) == (whole.response_ids.tolist(), whole.finish_reason)
    assert_close(pieces.logprobs, whole.logprobs)


def read_every(steps, monkeypatch):
    """The CPU then keeps its tokens unread, as a GPU does."""
    monkeypatch.setitem(decoding.STEPS_A_READ, "cpu", steps)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_reading_the_tokens_every_few_steps_changes_no_completion(kind, tmp_path, monkeypatch):
    """GPT-2's positions end with the longest request, so a row that runs on past its end must stay within them."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = experts if kind == "qwen3_moe" else {"n_positions": max(map(len, PROMPTS)) + 21}
    path = save_model(tmp_path, kind, initializer_range=0.2, eos_token_id=list(range(2, 260, 25)), **config)
    sampler = make("sampler", path, generation_batch_size=4, algorithm={"replay_routing": kind == "qwen3_moe"})
    settings = [SamplingConfig(), SamplingConfig(top_k=5, stop=list("aeiou")), SamplingConfig(ignore_eos=True)]
    longest = max(PROMPTS, key=len)
    requests = [
        Request(ModelInput(ids, ids[:0]), tokens, seed, settings[seed % 3], records_sets=True)
        for seed, (ids, tokens) in enumerate(product([*PROMPTS[:3], longest], [1, 8, 11, 21]))
    ]
    results = []
    for steps in (1, 8):
        read_every(steps, monkeypatch)
        sampler.meter = Meter()
        results.append((sampler.complete(requests), sampler.meter))
    (each_step, each_meter), (later, later_meter) = results
    assert {one.stopped for one in each_step} == {True, False}
    for found, expected in zip(later, each_step, strict=True):
        assert (found.ids.tolist(), found.stopped) == (expected.ids.tolist(), expected.stopped)
        assert_close(found.logprobs, expected.logprobs)
        assert [one.ids.tolist() for one in found.allowed] == [one.ids.tolist() for one in expected.allowed]
        assert np.array_equal(found.routed_experts, expected.routed_experts)
    assert (later_meter.tokens, later_meter.flops) == (each_meter.tokens, pytest.approx(each_meter.flops))


def test_the_prefix_cache_keeps_nothing_that_a_turn_drew_after_its_end(tmp_path, monkeypatch):
    read_every(8, monkeypatch)
    path = save_model(tmp_path, initializer_range=0.2, eos_token_id=list(range(2, 260, 5)))
    sampler = make("sampler", path)
    sampler.open_stream(len(PROMPTS))
    contexts, cached = PROMPTS, None
    for _ in range(2):
        requests = [Request(ModelInput(ids, ids[:0]), 8, seed, SamplingConfig()) for seed, ids in enumerate(contexts)]
        replies = [reply for _, reply in sorted(sampler.exchange(dict(enumerate(requests))).items())]
        assert min(len(reply.ids) for reply in replies) < 7
        expected = make("frozen", path).logprobs(batch_of(contexts, [reply.ids for reply in replies]), 1.0)
        assert_close(np.concatenate([reply.logprobs for reply in replies]), expected.values)
        assert cached in (None, [reply.cached_tokens for reply in replies])
        contexts = [np.r_[ids, reply.ids, 9].astype(np.int32) for ids, reply in zip(contexts, replies, strict=True)]
        cached = [len(ids) - 2 for ids in contexts]
