"""Health, the report and the viewer, by task."""

import html
import json
import re

import pytest
from starlette.testclient import TestClient

import flows.data
from conf.load import load_config
from flows.health.findings import new_findings
from flows.health.history import History
from flows.health.signs import readings_of
from flows.report.terminal import summary
from flows.store.metadata import Metadata
from flows.store.samples import read_samples
from flows.store.task_metrics import of_task
from flows.view.app import viewer
from tests.support.in_process import run
from tests.tasks.support import GRPO, held_out, two_tasks


def findings(rows, *settings):
    tasks = [f"+tasks.{task}={{data_path:x,share:1}}" for task in ("a", "b")]
    config = load_config(["workflow=grpo", "runtime.sample_per_episode=256", *tasks, *settings])
    found, samples = [], [{"task": task, "prompt": f"of {task}", "response": "r"} for task in "ab"]
    for episode in range(1, len(rows) + 1):
        history = History([row | {"episode": n} for n, row in enumerate(rows[:episode], 1)], config, Metadata())
        found += new_findings(history, readings_of(history), list(found), lambda phase: samples)
    return found


def with_tasks(share=0.5, **pairs):
    """Each metric is given for the tasks `a` and `b`."""
    row = {"task_a_share": share, "task_b_share": 1 - share}
    for name, (a, b) in pairs.items():
        row |= {name: share * a + (1 - share) * b, f"task_a_{name}": a, f"task_b_{name}": b}
    return row


def rewards(a, b, share=0.5):
    return with_tasks(share, reward_mean=(a, b), reward_std=(0.3, 0.3), reward_stderr=(0.02, 0.02))


def test_a_task_that_collapses_is_named_although_the_mean_rises():
    (found,) = [one for one in findings([rewards(0.3 + n / 5, 0.7 - n / 8) for n in range(6)]) if one.episode < 5]
    assert (found.sign, found.task, found.sample["prompt"]) == ("reward_falls", "b", "of b")
    assert found.message.startswith("Task 'b': The training reward has fallen from 0.7")


def test_advice_names_the_tasks_own_setting():
    rows = [with_tasks(truncated_fraction=(0, cut)) for cut in (0, 0, 0.6, 0.6)]
    (found,) = findings(rows, "tasks.b.sampling.max_new_tokens=50")
    assert "tasks.b.sampling.max_new_tokens=100" in found.message


def test_what_the_whole_run_shows_is_told_once():
    found = findings([with_tasks(truncated_fraction=(cut, cut)) for cut in (0, 0, 0.9, 0.9, 0.9)])
    assert [(one.sign, one.task) for one in found] == [("length_limit", None)]


def test_neither_a_schedule_nor_a_curriculum_looks_like_a_falling_reward():
    shifting = [rewards(0.9, 0.1, share=0.9 - n / 10) for n in range(8)]
    assert findings(shifting)
    assert not findings(shifting, "tasks.a.share=[[1,9],[8,0.25]]")
    harder = [rewards(0.9 - n / 15, 0.9 - n / 15) for n in range(8)]
    assert findings(harder)
    assert not findings(harder, "data.curriculum=pass_rate")
    ruined = findings([*harder, *[rewards(0, 0)] * 2], "data.curriculum=pass_rate")
    assert [(one.sign, one.severity) for one in ruined] == [("reward_falls", "collapse")]


def test_a_task_is_told_from_one_whose_name_begins_with_its_own():
    row = {"tool_calls": 3, "task_code_tool_calls": 1, "task_code_tool_tool_calls": 2}
    row |= {"eval_x_kl": 0, "eval_x_task_code_kl": 4, "eval_x_task_code_tool_kl": 5}
    assert of_task(row, "code") == {"tool_calls": 1, "eval_x_kl": 4}
    assert of_task(row, "code_tool") == {"tool_calls": 2, "eval_x_kl": 5}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    settings = [*GRPO, *two_tasks(folder), *held_out(folder), "report.samples_per_episode=10", "runtime.num_episode=2"]
    return [run(folder / name, *settings, f"runtime.seed={seed}") for seed, name in enumerate(("one", "two"))]


def page(runs, address):
    with TestClient(viewer(runs[0].path.parent)) as client:
        response = client.get(address, headers={"rota-attempt": "9"})
    assert response.status_code == 200, response.text
    return html.unescape(response.text)


def curves(text, title):
    chart = json.loads(re.search(rf"id=\"chart {title}\" data-chart='(.*?)' data-episode", text)[1])
    return {line["name"]: line["y"] for line in chart["lines"]}


def test_the_kept_samples_and_the_summary_have_every_task(runs):
    assert [one["task"] for one in read_samples(runs[0].path, "eval", 2)] == ["count"] * 6 + ["spell"] * 4
    told = summary(runs[0])
    assert all(text in told for text in ("count 0\n", "spell 0\n", "held-out count reward", "held-out spell reward"))


def test_the_data_is_shown_task_by_task(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["data", "+experiment=tiny", *GRPO, *two_tasks(tmp_path)])
    flows.data.main()
    assert re.findall(r"Task (\w+)\n(\d+) prompts", capsys.readouterr().out) == [("spell", "10"), ("count", "6")]


def test_the_curves_are_there_for_the_run_and_for_each_task(runs):
    rows = runs[0].metrics.read()
    expected = [row["task_count_reward_mean"] for row in rows]
    assert curves(page(runs, "/run?run=one"), "Reward of count")["training"] == expected
    own = page(runs, "/run?run=one&task=count")
    assert curves(own, "Reward")["training"] == expected
    assert curves(own, "Response length")["held out"][-1] == rows[-1]["eval_task_count_response_length"]
    assert "samples?run=one&task=count" in own


@pytest.mark.parametrize("name", ["samples", "prompts", "report"])
@pytest.mark.parametrize("phase", ["train", "eval"])
def test_a_page_of_one_task_has_only_its_prompts(runs, name, phase):
    def shown(task):
        return set(re.findall(r"(spell|count) \d<", page(runs, f"/{name}?run=one&phase={phase}&task={task}")))

    assert (shown(""), shown("count"), shown("spell")) == ({"spell", "count"}, {"count"}, {"spell"})


def test_runs_are_compared_on_one_tasks_rows(runs):
    assert "paired over 16 prompts" in page(runs, "/compare?run=one&run=two")
    assert "paired over 6 prompts" in page(runs, "/compare?run=one&run=two&task=count")
    with TestClient(viewer(runs[0].path.parent)) as client:
        assert client.get("/run?run=one&task=nope").status_code == 404
