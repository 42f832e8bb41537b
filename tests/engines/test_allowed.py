"""Samplers record the set that each token was drawn from, and the trainer normalises over the same one."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.schema import Config, SamplingConfig
from stages.batch import Batch, Ragged
from stages.chat.grammars import Constraint, grammar_for
from stages.engines.allowed import TokenSet, decode_sets, encode_sets
from stages.engines.inputs import ModelInput
from stages.engines.requests import Request
from stages.engines.responses import respond
from stages.models.logprobs import LogitTransform, Targets, chosen_logprobs
from tests.engines.support import assert_close, batch_of, make, save_model
from tests.engines.test_sglang import needs_sglang, start

pytestmark = pytest.mark.usefixtures("alone")
PROMPTS = Batch({"prompt_ids": Ragged.from_rows([[5, 6, 7], [9], [5, 6, 7]], np.int32)})
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("peaked"), initializer_range=0.5))


def as_mask(tokens, width):
    return np.ones(width, bool) if tokens is None else np.isin(np.arange(width), tokens.ids) != tokens.is_complement


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([None, "1000", "0110", "1101", "1111"])), st.integers(0, 9))
def test_sets_that_were_stored_in_two_rounds_come_back_as_they_were(patterns, cut):
    masks = [np.array(list(pattern or "1111")) == "1" for pattern in patterns]
    sets = [pattern and TokenSet.of(mask) for pattern, mask in zip(patterns, masks, strict=True)]
    runs = np.concatenate([encode_sets(sets[:cut]), encode_sets(sets[cut:], cut)])
    assert [as_mask(one, 4).tolist() for one in decode_sets(runs, len(sets))] == [mask.tolist() for mask in masks]


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_heads_outputs_and_gradients_are_those_of_a_masked_softmax(cap):
    torch.manual_seed(0)
    masks = torch.tensor([[0, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 0, 1, 0], [1] * 5]).bool()
    ids, temperatures = torch.tensor([1, 2, 3, 0]), torch.tensor([[0.5], [1.0], [2.0], [0.7]])
    targets = Targets(ids, temperatures, [TokenSet.of(mask.numpy()) for mask in masks])
    hidden, weight, mix = torch.randn(4, 3).requires_grad_(), torch.randn(5, 3).requires_grad_(), torch.randn(2, 4)
    logits = cap * torch.tanh(hidden @ weight.T / cap) if cap else hidden @ weight.T
    wanted = torch.distributions.Categorical(logits=(logits / temperatures).masked_fill(~masks, -1000))
    expected = torch.stack([wanted.log_prob(ids), wanted.entropy()])
    found = chosen_logprobs(hidden, weight, targets, True, transform=LogitTransform(cap=cap))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad((one * mix).sum(), [hidden, weight]) for one in (found, expected)))


def check_nucleus(generator, path, sampling, warpers):
    generated = respond(generator, PROMPTS, np.arange(3), sampling, records_sets=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)
    for row, (prompt, ids) in enumerate(
        zip(PROMPTS["prompt_ids"].tolist(), generated.response_ids.tolist(), strict=True)
    ):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / sampling.temperature
        expected = transformers.LogitsProcessorList(warpers)(None, logits).log_softmax(-1)
        recorded = np.array([as_mask(one, 260) for one in decode_sets(generated.allowed[row], len(ids))])
        same = (recorded == expected.isfinite().numpy()).all(1)  # rounding may move a token across the threshold
        assert same.mean() > 0.7
        assert_close(generated.logprobs[row][same], expected[range(len(ids)), ids].numpy()[same], 1e-3)
    batch = PROMPTS.with_columns(response_ids=generated.response_ids, allowed=generated.allowed)
    for fast in (True, False):
        scorer = make("frozen", path, runtime={"fast_paths": fast})
        scorer.network.logit_transform = scorer.network.logit_transform if fast else None
        assert_close(scorer.logprobs(batch, sampling.temperature), generated.logprobs, 1e-3)
    whole = scorer.logprobs(batch.without("allowed"), sampling.temperature)
    assert (generated.logprobs.values - whole.values).mean() > 0.02


def check_grammar(generator, path):
    grammar = grammar_for(generator.chat, [{"role": "user", "content": "Who?"}], Constraint(SCHEMA))
    prompt = ModelInput(np.array([5, 6], np.int32), np.zeros(0, np.int32))
    samplings = [SamplingConfig(temperature=1.5), SamplingConfig(temperature=0.5, top_p=0.8)]
    completions = generator.complete([Request(prompt, 20, 0, one, grammar, records_sets=True) for one in samplings])
    for sampling, completion in zip(samplings, completions, strict=True):
        assert generator.chat.decode(completion.ids).startswith('{"name":')
        batch = batch_of(
            [prompt.prompt], [completion.ids], allowed=Ragged.from_rows([encode_sets(completion.allowed)], np.int32)
        )
        batch = batch.with_columns(
            temperatures=batch["response_ids"].like(np.full(len(completion.ids), sampling.temperature))
        )
        assert_close(make("frozen", path).logprobs(batch, 1.0).values.copy(), completion.logprobs, 1e-3)
        assert abs(completion.logprobs[0]) < 1e-5, "the grammar leaves one token to begin with"


TOP_P = (
    SamplingConfig(max_new_tokens=10, temperature=0.8, top_p=0.8, ignore_eos=True),
    [transformers.TopPLogitsWarper(0.8)],
)
TOP_K = SamplingConfig(max_new_tokens=10, temperature=2, top_k=5, ignore_eos=True), [transformers.TopKLogitsWarper(5)]


@pytest.mark.parametrize("case", [TOP_P, TOP_K], ids=["top_p", "top_k"])
def test_the_built_in_sampler_records_the_set_that_transformers_keeps(path, case):
    check_nucleus(make("sampler", path), path, *case)


def test_requests_under_a_grammar_at_their_own_temperatures_agree_with_the_trainer(path):
    check_grammar(make("sampler", path), path)


@needs_sglang
@pytest.mark.slow
def test_sglang_does_all_of_that_too(path, tmp_path):
    config = Config()
    config.rollout.agent = "agent.py:agent"
    with closing(start(tmp_path, path, config=config)) as engine:
        check_nucleus(engine, path, *TOP_P)
        check_nucleus(engine, path, *TOP_K)
        check_grammar(engine, path)
