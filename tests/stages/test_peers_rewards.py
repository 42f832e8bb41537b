"""TRL's and verl's own rewards, from their installed packages, give in Rota what they give when called their way."""

import sys
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conf.schema import ModelConfig
from conf.schema.reward import CallConfig
from stages.ops.failures import is_not_applicable
from stages.rewards.functions import load_reward
from stages.rewards.reward import Sample, TrainerState
from tests.stages.helpers import ragged
from tests.stages.scoring import CHAT, scored

pytestmark = pytest.mark.slow
TEXTS = [
    r"<think>A third.</think> So \boxed{\frac{1}{3}}.",
    r"It is \boxed{\frac{1}{2}}" + "\n#### 12",
    r"<think>Not done, but \boxed{12}",
    "<think>\nSix and six.\n</think>\nAnswer: 12\n#### 12",
    r"\boxed{7}",
]
SOLUTIONS = [r"$\frac{1}{3}$", r"$\frac{1}{3}$", "$12$", "$12$", "no maths here"]
TRUTHS = [r"\frac{1}{3}", "12", "12", "12", "8"]
IDS = [[5, 6, 5, 6, 5, 6], [1, 2, 3], [4] * 9, [7, 8], [9] * 12]


@pytest.fixture
def verl(monkeypatch):
    """`make setup` installs it apart from the other packages."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "peers"))])


def answered(reference, rows, **args):
    """As a reward's process does it, without the seconds that each would take to import the library."""
    reward = load_reward(ModelConfig(function=reference, call=CallConfig(args=args)))
    samples = [Sample(CHAT, text, row, "", None, ids) for text, row, ids in zip(TEXTS, rows, IDS, strict=True)]
    calls = [reward.call(some, TrainerState()) for some in ([samples] if reward.batched else zip(samples))]
    answers = [answer for call in calls for answer in call.answers(call.run())]
    assert [answer.error for answer in answers] == [""] * len(rows)
    return answers


def as_trl_calls_it(function):
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    rewards = function(prompts=[CHAT] * len(TEXTS), completions=completions, completion_ids=IDS, solution=SOLUTIONS)
    assert len(set(rewards)) > 1
    return [np.nan if reward is None else reward for reward in rewards]


def verl_rows(source):
    return [
        {"data_source": source, "reward_model": {"style": "rule", "ground_truth": truth}, "extra_info": {"index": 0}}
        for truth in TRUTHS
    ]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", {"max_len": 10}),
        ("get_repetition_penalty_reward", {}),
        ("get_repetition_penalty_reward", {"ngram_size": 2, "max_penalty": -0.5}),
        ("get_soft_overlong_punishment", {"max_completion_len": 10, "soft_punish_cache": 5}),
    ],
)
def test_each_of_trls_rewards(name, args):
    found = resolve_name(f"trl.rewards:{name}")
    answers = answered(f"trl.rewards:{name}", [{"solution": solution} for solution in SOLUTIONS], **(args or {}))
    assert_array_equal([answer.score for answer in answers], as_trl_calls_it(found if args is None else found(**args)))


def test_trls_accuracy_in_a_rewards_process():
    from trl.rewards import accuracy_reward

    settings = ModelConfig(function="trl.rewards:accuracy_reward", num_cpu=1)
    rows = [{"solution": solution} for solution in SOLUTIONS]
    scores, context = scored(settings, TEXTS, rows, prompt=CHAT, response_ids=ragged(IDS, np.int32))
    assert_array_equal(scores, as_trl_calls_it(accuracy_reward))
    assert is_not_applicable(scores).tolist() == [False] * 4 + [True]
    assert context.state["extras"][4]["gold_parsed"] == "[unparseable]"


@pytest.mark.parametrize(
    ("module", "args"),
    [("gsm8k", {}), ("gsm8k", {"method": "flexible", "format_score": 0.1}), ("math_reward", {}), ("math_dapo", {})],
)
def test_verls_functions_for_single_data_sets(verl, module, args):
    reference = f"verl.utils.reward_score.{module}:compute_score"
    own = [resolve_name(reference)(text, truth, **args) for text, truth in zip(TEXTS, TRUTHS, strict=True)]
    expected = [result["score"] if isinstance(result, dict) else result for result in own]
    assert len(set(expected)) > 1
    assert [answer.score for answer in answered(reference, verl_rows("any"), **args)] == expected


def test_verls_batch_function(verl):
    reference = "verl.utils.reward_score.math_batch:compute_score_batched"
    own = resolve_name(reference)(["any"] * 5, TEXTS, TRUTHS, [{}] * 5)
    assert [answer.score for answer in answered(reference, verl_rows("any"))] == own == [1, 0, 1, 0, 0]


def test_verls_default_on_mixed_data_in_a_rewards_process(verl):
    reference = "verl.utils.reward_score:default_compute_score"
    rows = verl_rows("openai/gsm8k") + verl_rows("lighteval/MATH")
    own = [
        resolve_name(reference)(row["data_source"], text, row["reward_model"]["ground_truth"], row["extra_info"])
        for text, row in zip(TEXTS * 2, rows, strict=True)
    ]
    assert own[:5] != own[5:]
    assert_array_equal(scored(ModelConfig(function=reference, num_cpu=1), TEXTS * 2, rows)[0], own)
