import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.report.charts import line_chart, ticks
from flows.report.observer import Observer, Observers
from flows.report.terminal import printable
from tests.support.in_process import Interrupted, run, stop_at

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
    assert 2 <= len(ticks(values)) <= 8
    ElementTree.fromstring(line_chart("<&>", {"a": list(enumerate(values))}))
