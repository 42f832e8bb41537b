"""Rewards and rollouts need nothing of a runner but a byte stream and a way to end it."""

import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread

import psutil
import pytest
from numpy.testing import assert_array_equal

from conf.load import load_config
from conf.schema import Config, ModelConfig
from conf.schema.reward import CallConfig
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.processes.local import LocalRunner
from stages.processes.managed import ManagedProcess, child_environment
from stages.processes.session import HEADER, Job, Session, SessionEnded
from stages.rewards.engine import CallableEngine
from stages.rewards.reward import Outage
from stages.rollout.outages import StayedAway
from stages.rollout.processes import UserCode
from tests.rollout.support import CODE, called, results_of, roll
from tests.stages.test_rewards import OBEY, scores
from tests.support.processes import running, wait_for


class RelayedSession(Session):
    """Like a container's, this process has only its standard streams. A relay passes them on seven bytes at a time."""

    def __init__(self, job, runner):
        ours, relay = socket.socketpair()
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "-", sys.executable, *job.python_arguments(3, 4)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._runner = runner
        self._process = process = subprocess.Popen(command, env=child_environment(), process_group=0, **pipes)

        def pump(read, write, end):
            with suppress(OSError):
                while piece := read(7):
                    write(piece)
            end()

        def hang_up():
            relay.shutdown(socket.SHUT_WR)
            process.stdout.close()

        def close():
            process.stdin.close()
            replies.join()
            relay.close()

        replies = Thread(target=pump, args=(process.stdout.read, relay.sendall, hang_up), daemon=True)
        replies.start()
        Thread(target=pump, args=(relay.recv, process.stdin.write, close), daemon=True).start()
        super().__init__(ours)
        self.send(job.arguments)

    def was_lost(self):
        return self._runner.is_lost

    def _kill(self, gently):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class RelayedRunner:
    is_lost = False

    def __init__(self, job, printer):
        self._job = job

    def open(self):
        return RelayedSession(self._job, self)

    def close(self):
        pass


def test_rewards_run_through_another_runner(tmp_path, monkeypatch):
    settings = ModelConfig(function=OBEY, call=CallConfig(timeout_s=1))
    spec = ModelSpec("reward", settings, "callable", "score")
    with closing(
        CallableEngine(spec, RankContext(EngineSettings.of(Config()), Path()), Config(), RelayedRunner)
    ) as engine:
        assert_array_equal(
            scores(engine, "1", "0", "spin", "4", pids=str(tmp_path / "pids")), [12, math.nan, math.nan, 3]
        )
        assert "limit of 1 s" in engine.last_error
        monkeypatch.setattr(RelayedRunner, "is_lost", True)
        assert isinstance(engine.unless_away(lambda: scores(engine, "crash"), {}), Outage)


def test_rollouts_run_through_another_runner(monkeypatch):
    config = load_config([f"rollout.environment={CODE}/environments.py:Counter", "rollout.outage_wait_s=0"])
    add = called("add", a=1, b=2)
    with closing(UserCode(config, RelayedRunner)) as code:
        trajectory = roll(code, add, add)
        assert (results_of(trajectory), trajectory.reward, trajectory.environment["total"]) == (["3", "6"], 6, "6")
        assert "crashed" in roll(code, add, row={"breaks": "crash"}).error
        monkeypatch.setattr(RelayedRunner, "is_lost", True)
        with pytest.raises(StayedAway):
            roll(code, add, row={"breaks": "crash"})


ECHO = """
import os
class Echo:
    def serve(self, channel):
        while True:
            request = channel.receive()
            if request == "pickle":
                channel.send(print, as_pickle=True)
            elif isinstance(request, bytes):
                os.write(channel.fileno(), request)
            else:
                channel.send(request)
"""


@pytest.mark.parametrize("request_", ["pickle", HEADER.pack(2**40)], ids=["a pickle", "a terabyte"])
def test_large_requests_are_pipelined_and_a_reply_that_is_no_bounded_json_ends_the_session(
    tmp_path, monkeypatch, request_
):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(LocalRunner(Job("echo:Echo", ()), print)) as runner, closing(runner.open()) as session:
        texts = [letter * 2**21 for letter in "abc"]  # each is more than a socket holds
        for text in texts:
            session.send(text)
        assert [session.receive(60) for _ in texts] == texts
        with pytest.raises(SessionEnded):
            session.call(request_, 60)
        assert session.exit_status() == -signal.SIGKILL


def test_a_tree_ends_although_its_owner_kills_its_own_children_first(tmp_path):
    """A Ray worker does that as it ends."""
    file = tmp_path / "pid"
    process = ManagedProcess(["sh", "-c", f"setsid sleep 600 & echo $! >{file}; wait"])
    sleeper = psutil.Process(int(wait_for(lambda: file.exists() and file.read_text(), "the grandchild")))
    next(parent for parent in sleeper.parents() if parent.ppid() == os.getpid()).kill()
    process.kill()
    wait_for(lambda: not running([sleeper]), "the grandchild's end", timeout_s=60)
