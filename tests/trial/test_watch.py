"""`--watch` through a series of edits. Each is made when the trial begins to wait."""

import os

import pytest

from flows.launch import one_process
from flows.trial.watching import Watched
from stages.backends.sampling.sampler import Sampler
from tests.rollout.support import small_run
from tests.support.service import chat_endpoint
from tests.trial.test_trial import TOOL

REWARD = "import helper_of_watch\n\ndef score(prompt, response, row):\n    return helper_of_watch.VALUE + {}\n"
EXPERIMENT = """# @package _global_
defaults: [tiny]
models: {{reward: {{path: null, function: "{folder}/rewards.py:score", num_cpu: 1}}}}
runtime: {{data_path: "{folder}/rows.jsonl"}}
sampling: {{max_new_tokens: {tokens}}}
"""


def editing(monkeypatch, edits, seen):
    left, wait = list(edits), Watched.wait

    def edit_and_wait(watched, **options):
        seen()
        if not left:
            raise KeyboardInterrupt
        left.pop(0)()
        return wait(watched, **options)

    monkeypatch.setattr(Watched, "wait", edit_and_wait)


def test_each_edit_repeats_only_what_it_changes(trial, tmp_path, monkeypatch, capsys):
    reward, helper, rows = tmp_path / "rewards.py", tmp_path / "helper_of_watch.py", tmp_path / "rows.jsonl"
    experiment = tmp_path / "experiment" / "mine.yaml"
    experiment.parent.mkdir()
    experiment.write_text(EXPERIMENT.format(folder=tmp_path, tokens=4))
    reward.write_text(REWARD.format(0))
    helper.write_text("VALUE = 1\n")
    rows.write_text('{"prompt": "first"}\n')
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def in_the_same_second():  # python/cpython#120932: the bytecode of the file before then seems fresh
        second = helper.stat().st_mtime_ns // 10**9 * 10**9
        helper.write_text("VALUE = 2\n")
        os.utime(helper, ns=(second, second + 1))

    def by_rename():
        (tmp_path / ".rewards.py.swp").write_text(REWARD.format(10))
        os.replace(tmp_path / ".rewards.py.swp", reward)

    loads, generations, history = [], [], []
    create, complete = one_process.create_engine, Sampler.complete
    monkeypatch.setattr(one_process, "create_engine", lambda *given: loads.append(1) or create(*given))
    monkeypatch.setattr(Sampler, "complete", lambda *given: generations.append(1) or complete(*given))

    def seen():
        batch = trial.results.pop().batch if trial.results else None
        shown = batch and (batch["score"][0], batch["prompt"][0], len(batch["response_ids"][0]))
        history.append((shown, len(generations), capsys.readouterr().err))

    edits = [
        in_the_same_second,
        lambda: reward.write_text("def score(:\n"),
        by_rename,
        lambda: reward.write_text("\nimport later_of_watch\n" + REWARD.format(20)),
        lambda: (tmp_path / "later_of_watch.py").write_text(""),
        lambda: rows.write_text('{"prompt": "second"}\n'),
        lambda: experiment.write_text("a: [\n"),
        lambda: experiment.write_text(EXPERIMENT.format(folder=tmp_path, tokens=6)),
    ]
    editing(monkeypatch, edits, seen)
    trial("--watch", "--config-dir", tmp_path, "+experiment=mine", "--prompts", 1)
    assert [(shown, generations) for shown, generations, _ in history] == [
        ((1, "first", 4), 1),
        ((2, "first", 4), 1),
        (None, 1),
        ((12, "first", 4), 1),
        (None, 1),
        ((22, "first", 4), 1),
        ((22, "second", 4), 2),
        (None, 2),
        ((22, "second", 6), 3),
    ]
    assert len(loads) == 1
    assert "SyntaxError: invalid syntax (rewards.py, line 1)" in history[2][2]
    assert "'later_of_watch' (rewards.py, line 2)" in history[4][2]
    assert "mine.yaml, line 2 is not YAML" in history[7][2]


@pytest.mark.slow
def test_a_judge_is_asked_again_for_its_rubric_and_not_for_another_reward(trial, tmp_path, monkeypatch):
    rubric, reward, history = tmp_path / "rubric.md", tmp_path / "other.py", []
    rubric.write_text("Give 3.")
    reward.write_text("def score(prompt, response, row):\n    return 10\n")
    edits = [lambda: reward.write_text(reward.read_text().replace("10", "20")), lambda: rubric.write_text("Give 4.")]
    with chat_endpoint(lambda body: f"Score: {3 if 'Give 3' in str(body) else 4}") as (url, requests):
        editing(monkeypatch, edits, lambda: history.append((trial.results.pop().batch["score"][0], len(requests))))
        judge = f"+models.judge={{url: '{url}', num_cpu: 1, judge: {{model: big, rubric: '{rubric}'}}}}"
        function = f"models.reward={{function: '{reward}:score', num_cpu: 1}}"
        trial("--watch", "+experiment=tiny", function, judge, "+algorithm.rewards.judge=1", "--prompts", 1)
    assert history == [(13, 1), (23, 1), (24, 2)]


@pytest.mark.slow
def test_an_edited_tool_is_called_by_new_rollouts(trial, caller, tmp_path, monkeypatch):
    tool, history = tmp_path / "tools.py", []
    tool.write_text(TOOL.replace("bee", "1"))

    def seen():
        turns = trial.results.pop().batch["rollout_messages"]
        history.append({message["content"] for messages in turns for message in messages if message["role"] == "tool"})

    editing(monkeypatch, [lambda: tool.write_text(TOOL.replace("bee", "2"))], seen)
    trial("--watch", "+experiment=tiny", *small_run(caller), f"rollout.tools={tool}:add")
    assert history == [{"2"}, {"3"}]
