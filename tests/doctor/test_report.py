import gzip
import json
import re
import sys
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from conf.errors import Refusal
from flows.analysis.times import TimesReader
from flows.report import trace
from flows.report.__main__ import main
from flows.report.history import History
from flows.report.side_by_side import compare
from flows.report.time_views import heat_map
from flows.store.directory import RunDirectory
from tests.doctor import simulated
from tests.support.in_process import run


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    return run(tmp_path_factory.mktemp("profiled"), "profile.episodes=[2]", "profile.stages=[policy_update]")


def stored(folder, steps, samples, workflow="sft"):
    """A run directory around simulated steps, which have no packet counters, as older runs have none."""
    directory = RunDirectory(folder)
    settings = json.dumps({"runtime": {"num_episode": 9, "sample_per_episode": samples}})
    directory.record_metadata(settings=settings)
    plan = {**simulated.plan(), "workflow": workflow, "total_gpus": len(steps[0]["ranks"])}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "config.yaml").write_text(settings)
    for step in steps:
        directory.steps.append(step)
        directory.metrics.append({"episode": step["episode"], "seconds": step["end"] - step["start"]})
    return directory


def test_a_comparison_finds_the_step_the_kind_of_time_and_the_rank(tmp_path, monkeypatch, capsys):
    small = stored(tmp_path / "small", simulated.run(0, ranks=32), samples=256)
    large = stored(tmp_path / "large", simulated.run(1, ranks=256, bad_link=77), samples=2048)
    monkeypatch.setattr(sys, "argv", ["report", str(small.path), str(large.path)])
    main()
    seconds = [sum(row["seconds"] for row in one.metrics.read()[1:]) for one in (small, large)]
    for text in (capsys.readouterr().out, (large.path / "report.html").read_text()):
        assert f"Scaling efficiency: {seconds[0] / seconds[1]:.0%}" in text
        assert re.search(r"Most is lost in update: .* By kind: waiting", text)
        assert "The busiest in update is rank 77 on host9" in text
        assert "Rank 77 of policy (slot 77 of pool, on host9) transmits" in text


def test_the_same_batch_on_twice_the_slots_should_take_half_the_time(tmp_path):
    first, second = (History(stored(tmp_path / str(n), simulated.run(0, ranks=n), samples=64)) for n in (8, 16))
    comparison = compare(first, second)
    assert comparison.efficiency == pytest.approx(comparison.first.seconds / 2 / comparison.second.seconds)
    lost = comparison.second.seconds - comparison.first.seconds / 2
    assert sum(comparison.lost["update"].values()) == pytest.approx(lost)
    assert compare(first, first).efficiency == 1


def test_runs_that_cannot_be_compared_are_refused(tmp_path):
    steps = simulated.run(0, ranks=8)
    first = History(stored(tmp_path / "first", steps, 8))
    with pytest.raises(Refusal, match="one workflow"):
        compare(first, History(stored(tmp_path / "other", steps, 8, workflow="ppo")))
    with pytest.raises(Refusal, match="no whole episode"):
        compare(first, History(stored(tmp_path / "resumed", [{**steps[0], "source": "journal"}], 8)))
    (tmp_path / "first" / "steps.jsonl").write_text("{\n")
    with pytest.raises(Refusal, match="cannot be read"):
        History(first.directory)


def test_the_heat_map_of_512_ranks_is_small_and_shows_the_one():
    times = TimesReader(simulated.plan()).read(simulated.run(0, episodes=200, bad_link=300))
    picture = heat_map(times)
    assert len(picture) < 300_000
    *_, transmitting = ElementTree.fromstring(picture).findall("{*}g")
    dark = "".join(path.get("d") for path in transmitting if float(path.get("opacity")) > 0.7)
    assert set(re.findall(r"M\d+ (\d+)", dark)) == {str(300 // 8)}


def test_the_trace_has_every_step_and_its_slices_nest(profiled):
    events = json.loads((profiled.path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert sum("args" in event for event in slices) == len(profiled.steps.read())
    assert {event["tid"] for event in slices} == {event["tid"] for event in events if event["name"] == "thread_name"}
    open_until = defaultdict(list)
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        ends = open_until[event["tid"]] = [end for end in open_until[event["tid"]] if end > event["ts"]]
        assert all(event["ts"] + event["dur"] <= end for end in ends)
        ends.append(event["ts"] + event["dur"])


def test_a_long_runs_trace_keeps_its_last_episodes(monkeypatch):
    monkeypatch.setattr(trace, "MOST_SLICES", 20)
    events = trace.trace(simulated.run(0, ranks=8))["traceEvents"]
    assert {event["args"]["episode"] for event in events if event.get("cat") == "run"} == {5, 6}


def test_the_profiler_records_the_chosen_step_alone(profiled):
    (file,) = (profiled.path / "profiles").iterdir()
    assert file.name == "train-2.policy_update.rank0.0.json.gz"
    assert any(
        "backward" in event["name"].lower() for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    )
    assert [(step["episode"], step["stage"]) for step in profiled.steps.read() if step.get("profiled")] == [
        (2, "policy_update")
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["profile.episodes=[1]", "profile.stages=[policy_updat]"], "Did you mean 'policy_update'"),
        (["profile.stages=[policy_update]"], "no episode is chosen"),
        (["profile.episodes=[4]"], "num_episode is 3"),
        (["profile.episodes=[1]", "profile.ranks=[1]"], "from 0 to 0"),
    ],
)
def test_a_profile_that_would_record_nothing_is_refused(tmp_path, settings, words):
    with pytest.raises(Refusal, match=words):
        run(tmp_path, *settings)
