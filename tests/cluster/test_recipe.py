"""A recipe through Prefect and Ray, from the command line and as a deployment."""

import os
import signal
import subprocess
import sys

import pytest

from flows.store.directory import RunDirectory
from tests.recipe.support import SFT, SHORT, stamps, write
from tests.support.processes import rota, wait_for

pytestmark = pytest.mark.slow


def test_killed_in_its_second_step_the_deployment_goes_on_and_repeats_nothing(cluster, server, tmp_path):
    second = {"workflow": "dpo", "models.policy.path": SFT, "runtime.num_episode": 12}
    shared = SHORT | {"cluster.address": cluster.address, "runtime.output_dir": str(tmp_path / "runs")}
    file = write(tmp_path, {"sft": {"workflow": "sft"}, "dpo": second}, settings=shared)
    dpo = RunDirectory(tmp_path / "runs" / "dpo")
    with rota("recipe", file, log=tmp_path / "log") as first:
        first.until(dpo.metrics.read, "the second step's first episode")
        os.kill(first.process.pid, signal.SIGKILL)
    before, episodes = stamps(tmp_path / "runs" / "sft"), dpo.metrics.read()
    assert len(episodes) < 12

    deployment = server.get("/deployments/name/rota-recipe/recipe")
    run = server.post(f"/deployments/{deployment['id']}/create_flow_run", parameters={"file": str(file)})["id"]
    wait_for(lambda: server.state(run)["type"] in ("COMPLETED", "FAILED", "CRASHED"), "the recipe's end")
    assert server.state(run)["name"] == "Completed", server.state(run)["message"]
    assert stamps(tmp_path / "runs" / "sft") == before
    assert (dpo.metrics.read()[: len(episodes)], dpo.metadata().finished) == (episodes, 12)
    assert {task["name"].partition(":")[0] for task in server.of_run("task_runs", run)} & {"sft", "dpo"} == {"dpo"}
    assert "dpo-progress" in {artifact["key"] for artifact in server.of_run("artifacts", run)}


def test_sigterm_still_has_its_handler_after_a_step_has_left_the_cluster(cluster):
    program = (
        "import signal, sys\nfrom flows.cluster.link import connected\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled', flush=True))\n"
        "for step in range(2):\n"
        "    with connected(sys.argv[1], 60):\n        signal.raise_signal(signal.SIGTERM)\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
    )
    done = subprocess.run([sys.executable, "-c", program, cluster.address], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("handled")) == (0, 4), done.stderr
