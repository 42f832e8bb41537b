"""The commands as a user types them, with Ray and Prefect embedded."""

import ipaddress
import os
import signal
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from flows.store.directory import RunDirectory
from tests.cluster.faults import harming
from tests.support import in_process
from tests.support.processes import rota, running, wait_for
from tests.support.results import computed_twice, outcome_of


def outside_addresses(processes):
    found = set()
    for process in running(processes):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                for end in filter(None, (connection.laddr, connection.raddr)):
                    address = ipaddress.ip_address(end.ip)
                    if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                        found.add((" ".join(process.cmdline())[:150], end))
    return found


def assert_closed_to_others(processes):
    """Checks the folder of the run's own Ray, and the run's own Prefect server."""
    commands = {process: " ".join(process.cmdline()) for process in running(processes)}
    (head,) = [process for process, command in commands.items() if "cluster/head.py" in command]
    folder = Path(head.cmdline()[-1])
    assert list(folder.glob("*/session_latest/logs"))
    assert folder.stat().st_mode & 0o077 == 0
    (server,) = [process for process, command in commands.items() if "flows.ui.server" in command]
    (port,) = {one.laddr.port for one in server.net_connections() if one.status == psutil.CONN_LISTEN}
    url = f"http://127.0.0.1:{port}/api"
    assert httpx.post(f"{url}/flow_runs/filter", timeout=60).status_code == 401
    assert httpx.get(f"{url}/health", headers={"Origin": "http://127.0.0.1:1"}, timeout=60).status_code == 403


def test_tiny_runs_through_prefect_and_ray(alone, tmp_path):
    settings = ["+experiment=tiny", f"runtime.output_dir={tmp_path}/run"]
    with rota("ppo", *settings, log=tmp_path / "log", **alone[1]) as command:
        assert command.status() == 0, command.output
    assert outcome_of(RunDirectory(tmp_path / "run")) == outcome_of(in_process.run(tmp_path / "in process"))


@pytest.mark.slow
def test_a_run_is_stopped_and_killed_and_resumed_and_leaves_nothing_behind(alone, tmp_path):
    """The run directory and TMPDIR are 150 characters long, which is too long for the paths of Ray's sockets."""
    home, options = alone
    folder, temporary = (tmp_path / name.ljust(150, "x") for name in ("run", "tmp"))
    temporary.mkdir()
    options = {"env": {**options["env"], "TMPDIR": str(temporary)}, "log": tmp_path / "log"}
    settings = ["+experiment=tiny", f"runtime.output_dir={folder}", *harming("reward", "score", tmp_path, "hang")]
    marker = tmp_path / "reward"

    with rota("ppo", *settings, **options) as first:
        first.until(marker.exists, "the second episode")
        assert outside_addresses(first.descendants()) == set()
        assert_closed_to_others(first.descendants())
        os.kill(first.process.pid, signal.SIGTERM)
        assert first.status() == 1
        assert f"Stopped by SIGTERM. Finished work is kept. To go on: python -m flows.resume {folder}" in first.output
        assert "Traceback" not in first.output
        assert running(first.descendants()) == []

    marker.unlink()
    with rota("resume", folder, **options) as second:
        second.until(marker.exists, "the second episode")
        tree = second.descendants()
        os.kill(second.process.pid, signal.SIGKILL)
        wait_for(lambda: not running(tree), "the workers and servers to end by themselves", 60)

    with rota("ppo", *settings, **options) as third:
        assert third.status() == 0, third.output
        assert running(third.descendants()) == []
        assert all(words in third.output for words in ("episode 3/3", "before:", f"Exported model: {folder}/export"))
    directory = RunDirectory(folder)
    assert outcome_of(directory) == outcome_of(in_process.run(tmp_path / "unbroken"))
    assert computed_twice(directory) == []
    assert {entry.name for entry in home.iterdir()} <= {".prefect", ".cache"}
    with rota("resume", folder, **options) as fourth:
        assert (fourth.status(), "already finished" in fourth.output) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["+experiment=llama70b", "cluster.gpus_per_node=1"], "needs 32 GPUs"),
        (["+experiment=tiny", "runtime.sample_per_epsode=4"], "Did you mean 'sample_per_episode'?"),
        (["+experiment=tiny", "runtime.colocation=[[policy,rewad]]"], "Did you mean 'reward'?"),
        (["+experiment=tiny", "runtime.data_path=absent.jsonl"], "absent.jsonl"),
        (["+experiment=tiny", "models.reward.path=random:gpt2"], "'score.weight' is missing"),
        (["+experiment=tiny", "cluster.gpu_memory_gb=0.1"], "plan.require_fit=false"),
        ([], "Set models.policy.path"),
    ],
)
def test_bad_settings_exit_2_before_anything_starts(alone, tmp_path, arguments, words):
    home, options = alone
    with rota("ppo", *arguments, log=tmp_path / "log", cwd=tmp_path, **options) as command:
        assert command.status() == 2
        assert words in command.output
        assert len(command.output.splitlines()) <= 6, command.output
    assert [entry.name for entry in tmp_path.iterdir()] == ["log"]
    assert not (home / ".cache" / "huggingface").exists()
