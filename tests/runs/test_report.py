import json
import re
import shutil
import traceback
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.health.findings import Finding
from flows.process.errors import RunFailed, gist, printable
from flows.report.charts import Chart
from flows.report.history import History
from flows.report.line_chart import line_chart
from flows.report.observer import Observer, Observers
from flows.report.page import render_report, write_report
from flows.report.sample_rows import extremes_by_prompt
from flows.report.trackers import TensorBoard, WeightsAndBiases
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples, sample_file
from flows.ui.artifacts import as_table
from tests.support.in_process import Interrupted, run, stop_at, tiny
from tests.support.processes import ROOT

SECRETS = ["hf_from_the_environment", "typed_on_the_command_line"]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": "</td><script>alert(1)</script>{{ 7 * 7 }}"}) + "\n")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_TOKEN": SECRETS[0], "WANDB_MODE": "offline", "HOME": str(folder)}.items():
            patch.setenv(name, value)
        settings = ["report.tensorboard=true", "report.wandb_project=test", f"runtime.data_path={folder}/prompts.jsonl"]
        return run(
            folder / "run", *settings, "network.env.A=${oc.env:HF_TOKEN}", f"network.env.MY_API_KEY={SECRETS[1]}"
        )


def test_the_report_is_one_page_in_which_text_stays_text(reported):
    page = (reported.path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 7 }}" in page
    assert not re.search(r"<script|<link|<img|\bsrc=|\bhref=", page)
    pictures = {ElementTree.fromstring(svg).get("aria-label"): svg for svg in re.findall("<svg.*?</svg>", page)}
    assert {"Reward", "KL to the reference", "Timeline"} <= set(pictures)
    assert all(
        words in pictures["Timeline"]
        for words in ("shared-0 / 0", "episode 3: generation", "offload reference", "sync policy")
    )
    assert "measured peak" in page


def test_the_report_begins_with_the_score_before_training_and_has_one_time_for_a_step(reported):
    history = History(reported)
    history.baseline, history.metrics[1]["eval_reward_mean"] = {"eval_reward_mean": 0.83}, 0.48
    page = render_report(history)
    assert "<p>Before training: held-out reward 0.830</p>\n<p>Episode 2: held-out reward 0.480</p>" in page
    (times,) = re.findall(r"<td>policy_update</td><td>[\d.]+</td>", page)
    assert page.index("<th>median s</th>") < page.index(times)


def test_a_run_that_ended_collapsed_says_so_first_and_shows_the_finding_and_its_onset(reported):
    history = History(reported)
    history.collapse = Finding(3, "kl_runaway", "collapse", 2, "KL is 94.", {"prompt": "p", "response": "<i>oleole"})
    history.findings = [replace(history.collapse, onset=1, action="Rolled back."), history.collapse]
    top, _, curves = render_report(history).partition("<h2>Curves</h2>")
    assert top.index("This run ended collapsed: kl_runaway, since episode 2.") < top.index("<h2>Health</h2>")
    assert (top.count("KL is 94."), top.count("&lt;i&gt;oleole"), top.count("Rolled back.")) == (2, 2, 1)
    chart = ElementTree.fromstring(re.findall("<svg.*?</svg>", curves)[0])
    (mark,) = chart.findall(".//*[@class='onset']/*")
    second_episode = chart.findall(".//{*}circle")[1]
    assert float(mark.get("d").split()[1]) == pytest.approx(float(second_episode.get("cx")), abs=0.1)


def test_a_run_that_ends_early_has_a_report_too(tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, before_step=stop_at(1, "reward"))
    assert "0 of 3 episodes" in (tmp_path / "report.html").read_text()


def test_the_trackers_get_every_episode(reported):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(reported.path / "tensorboard")).Reload().Scalars("reward_mean")
    rewards = [row["reward_mean"] for row in reported.metrics.read()]
    assert [(event.step, event.value) for event in events] == [(n, pytest.approx(r)) for n, r in enumerate(rewards, 1)]
    (log,) = reported.path.glob("wandb/offline-run-*/run-*.wandb")
    assert all(repr(reward).encode() in log.read_bytes() for reward in rewards)


def test_no_secret_reaches_any_file(reported):
    files = [file for file in reported.path.rglob("*") if file.is_file()]
    assert [file for file in files for secret in SECRETS if secret.encode() in file.read_bytes()] == []


def test_every_episode_logs_its_speed(reported):
    for row in reported.metrics.read():
        assert row["tokens_per_second"] > 0
        assert 0 < row["mfu"] < 1
        assert 0 < row["slot_idle_share"]["shared-0"][0] < 1


def test_a_failing_observer_is_reported_once_and_stops_nothing(warned):
    class Broken(Observer):
        def step_started(self, title):
            raise OSError("away")

    observers = Observers([Broken()])
    for _ in range(3):
        observers.step_started("a step")
    assert warned().count("Broken failed") == 1


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\x07\rb\n日") == "a\\x1b[2J\\x07\\rb\n日"


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_any_figures_make_a_chart(values):
    chart = ElementTree.fromstring(line_chart(Chart("<&>", {"</text>": list(enumerate(values))})))
    assert {"<&>", "</text>"} <= {label.text for label in chart.findall(".//{*}text")}
    labels = [label.text for label in chart.findall(".//*[@class='axis left']//{*}text")]
    assert 2 <= len(set(labels)) == len(labels) <= 10
    heights = [float(dot.get("cy")) for dot in chart.findall(".//{*}circle")]
    assert all(0 <= height <= 270 for height in heights)
    assert heights[values.index(max(values))] == min(heights)


@pytest.mark.slow
def test_the_report_shows_parts_extremes_a_before_and_after_and_the_ground_truth(tmp_path):
    data = tmp_path / "sums.jsonl"
    rows = [{"prompt": f"{n}+{n}=", "tests": "x" * 10**5, "reward_model": {"ground_truth": 2 * n}} for n in range(8)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"runtime.data_path={data}", f"runtime.eval_data_path={data}", "runtime.num_episode=1"]
    settings += ["+models.brief.function=length", "+models.brief.call.args.target=5"]
    directory = run(tmp_path / "run", "workflow=grpo", *settings, "+algorithm.rewards={reward:1,brief:0.5}")
    page = (directory.path / "report.html").read_text()
    (parts,) = re.findall('aria-label="Reward parts".*?</svg>', page)
    assert (parts.count("series lines"), ">brief<" in parts) == (2, True)
    sections = dict(re.findall("<summary>(.*?)</summary>(.*?)</details>", page, re.DOTALL))
    compared = sections["Before and after: held out, before training and episode 1"]
    assert re.search(r"3\+3=</div><div[^>]*>reward_model.ground_truth: 6<.*?>before<.*?>after<", compared, re.DOTALL)
    scores = sorted(sample["score"] for sample in read_samples(directory.path, "train", 1))
    for title, expected in (("Best", scores[:-4:-1]), ("Worst", scores[:3])):
        shown = re.findall(r"<span>reward (\S+)</span>", sections[f"{title} of the 16 samples kept, episode 1"])
        assert shown == [f"{score:.3f}" for score in expected]
    assert sample_file(directory.path, "train", 1).stat().st_size < 10**5


def test_a_run_whose_samples_have_no_rows_is_reported(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-format-1", tmp_path / "run")
    (tmp_path / "run" / "samples" / "train-notes.jsonl").write_text("a stranger's file")
    assert "Best of the 4 samples kept" in write_report(History(RunDirectory(tmp_path / "run"))).read_text()


def test_the_samples_artifact_spreads_over_the_prompts_of_large_groups():
    samples = [{"group_id": n // 8, "prompt": f"p{n // 8}", "response": f"r{n}", "score": n % 8} for n in range(64)]
    cells = [cell.text or cell[0].text for cell in ElementTree.fromstring(artifact_table(samples)).iter("td")]
    assert cells[-5:] == ["p7", "best of 8", "r63", "worst of 8", "r56"]
    assert len(cells) == 8 * 5


def artifact_table(samples):
    return as_table(extremes_by_prompt(samples, 100)).replace("<br>", "<br/>")


def test_a_states_message_has_the_cause_and_the_way_on_without_tracebacks():
    try:
        raise KeyError("answer")
    except KeyError:
        trace = traceback.format_exc()
    error = RunFailed(f"{trace}\nepisode 1 / reward, rank 0 failed: RuntimeError: it broke:\n{trace}\nTo go on: resume")
    assert gist(error).splitlines() == [
        "episode 1 / reward, rank 0 failed: RuntimeError: it broke:",
        "KeyError: 'answer'",
        "To go on: resume",
    ]


def test_after_a_rollback_tensorboard_has_each_episode_once(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    for attempt, episodes in enumerate(([1, 2, 3], [2, 3, 4])):
        tracker = TensorBoard(RunDirectory(tmp_path))
        for episode in episodes:
            tracker.episode_finished({"episode": episode, "attempt": attempt}, [])
        tracker.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("attempt")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == [(1, 0), (2, 1), (3, 1), (4, 1)]


def test_wandb_keeps_repeated_episodes_and_shows_findings_and_a_failure(reported, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    directory = RunDirectory(shutil.copytree(reported.path, tmp_path / "run", ignore=shutil.ignore_patterns("wandb")))
    observers = Observers([WeightsAndBiases(tiny(directory.path, "report.wandb_project=test"), directory)])
    for episode in (1, 2, 3, 2, 3):
        observers.episode_finished({"episode": episode, "loss": 0.5}, [])
    observers.noticed(Finding(3, "repetition", "collapse", 2, "All loop.", {"prompt": "a", "response": "oleole"}))
    observers.end(RunFailed())

    def logged(run_path):
        from wandb.proto.wandb_internal_pb2 import Record

        (file,) = run_path.glob("wandb/offline-run-*/run-*.wandb")
        data, start, records = file.read_bytes(), 7, []  # LevelDB's log format; these files fill no block
        while start < len(data):
            size = int.from_bytes(data[start + 4 : start + 6], "little")
            records.append(Record.FromString(data[start + 7 : start + 7 + size]))
            start += 7 + size
        alerts = [(record.alert.title, record.alert.level) for record in records if record.HasField("alert")]
        assert alerts == [("collapse: repetition", "ERROR")]
        summaries = [item.value_json for record in records for item in record.summary.update]
        assert any("All loop." in text and "oleole" in text for text in summaries)
        items = [item for record in records for item in record.history.item]
        episodes = [int(item.value_json) for item in items if "episode" in (item.key, *item.nested_key)]
        return episodes, [record.exit.exit_code for record in records if record.HasField("exit")]

    assert logged(directory.path) == ([1, 2, 3, 2, 3], [1])


def test_tracebacks_name_the_users_own_file_and_not_its_copy(tmp_path):
    (tmp_path / "mine").mkdir()
    file = tmp_path / "mine" / "broken.py"
    file.write_text(
        "from stages import stage\n@stage(reads=['score'], needs='scores')\ndef check(batch, context):\n    1 / 0\n"
    )
    with pytest.raises(RunFailed, match="ZeroDivisionError") as failure:
        run(tmp_path / "run", f"+workflow.stages.check={{op:'{file}:check',model:reward}}")
    assert f'File "{file}", line 4' in str(failure.value)
    assert "/code/" not in str(failure.value)
