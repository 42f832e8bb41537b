"""Running ahead, instalments and refill: what each episode trains on."""

import json
import math
import re

import numpy as np
import pytest

from flows.process.errors import RunFailed
from flows.store.samples import read_samples
from stages import stage
from tests.support.in_process import run, run_config, tiny
from tests.support.results import computed_twice, metrics_of, outcome_of
from tests.support.rounds import AHEAD, PARTIAL_ROLLOUTS, REFILL, SMALL, WAYS, last_rollouts, trained_samples

FROZEN = "models.ppo_policy.optimizer.lr=0"
NO_EVALUATION = "runtime.eval_episode_interval=0"
SEEN = []


@stage(reads=["response_ids", "sampler_logprobs", "weight_version", "advantages"], optional=["token_versions"])
def watch(batch, context):
    SEEN.append((context.episode, batch))


@pytest.fixture
def watched(tmp_path):
    """Runs, and gives the directory and each episode's batch."""

    def watched_run(*settings):
        SEEN.clear()
        directory = run(tmp_path, *SMALL, NO_EVALUATION, f"+workflow.stages.watch.op={__name__}:watch", *settings)
        return directory, dict(SEEN)

    return watched_run


@pytest.fixture(scope="module")
def at_once(tmp_path_factory):
    """The stream's first 30 groups, as a run without rounds samples them with the first weights."""
    folder = tmp_path_factory.mktemp("at once")
    return trained_samples(run(folder, *SMALL, FROZEN, NO_EVALUATION, "runtime.num_episode=10"))


@pytest.mark.parametrize("way", WAYS)
def test_every_prompt_is_trained_on_dropped_or_pending_once_with_the_tokens_of_a_plain_run(tmp_path, at_once, way):
    directory = run(tmp_path, *SMALL, *WAYS[way], FROZEN, NO_EVALUATION)
    trained, held = trained_samples(directory), last_rollouts(directory)
    for sample in trained:
        plain = at_once[sample["sample_id"]]
        assert (sample["prompt"], sample["response_ids"]) == (plain["prompt"], plain["response_ids"])
        assert (sample["response"], sample["finish_reason"]) == (plain["response"], plain["finish_reason"])
        assert sample["score"] == pytest.approx(plain["score"], abs=1e-4)

    ahead, pending = [rollout for episode, rollout in held.items() if episode > 4], held[max(held)].pending
    waiting = [batch for batch in (pending.begun, pending.ready, *(one.batch for one in ahead)) if len(batch)]
    accounted = [sample["sample_id"] for sample in trained] + [one for batch in waiting for one in batch["sample_id"]]
    assert (len(trained), len(set(accounted))) == (4 * 6, len(accounted))
    gone = set(range(2 * pending.position)) - set(accounted)
    dropped = sum(row["groups_dropped"] for row in directory.metrics.read())
    dropped += sum(one.metrics["generation"]["groups_dropped"][0] for one in ahead)
    assert (len(gone), max(accounted) < 2 * pending.position) == (2 * dropped, True)
    assert {sample // 2 % 3 for sample in gone} == ({1} if way in ("refill", "all") else set())


@pytest.mark.parametrize("ahead", [1, 2])
def test_episode_e_samples_with_the_version_that_the_settings_give(watched, ahead):
    directory, batches = watched(*AHEAD, f"runtime.max_staleness={ahead}", "runtime.num_episode=5")
    assert {episode: set(batch["weight_version"]) for episode, batch in batches.items()} == {
        episode: {max(0, episode - 1 - ahead)} for episode in range(1, 6)
    }
    metrics = directory.metrics.read()
    assert [row["staleness"] for row in metrics] == [min(ahead, before) for before in range(5)]
    assert [row["logprob_gap"] > 0.01 for row in metrics] == [False, True, True, True, True]
    assert all(row["importance_weight"] != 1 for row in metrics[1:])
    assert set(metrics[0]["pool_idle_share"]) == {"shared-0", "shared-1"}


def test_each_token_has_the_version_and_the_log_probability_of_the_weights_that_sampled_it(watched, tmp_path_factory):
    """transformers gives the log-probabilities, from an export of each version."""
    import torch
    from transformers import AutoModelForCausalLM

    from flows.launch.exporting import export_run
    from stages.model_files.random_models import random_model

    every = ["runtime.save_episode_interval=1", "runtime.keep_checkpoints=9", "runtime.num_episode=3"]
    directory, batches = watched(*PARTIAL_ROLLOUTS, *every, "+workflow.stages.watch.reads=[prompt_ids]")
    folders = [random_model("random:llama"), *(tmp_path_factory.mktemp("version") for _ in range(2))]
    for version in (1, 2):
        export_run(str(directory.path), str(folders[version]), version)
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    mixed = 0
    for row, (episode, batch) in zip(directory.metrics.read(), batches.items(), strict=True):
        columns = (
            batch[name].tolist() for name in ("prompt_ids", "response_ids", "token_versions", "sampler_logprobs")
        )
        for prompt, response, versions, logprobs in zip(*columns, strict=True):
            with torch.no_grad():
                logits = [model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :] for model in models]
            expected = [logits[version][at].log_softmax(-1)[response[at]].item() for at, version in enumerate(versions)]
            assert logprobs == pytest.approx(expected, abs=1e-3)
            mixed += len(set(versions)) > 1
        assert row["staleness"] == pytest.approx(np.mean(episode - 1 - batch["token_versions"].values))
    assert mixed


def test_no_token_is_older_than_the_plan_says(watched):
    settings = ["sampling.tokens_per_round=1", "sampling.max_new_tokens=3", "runtime.num_episode=6"]
    directory, _ = watched(*WAYS["all"], *settings)
    lags = [row["staleness_max"] for row in directory.metrics.read()]
    assert 2 <= max(lags) <= json.loads((directory.path / "plan.json").read_text())["rounds"]["greatest_lag"]


def test_the_reports_timeline_has_the_rounds_that_ran_beside_its_episodes(tmp_path):
    page = (run(tmp_path, *SMALL, *WAYS["all"], NO_EVALUATION).path / "report.html").read_text()
    assert set(re.findall(r"<title>episode (\d): policy_update", page)) == {"3", "4"}
    assert set(re.findall(r"<title>episode (\d) round \d: generation", page)) == {"4", "5"}
    assert all(title in page for title in ("Staleness", "Rounds an episode"))


def test_an_evaluation_measures_the_weights_that_are_saved(tmp_path):
    settings = [*SMALL, "runtime.num_episode=2"]
    ahead = run(tmp_path / "ahead", *settings, *WAYS["all"])
    alone = run(tmp_path / "alone", *settings, f"models.policy.path={ahead.export}", "runtime.num_episode=1")
    tokens = [
        [sample["response_ids"] for sample in read_samples(directory.path, "eval", episode)]
        for directory, episode in ((ahead, 2), (alone, 0), (ahead, 0))
    ]
    assert tokens[0] == tokens[1] != tokens[2]


@stage(reads=["response_ids"], writes=["score"])
def tied_in_odd_groups(batch, context):
    return {"score": np.where(batch["group_id"] % 2, 1, batch["sample_id"] % 2).astype(np.float32)}


@stage(reads=["response_ids"], writes=["keep"])
def nothing_in_episode_2(batch, context):
    return {"keep": np.full(len(batch), context.episode != 2)}


@stage(reads=["response_ids"], writes=["keep"])
def nothing(batch, context):
    return {"keep": np.zeros(len(batch), bool)}


@stage(reads=["response_ids"], writes=["score"])
def broken(batch, context):
    return {"score": np.full(len(batch), math.nan, np.float32)}


def scored_by(op):
    return ["~workflow.stages.reward", f"+workflow.stages.rule.op={__name__}:{op}", "runtime.refill=true"]


def test_tied_groups_are_replaced_and_the_reference_sees_only_what_is_kept(watched):
    directory, batches = watched(*scored_by("tied_in_odd_groups"), "runtime.num_episode=2")
    assert [sorted(set(batch["group_id"])) for batch in batches.values()] == [[0, 2, 4], [6, 8, 10]]
    assert [row["groups_dropped_tied"] for row in directory.metrics.read()] == [3, 3]
    assert [step.get("round") for step in directory.steps.read() if step["stage"] == "reference"] == [None, None]


def test_groups_that_are_all_cut_are_replaced(tmp_path, at_once):
    settings = ["workflow=ppo", "workflow.samples_per_prompt=1", "algorithm.drop_truncated=true", "runtime.refill=true"]
    directory = run(tmp_path, *SMALL, *settings, NO_EVALUATION, "runtime.num_episode=2")
    assert [sample["finish_reason"] for sample in trained_samples(directory)] == ["stop"] * 12
    assert sum(row["groups_dropped_cut"] for row in directory.metrics.read()) > 0
    assert not any(step.get("round") for step in directory.steps.read() if step["stage"] in ("value", "reference"))


def test_at_the_most_rounds_an_episode_goes_on_with_what_it_has_even_with_nothing(tmp_path, warned):
    short = run(tmp_path / "short", *SMALL, *REFILL, "runtime.max_rounds=1", "runtime.num_episode=2")
    assert [row["groups_trained"] for row in short.metrics.read()] == [2, 2]
    assert "Episode 1 goes on with 2 of its 3 groups after round 1 (runtime.max_rounds): 1 were filtered" in warned()

    never = [f"workflow.stages.filter.op={__name__}:nothing_in_episode_2", "runtime.max_rounds=2"]
    empty = run(tmp_path / "empty", *SMALL, *AHEAD, *REFILL, *never)
    assert [row["groups_trained"] for row in empty.metrics.read()] == [3, 0, 3, 3]
    assert ["policy_loss" in row for row in empty.metrics.read()] == [True, False, True, True]


def test_a_run_that_never_keeps_a_group_has_a_report(tmp_path):
    never = [f"workflow.stages.filter.op={__name__}:nothing", "runtime.max_rounds=1", "runtime.num_episode=1"]
    assert (run(tmp_path, *SMALL, *REFILL, *never, NO_EVALUATION).path / "report.html").is_file()


def test_online_dpo_gets_a_pair_from_every_group(tmp_path):
    settings = ["workflow=online_dpo", "runtime.refill=true", "algorithm.drop_truncated=true", "runtime.num_episode=2"]
    metrics = run(tmp_path, *SMALL, *settings, NO_EVALUATION).metrics.read()
    assert [row["usable_fraction"] for row in metrics] == [1, 1]
    assert sum(row["groups_dropped_unpaired"] for row in metrics) > 0


def test_a_pass_over_the_data_trains_on_its_longest_responses_too(tmp_path):
    settings = [setting for setting in SMALL if "num_episode" not in setting]
    settings += ["data.limit=12", "runtime.num_data_epochs=1", "runtime.sample_per_episode=12", "runtime.seed=3"]
    directory = run(tmp_path, *settings, "sampling.max_new_tokens=40", "sampling.tokens_per_round=5", NO_EVALUATION)
    assert sorted(sample["sample_id"] for sample in trained_samples(directory)) == list(range(24))
    assert directory.metrics.read()[-1]["groups_pending"] == 0


def test_a_reward_that_never_answers_stops_the_run_and_is_not_refilled_for_ever(tmp_path):
    with pytest.raises(RunFailed, match="reward is missing for all"):
        run(tmp_path, *SMALL, *scored_by("broken"), NO_EVALUATION)


def test_one_round_of_whole_responses_trains_as_a_plain_run_does(tmp_path):
    settings = [*SMALL, "algorithm.recompute_logprobs=always", "runtime.num_episode=2"]
    config = tiny(tmp_path / "b", *settings, "sampling.tokens_per_round=9")
    config.typed = frozenset()  # as from a file, since a typed setting that changes nothing is refused
    plain, in_rounds = run(tmp_path / "a", *settings), run_config(config)
    for own, expected in zip(metrics_of(in_rounds), metrics_of(plain), strict=True):
        assert {name: own[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("workflow", ["ppo", "rloo", "reinforce_pp", "online_dpo", "distill"])
def test_all_three_work_together_in_every_online_workflow(tmp_path, workflow):
    apart = ["runtime.colocation=[[policy],[teacher,ppo_policy]]"] if workflow == "distill" else []
    settings = [*SMALL, *WAYS["all"], f"workflow={workflow}", *apart, "runtime.offload=always"]
    directory = run(tmp_path, *settings)
    metrics = directory.metrics.read()
    assert [row["groups_trained"] for row in metrics] == [3] * 4
    assert all(row["groups_dropped"] and row["policy_grad_norm"] > 0 for row in metrics)
    assert max(row["staleness_max"] for row in metrics) > 1
    assert workflow == "online_dpo" or metrics[-1]["importance_weight"] != 1
    assert (computed_twice(directory), bool(outcome_of(directory))) == ([], True)
