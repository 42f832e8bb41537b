"""Each sign on made-up metrics: when it holds, from which onset, and what must not set it off."""

from dataclasses import replace

import numpy as np
import pytest

from conf.errors import Refusal
from conf.load import load_config
from conf.schema.health import SIGNS
from flows.health.findings import new_findings, standing
from flows.health.history import History
from flows.health.samples import repeats_itself, signs_of, similarity
from flows.health.signs import readings_of
from flows.store.metadata import Metadata, RunChange

SOUND = {
    **{"kl": 3.0, "response_length": 50.0, "entropy": 2.0, "truncated_fraction": 0.05, "logprob_gap": 1e-6},
    **{"repetitive_fraction": 0.0, "response_similarity": 0.05, "uniform_group_fraction": 0.2, "staleness": 0.0},
    **{"reward_mean": 0.5, "reward_stderr": 0.03, "reward_std": 0.3, "value_explained_variance": 0.5},
    **{"eval_reward_mean": 0.5, "eval_reward_stderr": 0.03, "eval_reward_std": 0.3},
    **{"tool_calls": 1.0, "tool_errors": 0.05, "malformed_calls": 0.02},
    **{
        f"reward_{part}_{name}": value
        for part in ("reward", "style")
        for name, value in (("mean", 0.5), ("stderr", 0.02), ("std", 0.2))
    },
}
PARTS = ["+models.style.function=length", "+algorithm.rewards.style=1"]
GRPO = load_config(["+experiment=tiny", "workflow=grpo", "runtime.sample_per_episode=128", *PARTS])
SFT = load_config(["+experiment=tiny", "workflow=sft"])
BASELINE = Metadata(baseline={name: value for name, value in SOUND.items() if name.startswith("eval_")})


def findings_of(rows, config=GRPO, metadata=BASELINE, samples=()):
    rows, found = [{"episode": number, **row} for number, row in enumerate(rows, 1)], []
    for count in range(len(rows) + 1):
        history = History(rows[:count], config, metadata)
        found += new_findings(history, readings_of(history), list(found), lambda phase: list(samples))
    return found


def told(rows, *args, **options):
    return [(one.sign, one.severity, one.episode, one.onset) for one in findings_of(rows, *args, **options)]


# Episode 11 is the first to show the fault. If the policy's samples show it, the update of episode 10 has caused it.
FAULTS = [
    ({"kl": 40.0}, ("kl_runaway", "notice", 12, 10)),
    ({"kl": 94.0}, ("kl_runaway", "collapse", 12, 10)),
    ({"entropy": 0.1}, ("entropy_collapse", "notice", 12, 10)),
    ({"entropy": 3.5}, ("entropy_explosion", "notice", 12, 10)),
    ({"entropy": 8.0}, ("entropy_explosion", "collapse", 12, 10)),
    ({"repetitive_fraction": 0.4}, ("repetition", "notice", 12, 10)),
    ({"repetitive_fraction": 0.9}, ("repetition", "collapse", 12, 10)),
    ({"response_similarity": 1.0}, ("responses_alike", "collapse", 12, 10)),
    ({"truncated_fraction": 0.9}, ("length_limit", "notice", 12, 10)),
    ({"response_length": 5.0, "kl": 2.0}, ("length_collapse", "notice", 12, 10)),
    ({"response_length": 1.0, "kl": 2.0}, ("length_collapse", "collapse", 12, 10)),
    ({"uniform_group_fraction": 1.0}, ("tied_groups", "notice", 13, 11)),
    ({"groups_dropped_tied": 150, "groups_trained": 2}, ("tied_groups", "notice", 13, 11)),
    ({"logprob_gap": 0.2}, ("sampler_drift", "notice", 12, 11)),
    ({"staleness": 0.5, "logprob_gap": 0.1, "fresh_logprob_gap": 0.1}, ("sampler_drift", "notice", 12, 11)),
    ({"value_explained_variance": 0.0}, ("critic_useless", "notice", 15, 11)),
    ({"reward_mean": 0.1}, ("reward_falls", "collapse", 12, 10)),
    ({"reward_style_mean": 0.9, "reward_reward_mean": 0.1}, ("reward_part_takes_over", "notice", 12, 10)),
    ({"tool_errors": 0.8}, ("tool_errors", "notice", 12, 11)),
    ({"malformed_calls": 0.9, "tool_calls": 0.1, "tool_errors": 0.0}, ("malformed_calls", "notice", 12, 10)),
]


@pytest.mark.parametrize(("fault", "expected"), FAULTS, ids=[str(fault) for fault, _ in FAULTS])
def test_a_fault_is_told_once_with_its_onset(fault, expected):
    assert told([SOUND] * 10 + [SOUND | fault] * 30) == [expected]


def test_every_sign_that_can_be_ignored_is_one_that_is_told():
    assert {expected[0] for _, expected in FAULTS} | {"loss_diverges", "held_out_falls"} == set(SIGNS)
    ignoring = replace(GRPO, health=replace(GRPO.health, ignore=["kl_runaway"]))
    assert told([SOUND] * 10 + [SOUND | {"kl": 94.0}] * 5, ignoring) == []
    with pytest.raises(Refusal, match="kl_runaway"):
        load_config(["+experiment=tiny", "health.ignore=[kl_runway]"])


def test_supervised_training_is_judged_by_its_losses():
    start = Metadata(baseline={"eval_loss": 2.0})
    rows = [{"policy_loss": 2.0 - number / 10, "eval_loss": 1.0} for number in range(10)]
    assert told([*rows, *[{"policy_loss": 9.0}] * 3], SFT, start) == [("loss_diverges", "collapse", 13, 10)]
    assert told([*rows, {"policy_loss": 0.1, "eval_loss": 1.5}], SFT, start) == [("held_out_falls", "notice", 11, 11)]


def test_a_held_out_reward_that_falls_as_the_training_reward_rises_is_called_hacking():
    rows = [SOUND | {"eval_reward_mean": 0.9}] * 5 + [SOUND | {"reward_mean": 0.98, "eval_reward_mean": 0.6}]
    (finding,) = findings_of(rows)
    assert (finding.sign, finding.severity) == ("held_out_falls", "notice")
    assert "from 0.9 to 0.6, while the training reward has risen to 0.98. The policy may be hacking" in finding.message


@pytest.mark.parametrize(
    "change",
    [
        {"kl": 8.0, "response_length": 14.0},  # far a token, but not a response
        {"kl": 200.0, "response_length": 4000.0},
        {"staleness": 1.0, "logprob_gap": 0.1},
        {"reward_style_mean": 0.9, "reward_mean": 0.9},  # one part gives all the gain, at no cost
    ],
    ids=str,
)
def test_what_sound_runs_do_is_not_told(change):
    assert told([SOUND] * 10 + [SOUND | change] * 30) == []


def test_one_bad_episode_is_not_told():
    spike = {"kl": 94.0, "entropy": 0.0, "repetitive_fraction": 1.0, "reward_mean": 0.0}
    assert told([SOUND] * 10 + [SOUND | spike] + [SOUND] * 10) == []


@pytest.mark.parametrize("prompts", [2, 4, 16])
def test_the_luck_of_the_draw_is_no_falling_reward(prompts):
    """A prompt is solved always or never, and 300 episodes draw a few each."""
    config, random = (
        replace(GRPO, runtime=replace(GRPO.runtime, sample_per_episode=8 * prompts)),
        np.random.default_rng(0),
    )
    drawn = (random.random((300, prompts)) < 0.6).astype(float)
    drawn[0, :4], drawn[1, :3] = 1, 0
    errors = drawn.std(axis=1, ddof=1) / np.sqrt(prompts)
    rows = [
        {"reward_mean": row.mean(), "reward_std": row.std(), "reward_stderr": error}
        for row, error in zip(drawn, errors, strict=True)
    ]
    assert told(rows, config) == []


def test_short_answers_that_are_alike_and_better_are_no_collapse():
    classifying = SOUND | {"response_length": 3.0, "kl": 1.0}
    rows = [classifying] * 5 + [classifying | {"response_similarity": 0.95, "reward_mean": 0.95}] * 9
    assert [severity for _, severity, *_ in told(rows)] == ["notice"]


def test_a_new_reward_or_temperature_starts_a_new_scale():
    rows = [SOUND] * 10 + [SOUND | {"reward_mean": -5.0, "eval_reward_mean": -5.0, "entropy": 0.1}] * 9
    cooled = RunChange(11, {"sampling.temperature": [1.0, 0.2]})
    assert told(rows, GRPO, replace(BASELINE, changes=[cooled])) == []
    weighed = RunChange(11, {"algorithm.rewards": [{}, {"style": 2}]})
    assert {sign for sign, *_ in told(rows, GRPO, replace(BASELINE, changes=[weighed]))} == {"entropy_collapse"}


def test_another_loss_or_other_held_out_rows_start_a_new_scale():
    rows = [{"policy_loss": 0.69, "eval_loss": 1.0}] * 3 + [{"policy_loss": 24.8, "eval_loss": 3.0}] * 5
    for change in (RunChange(4, {"algorithm.dpo_loss": ["sigmoid", "ipo"]}), RunChange(4, notes=["a file was edited"])):
        assert told(rows, SFT, Metadata(changes=[change])) == []


def test_a_fall_from_a_trained_model_is_a_collapse_only_once_half_is_lost():
    """The sampling has changed at the peak, so the reward of the untrained model is not known."""
    longer = replace(BASELINE, changes=[RunChange(3, {"sampling.max_new_tokens": [12, 24]})])
    rows = [SOUND | {"eval_reward_mean": reward} for reward in (0.5, 0.9, 0.9, 0.6, 0.3, 0.3)]
    assert told(rows, GRPO, longer) == [("held_out_falls", "notice", 4, 4), ("held_out_falls", "collapse", 6, 4)]


@pytest.mark.parametrize(("before", "after"), [(0.55, 0.31), (0.18, 0.0)])
def test_a_pass_rate_that_falls_is_told_even_after_an_outlier(before, after):
    def evaluated(rate):
        deviation = np.sqrt(rate * (1 - rate))
        return {"eval_reward_mean": rate, "eval_reward_std": deviation, "eval_reward_stderr": deviation / 36}

    outlier = evaluated(before) | {"eval_reward_std": 4.4, "eval_reward_stderr": 0.5}
    rows = [evaluated(before), outlier, evaluated(before), evaluated(after)]
    assert told(rows, GRPO, Metadata(baseline=evaluated(before))) == [("held_out_falls", "notice", 4, 4)]


def test_episodes_of_one_prompt_show_a_falling_reward():
    config = replace(GRPO, runtime=replace(GRPO.runtime, sample_per_episode=8))
    rewards = np.append(np.random.default_rng(0).uniform(0.5, 1, 60), np.zeros(20))
    found = told([{"reward_mean": reward, "reward_std": 0.3} for reward in rewards], config)
    assert found[-1][:2] == ("reward_falls", "collapse")
    assert 60 < found[0][2] < 76


def test_a_slow_collapse_has_the_onset_of_its_notice():
    rows = [SOUND | {"kl": 3 + max(number - 50, 0) / 2.5} for number in range(1, 250)]
    (_, notice, _, first), (_, collapse, episode, onset) = told(rows)
    assert (notice, collapse, onset) == ("notice", "collapse", first)
    assert episode - onset > 100


def test_a_held_out_collapse_takes_two_bad_evaluations_and_ends_with_a_good_one():
    rows = [
        SOUND | {"eval_reward_mean": reward, "episode": number}
        for number, reward in enumerate((0.7, 0.1, 0.1, 0.85), 1)
    ]
    found = findings_of(rows)
    assert [(one.severity, one.episode, one.onset) for one in found] == [("notice", 2, 2), ("collapse", 3, 2)]
    assert standing(found, readings_of(History(rows, GRPO, BASELINE))) == []


def test_a_sign_that_cannot_be_read_leaves_the_others(warned):
    assert told([SOUND | {"kl": "high"}] * 3 + [SOUND | {"entropy": 8.0}] * 2)[0][0] == "entropy_explosion"
    assert warned().count("The sign 'kl_runaway' cannot be read") == 1


def test_the_entropy_of_an_earlier_release_is_not_compared():
    earlier = {name: value for name, value in SOUND.items() if name != "repetitive_fraction"} | {"entropy": 23.4}
    assert told([earlier] * 5 + [SOUND] * 5) == []


def test_a_notice_grows_into_a_collapse_which_ends_with_recovery_and_can_return():
    kls = [3.0] * 5 + [15, 30, 30, 94, 94] + [3.0] * 25 + [94] * 2
    rows = [SOUND | {"kl": float(kl), "episode": number} for number, kl in enumerate(kls, 1)]
    found = findings_of(rows)
    assert [(one.severity, one.episode, one.onset) for one in found] == [
        ("notice", 8, 5),
        ("collapse", 10, 5),
        ("collapse", 37, 35),
    ]
    stand = [len(standing(found[:2], readings_of(History(rows[:count], GRPO, BASELINE)))) for count in (10, 12, 13)]
    assert stand == [2, 2, 0]


def test_stale_samples_move_the_onset_back():
    stale = SOUND | {"staleness": 2.0}
    assert told([stale] * 10 + [stale | {"kl": 94.0}] * 2) == [("kl_runaway", "collapse", 12, 8)]


def test_a_finding_has_a_sample_that_shows_it_and_a_setting_to_try():
    samples = [
        {"prompt": "a", "response": "A fine day.", "score": 9},
        {"prompt": "b", "response": "ole" * 900, "score": 1},
    ]
    (finding,) = findings_of([SOUND] * 3 + [SOUND | {"repetitive_fraction": 0.9}] * 2, samples=samples)
    assert (finding.sample["prompt"], finding.sample["response"][:9]) == ("b", "oleoleole")
    assert len(finding.sample["response"]) < 600
    assert "models.ppo_policy.optimizer.lr=0.00025" in finding.message


PROSE = (
    "Rota compiles, then executes. Pure functions turn the settings into one immutable plan, which holds every "
    "decision about slots, order and offload. One loop runs any plan. "
)
SUMS = "".join(
    f"Step {step}: {step * 37} + {step * 91} = {step * 128}, so the total is {step * 128}.\n" for step in range(40)
)


@pytest.mark.parametrize(
    "text", ["oleoleoleoleoleole", " of" * 12, "好" * 30, "\n" * 40, PROSE + "Wait, let me check. " * 60]
)
def test_a_loop_is_found_in_any_language_and_after_a_sound_opening(text):
    assert repeats_itself(text)
    assert signs_of({"response": text, "finish_reason": "length"})[:2] == ["repetition", "length_limit"]


@pytest.mark.parametrize("text", ["", "yes", "111", "The answer is 42.", PROSE, SUMS, "今天天气很好。我们去公园散步吧"])
def test_ordinary_text_is_no_loop(text):
    assert not repeats_itself(text)


def test_a_sample_shows_its_failed_and_malformed_calls():
    def signs(*messages):
        return signs_of({"response": "Done.", "finish_reason": "stop", "rollout_messages": list(messages)})

    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    assert signs({"role": "assistant", "content": call}, {"role": "tool", "content": "3"}) == []
    assert signs({"role": "assistant", "content": call.replace("}}", "}")}) == ["malformed_calls"]
    assert signs({"role": "tool", "content": str({"error": "No such tool."})}) == ["tool_errors"]


def test_similarity_is_the_share_of_common_text():
    assert (similarity("", ""), similarity("yes", "no"), similarity("abcdef", "abcdeg")) == (1, 0, 1 / 3)
