"""Whole runs of several tasks, with the real loop and engines."""

from collections import Counter
from statistics import fmean

import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.store.journal import DRAWN
from flows.store.samples import read_samples
from tests.rollout.support import CODE, save_caller, small_run
from tests.support.in_process import Interrupted, fork, resume, run, stop_at
from tests.support.results import computed_twice, outcome_of, responses
from tests.tasks.support import GRPO, REWARDS, held_out, levels, reward, two_tasks, write

OWN_SAMPLING = ["tasks.count.sampling={temperature:0.5,max_new_tokens:5,top_k:20}"]


def of_task(directory, task, episode, phase="train"):
    return [one for one in read_samples(directory.path, phase, episode) if one["task"] == task]


def prompts(directory, episode):
    return list({one["group_id"]: one["prompt"] for one in read_samples(directory.path, "train", episode)}.values())


def shares(directory, episode):
    return Counter(prompt.split()[0] for prompt in prompts(directory, episode))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    own = [*two_tasks(folder), *held_out(folder), *OWN_SAMPLING, "tasks.count.data.prompt_template='{prompt}!'"]
    return [*GRPO, "algorithm.kl_coef=0.04", "runtime.num_episode=4", *own]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, settings):
    return run(tmp_path_factory.mktemp("mixed"), *settings)


def test_each_task_has_its_share_its_rewards_and_its_sampling(mixed):
    for episode in (1, 2, 3, 4):
        assert shares(mixed, episode) == {"spell": 6, "count": 2}
        for one in of_task(mixed, "spell", episode):
            assert one["score"] == pytest.approx(one["score_letters"] + 0.5 * one["score_odd"])
            assert one["score_length"] is None
        for one in of_task(mixed, "count", episode):
            assert one["score"] == 100 * (len(one["response"].encode()) % one["row"]["modulus"])
            assert (one["prompt"][-1], len(one["response_ids"]) <= 5) == ("!", True)
    rows = mixed.metrics.read()
    assert max(len(one["response_ids"]) for one in of_task(mixed, "spell", 1)) == 12
    assert {row["reward_failures"] for row in rows} == {0}  # each reward raises on another task's row
    for name in ("task_spell_logprob_gap", "task_count_logprob_gap"):  # which only an episode's first step shows
        assert max(row[name] for row in rows if name in row) < 1e-3


def test_a_task_passes_over_all_its_rows_before_it_repeats_one(mixed):
    drawn = [prompt for episode in (1, 2, 3, 4) for prompt in prompts(mixed, episode)]
    assert len(set([prompt for prompt in drawn if "spell" in prompt][:10])) == 10
    assert len(set([prompt for prompt in drawn if "count" in prompt][:6])) == 6


def test_every_metric_of_the_samples_is_there_by_task(mixed):
    row = mixed.metrics.read()[1]
    of_the_whole = {"episode", "seconds", "tokens_per_second", "mfu", "idle_share", "slot_idle_share", "kl_coef"}
    of_the_whole |= {f"policy_{name}" for name in ("steps", "skipped_steps", "grad_norm", "lr")}
    for name in row.keys() - of_the_whole:
        phase, metric = ("eval_", name[5:]) if name.startswith("eval_") else ("", name)
        if not metric.startswith("task_"):
            assert f"{phase}task_{'count' if 'reward_length' in metric else 'spell'}_{metric}" in row
    for task in ("spell", "count"):
        for phase, prefix in (("train", ""), ("eval", "eval_")):
            samples = of_task(mixed, task, 2, phase)
            assert row[f"{prefix}task_{task}_reward_mean"] == pytest.approx(fmean(one["score"] for one in samples))
            lengths = [len(one["response_ids"]) for one in samples]
            assert row[f"{prefix}task_{task}_response_length"] == pytest.approx(fmean(lengths))
    assert (row["task_spell_share"], row["task_count_share"]) == (0.75, 0.25)
    assert row["kl"] == pytest.approx(0.75 * row["task_spell_kl"] + 0.25 * row["task_count_kl"])
    assert "task_count_letters_found" not in row


def test_a_mixture_that_is_stopped_and_resumed_is_bit_identical(mixed, settings, tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, before_step=stop_at(2, "reward"))
    with pytest.raises(Interrupted):
        resume(tmp_path, before_step=stop_at(4, "policy_update"))
    resumed = resume(tmp_path)
    assert outcome_of(resumed) == outcome_of(mixed)
    assert not computed_twice(resumed)


@pytest.mark.slow
def test_a_lost_draw_is_made_again_with_its_samples(mixed, settings, tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, before_step=stop_at(4, "policy_update"))
    for file in tmp_path.glob(f"journal/*/*{DRAWN}*"):
        file.write_bytes(b"x")
    assert outcome_of(resume(tmp_path)) == outcome_of(mixed)


def test_shares_follow_a_schedule_and_a_resume_changes_them(tmp_path):
    folder, schedule = tmp_path / "run", ["tasks.spell.share=[[1,1],[3,0]]", "tasks.count.share=[[1,0],[3,1]]"]
    with pytest.raises(Interrupted):
        run(
            folder,
            *GRPO,
            *two_tasks(tmp_path),
            *schedule,
            "runtime.num_episode=5",
            before_step=stop_at(4, "generation"),
        )
    with pytest.raises(Refusal, match="The task 'more' cannot join or leave"):
        resume(folder, f"+tasks.more.data_path={tmp_path}/spell.jsonl", "tasks.more.share=1")
    directory = resume(folder, "tasks.spell.share=3")
    counts = [shares(directory, episode)["spell"] for episode in range(1, 6)]
    assert counts == [8, 4, 0, 6, 6]
    without_spell = directory.metrics.read()[2]
    assert None not in without_spell.values()
    assert not [name for name in without_spell if "spell" in name or "letters" in name]
    assert [change.episode for change in directory.metadata().changes] == [4]
    paused = resume(folder, "tasks.count.share=0", "runtime.num_episode=6")
    assert shares(paused, 6) == {"spell": 8}
    assert "count.jsonl" in (paused.export / "README.md").read_text()


def test_rows_are_routed_by_a_column_in_training_and_in_each_held_out_set(tmp_path):
    def rows(sources):
        return [
            {"prompt": f"{one} {n}", "data_source": one, "letter": "a", "modulus": 4} for n, one in enumerate(sources)
        ]

    files = {"data_path": "a b c a b c", "eval_data_path": "a c c", "eval_sets.hard": "c"}
    settings = [f"runtime.{key}={write(tmp_path / f'{key}.jsonl', rows(text.split()))}" for key, text in files.items()]
    settings += ["+tasks.ab.data.where.data_source=[a,b]", "tasks.ab.rewards.letters=1", *reward("letters")]
    settings += ["+tasks.c.data.where.data_source=c", "tasks.c.rewards.length=1", *reward("length")]
    directory = run(tmp_path / "run", *GRPO, *settings, "runtime.num_episode=1", "runtime.sample_per_episode=24")
    for phase, expected in (("train", {"ab": 16, "c": 8}), ("eval", {"ab": 2, "c": 4}), ("eval_hard", {"c": 2})):
        samples = read_samples(directory.path, phase, 1)
        assert Counter(one["task"] for one in samples) == expected
        assert all(one["row"]["data_source"] in one["task"] for one in samples)
    assert "eval_hard_task_c_reward_mean" in directory.metrics.read()[0]


def test_one_task_has_tools_while_another_has_one_turn_of_plain_text(tmp_path):
    tasks = [*small_run(save_caller(tmp_path / "model")), *two_tasks(tmp_path), "tasks.spell.share=1"]
    tasks += ["algorithm.kl_coef=0", "tasks.spell.sampling={max_new_tokens:7,temperature:0.8}", "runtime.num_episode=1"]
    tasks += [*reward("has_messages"), "runtime.sample_per_episode=16"]
    tasks += [f"tasks.{task}.rewards.has_messages=0.01" for task in ("spell", "count")]
    with_tools = run(tmp_path / "tools", *tasks, f"tasks.count.rollout.tools=[{CODE}/tools.py:add]")
    row = with_tools.metrics.read()[0]
    assert (row["task_count_tool_calls"] > 0, row["task_spell_tool_calls"], row["task_spell_turns"]) == (True, 0, 1)
    assert max(row["task_spell_logprob_gap"], row["task_count_logprob_gap"]) < 1e-3
    assert (row["task_spell_reward_has_messages_mean"], row["task_count_reward_has_messages_mean"] > 1) == (0, True)
    without = run(tmp_path / "plain", *(one for one in tasks if "max_turns" not in one))
    for name in ("prompt", "response", "response_ids", "finish_reason", "score"):
        assert [one[name] for one in of_task(with_tools, "spell", 1)] == [
            one[name] for one in of_task(without, "spell", 1)
        ]


@pytest.mark.slow
def test_an_environment_is_one_task_beside_data_in_partial_rollouts(tmp_path):
    tasks = [*small_run(save_caller(tmp_path / "model")), *two_tasks(tmp_path), "sampling.tokens_per_round=8"]
    tasks += [f"+tasks.game.rollout.environment={CODE}/environments.py:FiveSteps", "tasks.game.share=4"]
    tasks += ["tasks.game.rollout.max_turn_tokens=6", "models.reward.path=null", "runtime.num_episode=6"]
    tasks += [f"tasks.{task}.sampling.max_new_tokens=12" for task in ("spell", "count")]
    directory = run(tmp_path / "run", *tasks)
    samples = [one for episode in range(1, 7) for one in read_samples(directory.path, "train", episode)]
    games = [one for one in samples if one["task"] == "game"]
    assert games
    assert all(one["score"] == one["score_rollout"] and len(one["transcript"]) == 10 for one in games)
    assert all(one["prompt"].startswith(one["task"]) for one in samples if one["task"] != "game")
    assert {row["reward_failures"] for row in directory.metrics.read()} == {0}


@pytest.mark.slow
def test_an_agent_is_one_task_beside_data(tmp_path):
    tasks = [*small_run(save_caller(tmp_path / "model")), *two_tasks(tmp_path), "tasks.spell.share=1"]
    tasks += [f"tasks.count.rollout.agent={CODE}/on_openai.py:forgetting", "tasks.spell.sampling.max_new_tokens=7"]
    directory = run(tmp_path / "run", *tasks, "runtime.sample_per_episode=16")
    row = directory.metrics.read()[0]
    assert (row["task_count_rows_per_sample"], row["task_count_turns"]) == (2, 3)
    assert (row["task_spell_rows_per_sample"], row["task_spell_turns"]) == (1, 1)
    assert (row["task_count_share"], row["rollout_failures"], row["reward_failures"]) == (0.5, 0, 0)
    assert max(row["task_spell_logprob_gap"], row["task_count_logprob_gap"]) < 1e-3


def test_a_reward_that_fails_on_all_of_one_task_stops_the_run(tmp_path):
    shared = [f"tasks.{task}.rewards.only_for_letters=1" for task in ("spell", "count")]
    with pytest.raises(RunFailed, match="missing for all samples of the task 'count'"):
        run(tmp_path / "run", *GRPO, *two_tasks(tmp_path), *reward("only_for_letters"), *shared)


@pytest.mark.slow
def test_an_environment_that_always_fails_stops_the_run_although_another_task_works(tmp_path):
    (tmp_path / "broken.py").write_text(
        "class Broken:\n    def reset(self, **row):\n        raise OSError('no board')\n"
    )
    tasks = [*small_run(save_caller(tmp_path / "model")), *two_tasks(tmp_path), "runtime.sample_per_episode=16"]
    tasks += [f"tasks.spell.rollout.environment={tmp_path}/broken.py:Broken"]
    with pytest.raises(RunFailed, match=r"(?s)no board.*all of 12 rollouts of the task 'spell'"):
        run(tmp_path / "run", *tasks)


@pytest.mark.parametrize("workflow", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_given_responses_are_mixed_too(tmp_path, workflow):
    def rows(word):
        return [{"prompt": f"{word} {n}", "chosen": f" {word}" * 3, "rejected": " no"} for n in range(5)]

    tasks = [f"workflow={workflow}", "runtime.num_episode=1", "runtime.offload=never"]
    for task, share in (("cat", 1), ("horse", 3)):
        file = write(tmp_path / f"{task}.jsonl", rows(task))
        tasks += [f"+tasks.{task}={{data_path:{file},eval_data_path:{file},share:{share}}}"]
    row = run(tmp_path / "run", *tasks).metrics.read()[0]
    assert row["task_horse_share"] == 0.75
    metric = "loss" if workflow == "sft" else "margin"
    low, high = sorted(row[f"eval_task_{task}_{metric}"] for task in ("cat", "horse"))
    assert low < row[f"eval_{metric}"] < high
    assert row["task_cat_policy_loss"] > 0


@pytest.mark.slow
def test_ppo_normalizes_by_task_and_an_evaluation_alone_takes_tasks(tmp_path):
    tasks = [*two_tasks(tmp_path), *held_out(tmp_path), "runtime.offload=never"]
    row = run(tmp_path / "ppo", *tasks, "algorithm.normalize_by_task=true").metrics.read()[-1]
    assert row["task_count_reward_mean"] > 50
    assert max(row["task_count_value_loss"], row["task_spell_value_loss"]) < 5
    assert "task_spell_value_explained_variance" in row
    unshared = [one for one in tasks if "share" not in one and "count.eval" not in one]
    evaluated = run(tmp_path / "eval", "workflow=evaluate", *unshared, "workflow.samples_per_prompt=2")
    assert {"eval_task_count_pass_at_2", "eval_task_spell_pass_at_2"} <= evaluated.metrics.read()[0].keys()


def test_a_task_with_no_share_is_only_evaluated(tmp_path):
    settings = [one for one in two_tasks(tmp_path) if "count.data_path" not in one]
    settings = [f"+tasks.count.eval_data_path={tmp_path}/count.jsonl", *settings, "tasks.count.share=0"]
    directory = run(tmp_path / "run", *GRPO, *settings, "tasks.count.sampling.temperature=0", "runtime.num_episode=1")
    assert (shares(directory, 1), len(of_task(directory, "count", 1, "eval"))) == ({"spell": 8}, 12)


@pytest.mark.parametrize(
    "rounds",
    [[], ["runtime.refill=true"], pytest.param(["sampling.tokens_per_round=5"], marks=pytest.mark.slow)],
    ids=["whole", "refill", "partial"],
)
def test_a_curriculum_turns_to_the_prompts_that_teach_and_resumes_bit_for_bit(tmp_path, rounds):
    settings = [*GRPO, *levels(tmp_path, 24), *rounds, "workflow.samples_per_prompt=8", "runtime.num_episode=9"]
    settings += ["runtime.sample_per_episode=32", "runtime.train_global_batch_size=32", "sampling.max_new_tokens=8"]
    settings += ["runtime.train_micro_batch_size=32", "runtime.save_episode_interval=4"]
    whole = run(tmp_path / "whole", *settings)
    rows = whole.metrics.read()
    assert 2 / 3 <= rows[-1]["resting_fraction"] < 1  # a fair prompt may tie too
    if not rounds:
        drawn = [one for episode in range(1, 10) for one in read_samples(whole.path, "train", episode)]
        counts = Counter(one["row"]["level"] for one in drawn)
        assert counts["fair"] > 1.3 * max(counts["easy"], counts["hard"])  # without a curriculum, each has a third
    with pytest.raises(Interrupted):
        run(tmp_path / "stopped", *settings, before_step=stop_at(7, "policy_update"))
    assert outcome_of(resume(tmp_path / "stopped")) == outcome_of(whole)


@pytest.mark.slow
def test_a_fork_goes_on_with_its_parents_draws_and_may_add_a_task(mixed, tmp_path):
    same = fork(mixed.path, tmp_path / "same", 3)
    assert responses(same, 4) == responses(mixed, 4)
    more = write(tmp_path / "more.jsonl", [{"prompt": "more 1"}])
    added = fork(mixed.path, tmp_path / "added", 2, f"+tasks.more={{data_path:{more},share:4,rewards:{{odd:1}}}}")
    assert shares(added, 3) == {"more": 4, "spell": 3, "count": 1}
    longer = resume(added.path, "runtime.num_episode=5", "tasks.more.rewards.odd=2")
    assert {one["score"] for one in of_task(longer, "more", 5)} == {0, 2}


@pytest.mark.slow
def test_dynamic_sampling_counts_each_tasks_groups(tmp_path):
    easy = write(tmp_path / "easy.jsonl", [{"prompt": "easy", "level": "easy"}])
    tasks = [*two_tasks(tmp_path), f"+models.level.function={REWARDS}:by_level", "algorithm.advantage_scale=parts"]
    tasks += [f"+tasks.easy={{data_path:{easy},share:4,rewards:{{level:1}}}}", "runtime.refill=true"]
    row = run(tmp_path / "run", *GRPO, *tasks, "runtime.num_episode=1").metrics.read()[0]
    assert (row["task_easy_groups_trained"], row["task_easy_groups_dropped_tied"] >= 8) == (0, True)
    assert row["task_spell_groups_trained"] + row["task_count_groups_trained"] == row["groups_trained"] == 8
