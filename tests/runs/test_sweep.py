"""`--multirun`, and what is shown while a run is at work."""

import shlex
import sys
import time

import pytest

from conf.errors import Refusal
from conf.loading.compose import Sources
from conf.sweep import load_sweep
from flows.launch import launcher
from flows.launch.sweep import run_sweep
from flows.process.errors import RunFailed
from flows.report import __main__ as report
from flows.report import terminal
from flows.report.terminal import headline
from flows.store.directory import RunDirectory
from tests.support.in_process import run, run_config

LR = "models.ppo_policy.optimizer.lr"
SMALL = ["workflow=rloo", "runtime.num_episode=1", "sampling.max_new_tokens=2", "runtime.offload=never"]


def settings(folder):
    return ["+experiment=tiny", *SMALL, "report.tensorboard=false", f"runtime.output_dir={folder}"]


def points(folder, *overrides):
    return load_sweep([*settings(folder), *overrides], Sources(), None)


@pytest.mark.slow
def test_two_learning_rates_give_two_runs_and_the_command_that_compares_them(tmp_path, capsys, monkeypatch):
    def fails_once(config):
        if config.models["ppo_policy"].optimizer.lr == 0.01:
            raise RunFailed("a worker was lost")
        run_config(config)

    with pytest.raises(RunFailed, match="1 of 2 runs failed"):
        run_sweep(points(tmp_path, f"{LR}=0.01,0.001"), fails_once)
    assert [path.name for path in tmp_path.iterdir()] == ["lr-0.001"]
    monkeypatch.setattr(launcher, "_launch", lambda config, watchdog: run_config(config).path)
    monkeypatch.setattr(sys, "argv", ["flows.train", "-m", *settings(tmp_path), f"{LR}=0.01,0.001"])
    with pytest.raises(SystemExit, match="0"):
        launcher.train_command("flows.train", None)
    for lr in (0.01, 0.001):
        assert RunDirectory(tmp_path / f"lr-{lr}").settings()["models"]["ppo_policy"]["optimizer"]["lr"] == lr
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == ["python", "-m", "flows.report", f"{tmp_path}/lr-0.01", f"{tmp_path}/lr-0.001"]
    monkeypatch.setattr(sys, "argv", command[2:])
    report.main()
    assert capsys.readouterr().out.startswith("Held-out reward (higher is better)")


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ("runtime.sample_per_episode=16,6", "At runtime.sample_per_episode=6: .*multiple"),
        ("runtime.data_path=builtin:tiny_train,absent.jsonl", "no such file"),
        ("data.prompt_key=prompt,absent", "no column 'absent'"),
    ],
)
def test_the_whole_sweep_is_checked_before_its_first_run(tmp_path, sweep, cause):
    with pytest.raises(Refusal, match=cause):
        run_sweep(points(tmp_path, sweep), lambda config: pytest.fail("a run began"))
    assert list(tmp_path.iterdir()) == []


def test_loading_and_the_baseline_are_shown_before_the_first_episode(tmp_path, capsys):
    with terminal.showing_progress():
        run(tmp_path, *SMALL)
    shown = capsys.readouterr().out
    assert shown.index("Loading policy.") < shown.index("Evaluating the model before") < shown.index("episode 1/1")


def test_a_long_silence_is_broken(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "FIRST_SILENCE_S", 0.05)
    shown, deadline = "", time.monotonic() + 60
    with terminal.showing_progress(on_stderr=True):
        terminal.activity.update("start / load policy")
        while "start / load policy ..." not in shown and time.monotonic() < deadline:
            time.sleep(0.02)
            shown += capsys.readouterr().err
    assert "start / load policy ..." in shown


def test_the_headline_names_each_held_out_set():
    metrics = {"eval_maths_reward_mean": 0.5, "eval_maths_reward_reward_mean": 9, "eval_reward_accuracy": 9}
    assert headline(metrics) == "held-out maths reward 0.500"
    assert headline({"eval_reward_reward_mean": 1, "eval_reward_reward_failures": 0}) == "held-out reward reward 1.000"
    assert headline({"eval_pass_at_1": 0.25, "eval_aime_pass_at_4": 0.5}) == "pass@1 0.250  aime pass@4 0.500"
