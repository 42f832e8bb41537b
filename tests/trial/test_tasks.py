"""A trial and a rescoring of a mixture in which one task has a tool, and one is only evaluated."""

import pytest

from conf.errors import Refusal
from flows.launch import one_process
from flows.rescore.__main__ import main as rescore
from tests.rollout.support import CODE, small_run
from tests.support import in_process
from tests.tasks.support import reward, two_tasks, write


@pytest.fixture(scope="module")
def settings(tmp_path_factory, caller):
    folder = tmp_path_factory.mktemp("mixture")
    exam = write(folder / "exam.jsonl", [{"prompt": "exam"}])
    tool = [f"tasks.count.rollout.tools=[{CODE}/tools.py:add]", "tasks.count.rewards={length:1,has_messages:1}"]
    only_evaluated = [f"+tasks.exam.eval_data_path={exam}", "tasks.exam.share=0", "tasks.exam.rewards={odd:2}"]
    sizes = ["runtime.num_episode=1", "runtime.sample_per_episode=16", "tasks.spell.sampling.max_new_tokens=5"]
    return [*small_run(caller), *two_tasks(folder), *reward("has_messages"), *tool, *only_evaluated, *sizes]


@pytest.mark.slow
def test_each_task_is_tried_with_its_own_settings_on_one_model(trial, settings, monkeypatch, capsys):
    loads, create = [], one_process.create_engine
    monkeypatch.setattr(one_process, "create_engine", lambda *given: loads.append(1) or create(*given))
    spell, count, exam = trial("+experiment=tiny", *settings)
    assert len(loads) == 1
    assert spell["score"].tolist() == (spell["score_letters"] + 0.5 * spell["score_odd"]).tolist()
    assert spell["response_ids"].lengths.max() == 5
    assert count["score_has_messages"].tolist() == list(map(len, count["rollout_messages"]))
    assert exam["score"].tolist() == [2 * (len(text.encode()) % 2) for text in exam["response"]]
    assert "=== Scores (task exam, eval)" in capsys.readouterr().out
    (alone,) = trial("+experiment=tiny", *settings, "--task=spell")
    assert alone["response"] == spell["response"]


@pytest.mark.slow
def test_each_stored_sample_is_scored_by_its_own_task(settings, tmp_path, capsys):
    in_process.run(tmp_path, *settings)
    rescore([str(tmp_path)])
    assert "Episodes: 1, groups: 4, samples: 16.\nScores that change: 0." in capsys.readouterr().out
    rescore([str(tmp_path), "--task=count", "tasks.count.rewards.has_messages=2"])
    assert "Episodes: 1, groups: 1, samples: 4.\nScores that change: 4." in capsys.readouterr().out
    with pytest.raises(Refusal, match=r"algorithm.rewards has no effect: each task has its own"):
        rescore([str(tmp_path), "+algorithm.rewards.odd=1"])
