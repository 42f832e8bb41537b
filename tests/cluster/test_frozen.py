"""Ray and Prefect themselves freeze or die, under the commands as a user types them."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from flows.store.directory import RunDirectory
from tests.cluster.faults import harming
from tests.support.processes import Command, rota, running, wait_for

pytestmark = pytest.mark.long
PROGRAM = """
import sys
from flows import RunFailed, launch, load_config
try:
    launch(load_config(sys.argv[1:]))
except RunFailed as error:
    print(f"The program goes on after: {error}")
"""


def process_of(command, words):
    for process in running(command.descendants()):
        with suppress(psutil.NoSuchProcess):
            if any(part.endswith(words) for part in process.cmdline()[:4]):
                return process


def long_run(folder, *more):
    return ["+experiment=tiny", f"runtime.output_dir={folder}/run", "runtime.num_episode=2000", *more]


def ends_resumable(command, folder, cause):
    assert command.status() == 1, command.output
    wait_for(lambda: not running(command.descendants()), "its processes to end", 10)
    assert cause in command.output
    assert command.output.count(f"To go on: python -m flows.resume {folder}/run") == 1
    assert "Traceback" not in command.output


@pytest.mark.parametrize(
    ("part", "number", "cause"),
    [
        ("/raylet", signal.SIGSTOP, "raylet is frozen"),
        ("/gcs_server", signal.SIGSTOP, "(the GCS)"),
        ("/raylet", signal.SIGKILL, "raylet"),
        ("/gcs_server", signal.SIGKILL, "GCS"),
    ],
)
def test_a_frozen_or_dead_part_of_ray_ends_the_run(alone, tmp_path, part, number, cause):
    with rota("ppo", *long_run(tmp_path), log=tmp_path / "log", **alone[1]) as run:
        run.until_it_says("episode 1/")
        process_of(run, part).send_signal(number)
        ends_resumable(run, tmp_path, cause)


def test_a_frozen_gcs_ends_the_restart_of_a_killed_worker(alone, tmp_path):
    settings = long_run(tmp_path, "cluster.answer_timeout_s=15", *harming("reward", "score", tmp_path, "hang"))
    with rota("ppo", *settings, log=tmp_path / "log", **alone[1]) as run:
        worker = int(run.until(lambda: (tmp_path / "reward").exists() and (tmp_path / "reward").read_text(), "a hang"))
        process_of(run, "/gcs_server").suspend()
        os.kill(worker, signal.SIGKILL)
        ends_resumable(run, tmp_path, "(the GCS)")


@pytest.mark.parametrize("part", ["/raylet", "/gcs_server"])
def test_a_program_outlives_a_frozen_cluster(alone, tmp_path, part):
    settings = long_run(tmp_path, "cluster.answer_timeout_s=15")
    with Command([sys.executable, "-c", PROGRAM, *settings], tmp_path / "log", **alone[1]) as run:
        run.until((tmp_path / "run" / "metrics.jsonl").exists, "the first episode")
        process_of(run, part).suspend()
        assert run.status() == 0, run.output
        assert "The program goes on after: Ray has not answered for 15 s" in run.output
        wait_for(lambda: not running(run.descendants()), "its processes to end", 10)


def test_sigterm_ends_a_program_that_waits_for_a_frozen_raylet(alone, tmp_path):
    with Command([sys.executable, "-c", PROGRAM, *long_run(tmp_path)], tmp_path / "log", **alone[1]) as run:
        run.until((tmp_path / "run" / "metrics.jsonl").exists, "the first episode")
        process_of(run, "/raylet").suspend()
        time.sleep(3)
        os.kill(run.process.pid, signal.SIGTERM)
        assert run.process.exit_status(wait_s=30) == 1, run.output
        assert re.search("Stopped by SIGTERM.* To go on: python -m flows.resume", run.output)
        wait_for(lambda: not running(run.descendants()), "its processes to end", 10)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 1), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_while_ray_starts_leaves_nothing(alone, tmp_path, number, status):
    with rota("ppo", *long_run(tmp_path), log=tmp_path / "log", **alone[1]) as run:
        run.until(lambda: process_of(run, "/agent.py"), "Ray's first agent")
        os.kill(run.process.pid, number)
        assert run.process.exit_status(wait_s=30) == status
        wait_for(lambda: not running(run.descendants()), "its processes to end", 10)
        assert f"python -m flows.resume {tmp_path}/run" in run.output


def test_the_slots_are_free_before_a_dead_prefect_server_is_waited_for(alone, tmp_path):
    with rota("ppo", *long_run(tmp_path, "runtime.num_episode=4"), log=tmp_path / "log", **alone[1]) as run:
        run.until_it_says("episode 1/")
        raylet = process_of(run, "/raylet")
        process_of(run, "flows.ui.server").kill()
        run.until(lambda: RunDirectory(tmp_path / "run").metadata().finished, "the export")
        wait_for(lambda: not running([raylet]), "Ray to end", 30)
        assert run.status() == 0, run.output
