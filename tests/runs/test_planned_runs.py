"""Runs that search for their layout, and plans that are calibrated on a run."""

import json
import re
import shutil

import pytest

from conf.errors import Refusal
from flows.plan.search.branch_and_bound import Search
from flows.store.continuity import stored_config
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.planning import planned

GRPO = ["workflow=grpo", "runtime.num_episode=2", "runtime.eval_data_path=null"]
TINY = ["+experiment=tiny", *GRPO]
SEARCH = [*GRPO, "plan.search=true"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain") / "run", *GRPO)


def stored_plan(directory):
    return json.loads((directory.path / "plan.json").read_text())


def test_a_run_takes_the_best_layout_once_and_learns_the_same(tmp_path, plain, monkeypatch):
    with pytest.raises(Interrupted):
        run(tmp_path, *SEARCH, before_step=stop_at(1, "reward"))
    best = planned("+experiment=tiny", *SEARCH)["overrides"]
    monkeypatch.setattr(Search, "run", lambda *_: pytest.fail("searched again"))
    with pytest.raises(Interrupted):
        run(tmp_path, *SEARCH, before_step=stop_at(2, "reward"))  # the same command, as a job that is queued again
    directory = resume(tmp_path)

    assert "runtime.offload=auto" in best  # the experiment has `always`
    assert set(best) <= set(stored_plan(directory)["overrides"])
    assert stored_config(directory).runtime.offload == "auto"
    for ours, theirs in zip(directory.metrics.read(), plain.metrics.read(), strict=True):
        assert ours["reward_mean"] == pytest.approx(theirs["reward_mean"], abs=1e-3)
    assert run(tmp_path, *SEARCH).metadata().finished == 2


def test_the_report_sets_predicted_beside_measured(plain):
    page = (plain.path / "report.html").read_text()
    cells = re.sub(r"(<[^>]+>\s*)+", "|", page[page.index("predicted s") :])
    assert f"|an episode|{stored_plan(plain)['seconds_per_episode']:.2f}|" in cells
    (update,) = (step for step in plain.steps.read() if (step["episode"], step["id"]) == (2, "policy_update"))
    assert re.search(rf"\|policy_update\|[\d.]+\|{update['end'] - update['start']:.2f}\|", cells)


def rewritten(directory, folder, factor):
    """A copy in which every step took `factor` times what its plan said, one after another."""
    shutil.copytree(directory.path, folder)
    plan, clock, steps = stored_plan(directory), 0.0, []
    seconds = {step["id"]: factor * step["seconds"] for step in plan["steps"]}
    for step in (step for step in directory.steps.read() if step["schedule"] == "train"):
        steps.append(step | {"start": clock, "end": (clock := clock + seconds[step["id"]])})
    (folder / "steps.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    return f"plan.calibrate_from={folder}"


@pytest.mark.parametrize("factor", [0.3, 5])
def test_a_calibrated_plan_has_the_times_and_lengths_of_its_run(tmp_path, plain, factor):
    plan = planned(*TINY, rewritten(plain, tmp_path / "run", factor))
    fitted, before = (sum(step["seconds"] for step in one["steps"]) for one in (plan, stored_plan(plain)))
    assert fitted == pytest.approx(factor * before, rel=0.15)
    assert plan["time"]["response_tokens"] == pytest.approx(plain.metrics.read()[1]["response_length"])
    assert (plan["time"]["assumed"], plan["time"]["calibrated_on"]) == ([], str(tmp_path / "run"))


def test_a_calibrated_run_goes_on_once_the_other_run_is_gone(tmp_path, plain):
    with pytest.raises(Interrupted):
        run(tmp_path / "new", *GRPO, rewritten(plain, tmp_path / "old", 5), before_step=stop_at(1, "generation"))
    before = json.loads((tmp_path / "new" / "plan.json").read_text())["seconds_per_episode"]
    shutil.rmtree(tmp_path / "old")
    assert stored_plan(resume(tmp_path / "new"))["seconds_per_episode"] == pytest.approx(before)


def test_what_cannot_calibrate_is_refused(tmp_path, plain):
    shutil.copytree(plain.path, tmp_path / "begun")
    (tmp_path / "begun" / "steps.jsonl").write_text("")
    for settings, folder, cause in (
        (TINY, tmp_path / "nothing", "nothing"),
        (TINY, tmp_path / "begun", "no finished training episode"),
        (["+experiment=llama8b"], plain.path, "ran on cpu"),
    ):
        with pytest.raises(Refusal, match=rf"plan\.calibrate_from: .*{cause}"):
            planned(*settings, f"plan.calibrate_from={folder}")
