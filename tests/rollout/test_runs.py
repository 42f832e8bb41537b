"""Whole runs of several turns, with the real loop and engines."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from conf.errors import Refusal
from conf.load import CONF_DIR, load_config
from flows.process.errors import RunFailed
from flows.report.terminal import summary
from flows.runtime.steps.conversations import Conversations
from flows.store.directory import RunDirectory
from flows.store.journal import Round
from flows.store.samples import read_samples
from stages.batch import Batch
from stages.chat.trajectory import TokenSequence, Trajectory
from stages.data.dataset import load_dataset
from stages.engines.requests import Completion
from stages.ops.converse import converse
from stages.rollout.adapters import NO_PROMPT
from stages.stage import Context
from tests.rollout.support import CODE, FIVE_TURNS, MCP_OVER_STDIO, small_run
from tests.support.in_process import Interrupted, resume, run
from tests.support.processes import rota
from tests.support.rounds import AHEAD, trained_samples

RULE = ["models.reward.path=null", f"models.reward.function={CODE}/environments.py:count_results"]
COUNTER = [f"rollout.environment={CODE}/environments.py:Counter", "models.reward.path=null"]


def results(sample):
    return [message["content"] for message in sample["rollout_messages"] if message["role"] == "tool"]


def has_trained(directory):
    """On exactly the tokens that were sampled, as the trainer's own log-probabilities of them show."""
    metrics = directory.metrics.read()
    assert metrics[0]["logprob_gap"] < 1e-3
    assert [row["rollout_failures"] for row in metrics] == [0] * len(metrics)
    return any(row.get("policy_grad_norm") for row in metrics)


@pytest.mark.parametrize(
    "workflow", ["ppo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rloo", "online_dpo", "distill"))]
)
def test_five_turns_are_trained_on_as_they_were_sampled(caller, tmp_path, workflow):
    evaluated = ["runtime.eval_episode_interval=2", "data.eval_limit=2"]
    directory = run(tmp_path, *small_run(caller, workflow), *FIVE_TURNS, *evaluated)
    assert has_trained(directory) or workflow == "distill"  # whose teacher is the student
    for row in directory.metrics.read():
        assert (row["turns"], row["logprob_gap"] < 1e-3, row["cached_token_fraction"] > 0.6) == (5, True, True)
    for sample in (*trained_samples(directory), *read_samples(directory.path, "eval", 2)):
        assert sample["score"] == pytest.approx(sample.get("score_reward", 0) + sample["score_rollout"], abs=1e-4)
        assert [piece["trained"] for piece in sample["transcript"]] == [False, True] * 5
        assert ("score_reward" in sample) == (workflow != "distill")
    page = (directory.path / "report.html").read_text()
    assert re.search(
        r'class="trained"[^>]*>[^<]+</span><span class="untrained"[^>]*>[^<]*&lt;turn&gt;user\n4 left', page
    )


def test_a_resume_calls_no_tool_of_a_journalled_rollout_again(caller, tmp_path, monkeypatch):
    journal = Conversations._journal

    def dies_after_three(self, trajectories):
        if len(kept) >= 3:
            raise Interrupted
        taken = dict(list(trajectories.items())[: 3 - len(kept)])
        journal(self, taken)
        kept.update(taken)

    kept, settings = {}, [*small_run(caller), f"rollout.tools={CODE}/tools.py:add", *RULE, "runtime.num_episode=1"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # noqa: PT012
        patch.setattr(Conversations, "_journal", dies_after_three)
        run(tmp_path / "run", *settings, "rollout.concurrency=2")
    monkeypatch.setenv("CALLS_FILE", str(tmp_path / "calls"))
    directory = resume(tmp_path / "run")
    samples = trained_samples(directory)
    calls = {sample["sample_id"]: len(results(sample)) for sample in samples}
    assert sum(calls[row] for row in kept) > 0
    assert len((tmp_path / "calls").read_text().split()) == sum(calls[row] for row in calls if row not in kept)
    assert [samples[row]["response_ids"] for row in kept] == [one.sequences[0].response_ids for one in kept.values()]
    assert [sample["score"] for sample in samples] == list(calls.values())
    assert has_trained(directory)


@pytest.mark.long
def test_nor_after_a_kill_of_the_whole_tree(caller, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    settings = [*small_run(caller), f"rollout.tools={CODE}/tools.py:add", *RULE, "runtime.num_episode=1"]
    settings += [
        "rollout.concurrency=2",
        "runtime.sample_per_episode=256",
        "report.samples_per_episode=256",
        *("rollout.max_turns=2", "rollout.max_turn_tokens=8"),  # so that every result fits, and is in the sample
        f"runtime.output_dir={directory.path}",
    ]
    with rota("grpo", "+experiment=tiny", *settings, log=tmp_path / "log") as killed:
        killed.until(lambda: len(directory.journal.files(1)) >= 10, "some rollouts")
    kept = {row for record in directory.journal.read(Round("train", 1), "generation") for row in record.rows.tolist()}
    with rota("resume", directory.path, log=tmp_path / "log", env={"CALLS_FILE": str(tmp_path / "calls")}) as resumed:
        assert resumed.status() == 0, resumed.output
    calls = {sample["sample_id"]: len(results(sample)) for sample in trained_samples(directory)}
    assert 0 < sum(calls[row] for row in kept) < sum(calls.values())
    assert len((tmp_path / "calls").read_text().split()) == sum(calls[row] for row in calls if row not in kept)


@pytest.mark.slow
def test_a_broken_environment_is_counted_and_one_that_always_breaks_is_run_again_once_it_is_fixed(
    caller, tmp_path, monkeypatch, warned
):
    rows = [{"prompt": "Go.", "breaks": breaks} for breaks in ("reset", "no")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [*small_run(caller, "ppo"), *COUNTER, f"runtime.data_path={tmp_path}/rows.jsonl"]
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"(?s)no sandbox.*all of 8 rollouts"):  # noqa: PT012
        patch.setenv("ALL_BREAK", "1")
        run(tmp_path / "run", *settings, f"models.reward.function={CODE}/environments.py:total_and_results")
    directory = resume(tmp_path / "run")
    for row in directory.metrics.read():
        assert (row["rollout_failures"], row["reward_failures"], row["usable_fraction"]) == (4, 4, 0.5)
    for sample in trained_samples(directory):
        calls = len(results(sample))
        assert sample["score"] == (None if sample["row"]["breaks"] == "reset" else (3 + 100 + 3000) * calls)
    assert "4 rollouts failed" in warned()


@pytest.mark.slow
def test_turns_run_ahead_with_refill(caller, tmp_path):
    directory = run(tmp_path, *small_run(caller), *COUNTER, *AHEAD, "runtime.refill=true", "runtime.num_episode=3")
    assert has_trained(directory)
    assert [(row["groups_trained"], row["staleness_max"] > 0) for row in directory.metrics.read()] == [
        *((2, False), (2, True), (2, True))
    ]


@pytest.mark.slow
def test_a_sample_of_two_rows_counts_once(caller, tmp_path):
    agent = [f"rollout.agent={CODE}/on_openai.py:forgetting", "models.reward.path=null"]
    directory = run(tmp_path, *small_run(caller, "ppo"), *agent, "runtime.save_episode_interval=9")
    assert has_trained(directory)
    first = directory.metrics.read()[0]
    assert (first["rows_per_sample"], first["turns"], first["policy_steps"], first["value_steps"]) == (2, 3, 1, 1)
    assert abs(first["kl"]) < 1e-3, "the reference read the rows in another way than the sampler"
    assert len(trained_samples(directory)) == 16


@pytest.mark.slow
def test_an_agent_on_openai_agents_trains(caller, tmp_path):
    agent = [f"rollout.agent={CODE}/on_agents_sdk.py:agent", "models.reward.path=null", "runtime.num_episode=1"]
    directory = run(tmp_path, *small_run(caller), *agent)
    assert has_trained(directory)
    assert directory.metrics.read()[0]["rows_per_sample"] == 1
    assert {result for sample in trained_samples(directory) for result in results(sample)} == {"3"}


@pytest.mark.slow
def test_a_tool_of_an_mcp_server_trains(caller, tmp_path):
    directory = run(tmp_path, *small_run(caller), MCP_OVER_STDIO, *RULE, "runtime.num_episode=1")
    assert has_trained(directory)
    assert {result for sample in trained_samples(directory) for result in results(sample)} == {"served 3"}


@pytest.mark.slow
def test_a_gem_environment_trains_with_no_data(caller, tmp_path, monkeypatch):
    if not (gem := Path(sys.prefix, "gem")).exists():
        pytest.skip("`make test-slow` installs GEM")
    monkeypatch.setattr(sys, "path", [*sys.path, str(gem)])
    game = ["rollout.environment=gem:make", "+rollout.environment_args.env_id=game:GuessTheNumber-v0-easy"]
    room = ["data.max_prompt_tokens=1024", "sampling.max_new_tokens=512", "runtime.data_path=null"]
    directory = run(tmp_path, *small_run(caller), *game, *room, "models.reward.path=null")
    assert has_trained(directory)
    samples = trained_samples(directory)
    assert all(sample["prompt"][0]["content"].startswith("You are playing Guess The Number.") for sample in samples)
    assert any("you guessed 7" in message["content"] for sample in samples for message in sample["rollout_messages"])


def test_a_text_prompt_is_a_users_message_unless_it_is_templated_already(caller, tmp_path):
    def notes(prompt):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": prompt}))
        config = load_config([*COUNTER, f"runtime.data_path={tmp_path}/rows.jsonl"])
        return load_dataset(config, str(caller)).notes

    assert notes("Go.") == []
    with pytest.raises(Refusal, match="already in a chat template"):
        notes("<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n")


def test_the_prompt_of_an_environment_with_no_data_is_known_to_the_rollout():
    assert json.loads((CONF_DIR / "data" / "environment.jsonl").read_text()) == {"prompt": NO_PROMPT}


@pytest.mark.slow
def test_the_guides_code_runs(caller, tmp_path, monkeypatch):
    guide = (CONF_DIR.parent / "docs" / "agents.md").read_text()
    monkeypatch.chdir(tmp_path)
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", guide, re.DOTALL):
        Path(name).write_text(code)
    settings = re.findall(r"^python -m flows\.grpo .*?(rollout\.\w+=\w+\.py:\w+)", guide, re.MULTILINE)
    assert len(settings) == 4
    for number, setting in enumerate(settings):
        directory = run(tmp_path / f"run-{number}", *small_run(caller), setting, "runtime.num_episode=1")
        assert has_trained(directory)
        assert directory.metrics.read()[0]["turns"] > 1


@pytest.mark.slow
def test_failed_rollouts_pass_a_reward_model_the_critic_and_the_summary(caller, tmp_path):
    rows = [{"prompt": "Go.", "breaks": breaks} for breaks in ("reset", "reward", "no")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = [f"runtime.{name}={tmp_path}/rows.jsonl" for name in ("data_path", "eval_data_path")]
    sizes = [f"runtime.{name}=12" for name in ("sample_per_episode", "train_global_batch_size")]
    sizes += ["runtime.generation_batch_size=2", "runtime.num_episode=1", "runtime.eval_episode_interval=1"]
    directory = run(tmp_path / "run", *small_run(caller, "ppo"), COUNTER[0], *data, *sizes)
    for sample in trained_samples(directory):
        has_failed = sample["row"]["breaks"] != "no"
        assert (bool(sample["rollout_error"]), sample["score_reward"] is None) == (has_failed, has_failed)
    assert directory.metrics.read()[0]["policy_grad_norm"] > 0
    assert "before: " in summary(directory)


def test_a_failed_rollout_keeps_its_loss_so_that_it_can_be_punished():
    row = TokenSequence([5])
    row.add_turn([], Completion(np.array([6, 7]), np.full(2, -1.0), True, np.zeros(2, int)), 1.0)
    trajectories = [Trajectory(sequences=[row]), Trajectory(sequences=[row], error="It broke.")]
    written = converse(Batch({}), Context(load_config(COUNTER), 1, "train"), trajectories=trajectories)
    assert written["loss_mask"].tolist() == [[True, True], [True, True]]
