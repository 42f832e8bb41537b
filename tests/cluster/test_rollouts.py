"""A tool's and an agent's rollouts on real Ray nodes, which are lost."""

import json
import os
import shutil
import signal
import uuid
from contextlib import suppress

import psutil
import pytest

from flows.process.environment import environment
from flows.store.directory import RunDirectory
from tests.rollout.nodes import have_ended, noted, pids
from tests.rollout.support import CODE, save_caller, small_run
from tests.sandbox.tasks import SOLUTION, write_task
from tests.sandbox.test_confinement import marked
from tests.support.processes import ROOT, rota, wait_for
from tests.support.ray_cluster import RayCluster
from tests.support.rounds import trained_samples

pytestmark = pytest.mark.slow


def add_node(cluster, name, **variables):
    with environment({"RAY_NODE_OF_THE_TEST": name, **variables}):
        return cluster.add_node(cpus=3)


@pytest.fixture
def two_nodes():
    with RayCluster() as cluster:
        cluster.add_node(cpus=3)
        yield cluster, add_node(cluster, "second")


@pytest.fixture
def start(two_nodes, server, tmp_path):
    """Starts a run whose rollouts stay inside their code on the second node. Only the driver has `NOTES`."""
    code = shutil.copy(CODE / "on_nodes.py", tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Go {n}."}) + "\n" for n in range(8)))
    (tmp_path / "hold").write_text("second")
    settings = [*small_run(save_caller(tmp_path / "model")), "runtime.sample_per_episode=32"]
    settings += ["models.reward.path=null", "models.reward.function=length", "models.reward.call.args.target=5"]
    settings += ["models.reward.num_cpu=1", "runtime.data_path=null", "runtime.eval_data_path=null"]
    for task, rollout in (("tool", f"tools:['{code}:add']"), ("agent", f"agent:'{code}:agent'")):
        settings.append(f"+tasks.{task}={{data_path:{tmp_path}/rows.jsonl,rollout:{{{rollout}}}}}")
    settings += [f"cluster.address={two_nodes[0].address}", f"runtime.output_dir={tmp_path}/run"]
    settings += ["report.tensorboard=false", "report.samples_per_episode=32"]

    def command(*more):
        return rota("grpo", "+experiment=tiny", *settings, *more, log=tmp_path / "log", env={"NOTES": str(tmp_path)})

    return command


def until_held(run, notes, node):
    run.until(lambda: node in noted(notes, "held-tool") & noted(notes, "held-agent"), f"rollouts on {node}")


def has_no_trace_of_a_loss(directory):
    metrics = directory.metrics.read()
    assert metrics[0]["logprob_gap"] < 1e-3
    assert [(row["rollout_failures"], row["tool_errors"]) for row in metrics] == [(0, 0)] * 2
    return len(trained_samples(directory)) == 64


def test_rollouts_run_on_both_nodes_and_the_run_survives_the_loss_of_one(two_nodes, start, tmp_path):
    second, log = two_nodes[1], tmp_path / "run/logs/rollout.log"
    with start() as run:
        until_held(run, tmp_path, "second")
        assert all(map(second.hosts, pids(tmp_path, "held-*")))
        run.until(lambda: f"agent on second from {tmp_path}/run/code/" in log.read_text(), "what the agent printed")
        second.kill()
        assert run.status() == 0, run.output
    assert "Its unfinished rollouts start again" in run.output
    assert noted(tmp_path, "tool") == noted(tmp_path, "agent") == {"driver"}
    assert has_no_trace_of_a_loss(RunDirectory(tmp_path / "run"))


@pytest.mark.long
def test_a_node_freezes_and_thaws_the_driver_is_killed_and_a_broken_node_is_named(two_nodes, start, tmp_path):
    cluster, second = two_nodes
    with start("cluster.answer_timeout_s=8", "runtime.num_episode=1000") as run:
        until_held(run, tmp_path, "second")
        frozen = pids(tmp_path, "held-*")
        second.signal(signal.SIGSTOP)
        run.until(lambda: run.output.count("has not answered for 8 s") == 2, "both tasks giving the node up")
        second.signal(signal.SIGCONT)
        run.until(lambda: have_ended(frozen), "the end of the rollouts that were given up")
        run.until(lambda: not have_ended(pids(tmp_path, "held-*")), "new rollouts on the node")
        held = pids(tmp_path, "held-*")
        os.kill(run.process.pid, signal.SIGKILL)
        wait_for(lambda: have_ended(held), "the end of the rollouts")
    (tmp_path / "hold").unlink()
    add_node(cluster, "third", BROKEN="1")
    episodes = f"runtime.num_episode={len(RunDirectory(tmp_path / 'run').metrics.read()) + 2}"
    assert "never retrieved" not in run.output
    with start(episodes) as run:
        assert run.status() == 1
    assert all(words in run.output for words in ("cannot run the rollouts", "lacks a library", "rollout.nodes=driver"))
    with start(episodes, "rollout.nodes=driver") as run:
        assert run.status() == 0, run.output
    metrics = RunDirectory(tmp_path / "run").metrics.read()
    assert {(row["rollout_failures"], row["tool_errors"]) for row in metrics} == {(0, 0)}


@pytest.mark.long
def test_a_harness_works_on_both_nodes_and_no_sandbox_outlives_a_node_or_the_driver(two_nodes, server, tmp_path):
    (cluster, second), mark = two_nodes, f"mark-{uuid.uuid4()}"
    for name in ("one", "two"):
        write_task(tmp_path / "tasks" / name)
    (tmp_path / "harness").mkdir()
    shutil.copy(ROOT / "tests/sandbox/harness/two_turns.py", tmp_path / "harness")
    (tmp_path / "harness/work.sh").write_text(f"(exec -a {mark} sleep 2); {SOLUTION}")
    harness = f'python {tmp_path}/harness/two_turns.py "$PROMPT" && bash {tmp_path}/harness/work.sh'
    settings = [*small_run(save_caller(tmp_path / "model")), "models.reward.path=null", "runtime.num_episode=4"]
    settings += [f"rollout.harness='{harness}'", f"sandbox.read_only=[{tmp_path}/harness]"]
    settings += [f"rollout.harbor={tmp_path}/tasks", f"cluster.address={cluster.address}"]
    directory = RunDirectory(tmp_path / "run")

    def has_a_sandbox():
        return any(f"{tmp_path}/harness" in (one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]))

    def is_on_the_second():
        with suppress(psutil.Error):
            return any(second.hosts(process.pid) for process in marked(mark))

    with rota("grpo", "+experiment=tiny", *settings, f"runtime.output_dir={directory.path}", log=tmp_path / "a") as run:
        run.until(is_on_the_second, "a sandbox on the second node")
        second.kill()
        run.until(lambda: len(directory.metrics.read()) >= 2 and has_a_sandbox(), "a later episode's sandboxes")
        os.kill(run.process.pid, signal.SIGKILL)
        wait_for(lambda: not has_a_sandbox(), "the end of the sandboxes")
    with rota("resume", str(directory.path), log=tmp_path / "b") as run:
        assert run.status() == 0, run.output
    assert [(row["rollout_failures"], row["reward_mean"]) for row in directory.metrics.read()] == [(0, 1)] * 4
