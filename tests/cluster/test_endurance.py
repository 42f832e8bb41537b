"""Long checks of whole processes: random kills, 200 episodes, an absent server, and runs side by side."""

import os
import random
import signal
import socket
import time

import numpy as np
import pytest

from flows.store.directory import RunDirectory
from flows.ui.api import OwnServer
from stages import Ragged, stage
from tests.runs.test_resume import DEMANDING
from tests.support import in_process
from tests.support.processes import rota, running, wait_for
from tests.support.results import computed_twice, outcome_of
from tests.support.rounds import SMALL, WAYS

pytestmark = pytest.mark.long


def lines_in(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


@pytest.mark.parametrize("workflow", [DEMANDING, [*SMALL, *WAYS["all"]]], ids=["plain", "in rounds"])
def test_30_random_kills_of_the_whole_tree_change_no_bit(tmp_path, workflow):
    """Each kill lands at a random moment of the work that was left: in loading, a replay, an episode or a save."""
    settings = [
        *workflow,
        "runtime.num_episode=50",
        "runtime.save_episode_interval=3",
        "runtime.eval_episode_interval=4",
    ]
    directory, rng = RunDirectory(tmp_path / "killed"), random.Random(0)
    arguments = ["+experiment=tiny", *settings, f"runtime.output_dir={directory.path}"]
    for _ in range(30):
        enough = lines_in(directory.steps.path) + rng.randint(1, 50)
        with rota("ppo", *arguments, log=tmp_path / "log") as run:
            run.until(lambda enough=enough: lines_in(directory.steps.path) >= enough, "the moment of the kill")
            time.sleep(rng.random() / 20)
            tree = running(run.descendants())
        wait_for(lambda tree=tree: not running(tree), "the tree's end")
    assert 3 < len(directory.metrics.read()) < 50
    with rota("resume", directory.path, log=tmp_path / "log") as run:
        assert run.status() == 0, run.output
    assert outcome_of(directory) == outcome_of(in_process.run(tmp_path / "unbroken", *settings))
    assert computed_twice(directory) == []


@stage(reads=["response_ids"], writes=["ballast"], needs="logprobs")
def five_megabytes(batch, context):
    return {"ballast": Ragged.from_rows(np.ones((len(batch), 5_000_000 // 4 // 6)), np.float32)}


def test_nothing_grows_over_200_episodes(tmp_path):
    """Rules out memory, files and threads that the driver or the worker keeps from each episode."""
    directory = RunDirectory(tmp_path / "run")
    settings = [*DEMANDING, "runtime.num_episode=210", "runtime.save_episode_interval=5", "runtime.chunk_size=6"]
    settings += [
        f"+workflow.stages.ballast={{op:'{__name__}:five_megabytes',model:reference}}",
        "workflow.stages.value_update.reads=[ballast]",
    ]

    def usage(run, episode):
        """The least over ten episodes, which leaves out what is in use just then."""
        run.until(lambda: lines_in(directory.metrics.path) >= episode, f"episode {episode}")
        tree, seen = running(run.descendants()), []
        own = [process for process in tree if process.pid == run.process.pid or "RankActor" in process.name()]
        assert len(own) == 2
        while lines_in(directory.metrics.path) < episode + 10:
            figures = [
                sum(p.memory_full_info().uss for p in own) / 1e6,
                sum(p.num_fds() for p in own),
                sum(p.num_threads() for p in own),
            ]
            seen.append([*figures, len(running(run.descendants())), len(directory.journal.episodes())])
            time.sleep(0.1)
        return dict(
            zip(
                ("megabytes", "files", "threads", "processes", "journalled episodes"),
                map(min, zip(*seen, strict=True)),
                strict=True,
            )
        )

    with rota(
        "ppo", "+experiment=tiny", *settings, f"runtime.output_dir={directory.path}", log=tmp_path / "log"
    ) as run:
        early, late = usage(run, 20), usage(run, 195)
        assert run.status() == 0, run.output
    print(early, late)
    allowed = {"megabytes": 50, "files": 4, "threads": 4, "processes": 0, "journalled episodes": 1}
    assert [name for name in early if late[name] - early[name] > allowed[name]] == [], (early, late)


@pytest.mark.parametrize("returns", [True, False])
def test_training_goes_on_while_the_server_is_away(tmp_path, returns):
    """It is away for two minutes, or for good."""
    directory, env = RunDirectory(tmp_path / "run"), {"PREFECT_HOME": str(tmp_path / "prefect")}
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    server = OwnServer(listener, with_ui=False, env=env)
    try:
        server.wait_until_up()
        (tmp_path / "pause.py").write_text(
            "import time\ndef reward(prompt, response, row):\n    time.sleep(0.25)\n    return len(response)\n"
        )
        settings = [
            f"models.reward.function={tmp_path}/pause.py:reward",
            "models.reward.num_cpu=1",
            "runtime.offload=auto",
        ]
        settings += [f"runtime.num_episode={32 if returns else 4}", f"runtime.output_dir={directory.path}"]
        with rota(
            "ppo", "+experiment=tiny", *settings, log=tmp_path / "log", env={"PREFECT_API_URL": server.url}
        ) as run:
            run.until_it_says("episode 1/")
            server.close()
            if returns:
                time.sleep(120)
                assert len(directory.metrics.read()) > 10, "training waited for the server"
                server = OwnServer(socket.create_server(address), with_ui=False, env=env)
            assert run.status() == 0, run.output
            assert "Traceback" not in run.output
            assert "EventsWorker" not in run.output.partition("Exported model")[0]
    finally:
        server.close()
    assert directory.export.is_dir()


def test_two_runs_started_together_both_finish_with_their_own_weights(tmp_path):
    """Rules out a clash of ports. They also share a Prefect database that does not exist yet."""
    env = {"PREFECT_HOME": str(tmp_path / "prefect")}
    settings = [
        ["runtime.colocation=[[reference,reward,value,ppo_policy,ppo_value]]", f"runtime.seed={seed}"]
        for seed in (1, 2)
    ]
    first, second = (
        rota(
            "ppo",
            "+experiment=tiny",
            *own,
            f"runtime.output_dir={tmp_path}/{index}",
            log=tmp_path / f"{index}.log",
            env=env,
        )
        for index, own in enumerate(settings)
    )
    with first, second:
        assert (first.status(), second.status()) == (0, 0), first.output + second.output
    for index, own in enumerate(settings):
        assert outcome_of(RunDirectory(tmp_path / str(index))) == outcome_of(
            in_process.run(tmp_path / f"alone-{index}", *own)
        )


def test_ctrl_c_in_a_terminal_reaches_every_process_and_still_stops_cleanly(tmp_path):
    with rota(
        "ppo", "+experiment=tiny", "runtime.num_episode=500", f"runtime.output_dir={tmp_path}/run", log=tmp_path / "log"
    ) as run:
        run.until_it_says("episode 2/")
        group = os.getpgid(run.process.pid)
        for process in running(run.descendants()):
            if os.getpgid(process.pid) == group:
                process.send_signal(signal.SIGINT)
        assert run.status() == 1
        assert run.output.splitlines()[-1].startswith("Stopped by SIGINT. Finished work is kept."), run.output
        assert running(run.descendants()) == []
