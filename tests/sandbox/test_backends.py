"""The other back ends, against doubles. `conftest.py` says how to run the other tests on real engines."""

import json
from contextlib import closing

import pytest

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox import SandboxAway, open_sandbox
from stages.sandbox.backends import probe
from stages.sandbox.harbor.tasks import HarborTask
from stages.sandbox.harbor.trial import HarborTrial
from stages.sandbox.terminal import Terminal
from tests.sandbox import doubles
from tests.sandbox.tasks import write_task
from tests.sandbox.test_code_reward import ADD, CALLS, CHEATS, HUMAN, SCRIPT, STDIO, judged, score

OWN = SandboxConfig(backend="tests.sandbox.doubles:Own")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    doubles.install(tmp_path / "bin", monkeypatch)
    return lambda: list(map(json.loads, (tmp_path / "bin/calls.jsonl").read_text().splitlines()))


@pytest.fixture
def fusion():
    with doubles.fusion_server() as server:
        server.settings = SandboxConfig(backend="sandbox_fusion", url=server.url)
        yield server


@pytest.mark.parametrize("engine", ["docker", "podman", "apptainer"])
def test_a_container_keeps_state_and_is_asked_for_no_network(calls, tmp_path, engine):
    settings = SandboxConfig(backend=engine, image="python:3.12", env={"KEY": "hunter2"})
    with closing(Terminal(settings)) as terminal:
        assert terminal.shell("x=$KEY; exit 2") == "[exit status 2]"
        assert terminal.shell("echo $x") == "hunter2"
        assert terminal.sandbox.run(["sleep", "600"], b"", 0.1).limit == "time"
    started = calls()[0]
    assert started[started.index("--network") + 1] == "none"
    assert "hunter2" not in str(calls())
    assert not list((tmp_path / "bin").glob("rota-*"))


def test_docker_scores_code_and_an_engine_that_fails_gives_no_score(calls, tmp_path):
    settings = SandboxConfig(backend="docker", image="python:3.12")
    assert score(ADD, HUMAN, sandbox=settings) == 1
    with pytest.raises(Refusal, match="Unable to find image"):
        probe(SandboxConfig(backend="docker", image="missing"))
    with open_sandbox(settings) as container:
        (tmp_path / "bin" / container.name).unlink()
        with pytest.raises(SandboxAway, match="No such container"):
            container.run(["true"], b"", 60)


def test_docker_builds_a_tasks_image_once(calls, tmp_path):
    task = HarborTask.read(write_task(tmp_path / "task"))
    for _ in range(2):
        HarborTrial(task, SandboxConfig(backend="docker")).close()
    (build,) = [call for call in calls() if call[1] == "build"]
    assert build[-1] == str(task.folder / "environment")


def test_sandbox_fusion_scores_each_kind_of_test(fusion):
    probe(fusion.settings)
    for row, right in ((STDIO, SCRIPT), (CALLS, ADD), (HUMAN, ADD)):
        assert score(right, row, sandbox=fusion.settings) == 1
        assert score(CHEATS["forges the verdict"], row, sandbox=fusion.settings) == 0
    of_the_response = [request["stdin"] for request in fusion.requests if "'solution']" in request["code"]]
    assert of_the_response
    assert not any("70008" in stdin or "35004" in stdin for stdin in of_the_response)
    fusion.settings.timeout_s = 0.2
    assert judged("while True: pass", STDIO, sandbox=fusion.settings).extras["stopped"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((503, {}), "away"),
        ((500, {}), "unclear"),
        ((200, "a proxy's page"), "unclear"),
        ((200, {"status": "SandboxError", "message": "no disk", "run_result": None}), "unclear"),
        ((200, {"status": "Failed", "run_result": {"status": "Error", "stderr": "exception"}}), "unclear"),
    ],
)
def test_a_failure_of_sandbox_fusion_is_no_score(fusion, fault, cause):
    fusion.faults.append(fault)
    with pytest.raises(SandboxAway) as raised:
        score(SCRIPT, STDIO, sandbox=fusion.settings)
    assert raised.value.diagnosis.cause == cause


def test_a_users_class_needs_only_run(tmp_path):
    probe(OWN, "rollout.harbor")
    assert (score(ADD, HUMAN, sandbox=OWN), score("def add(a, b): return 42", HUMAN, sandbox=OWN)) == (1, 0)
    with closing(HarborTrial(HarborTask.read(write_task(tmp_path)), OWN)) as trial:
        assert (trial.terminal.python("x = 2"), trial.terminal.python("x")) == ("", "2")
        trial.solve()
        assert trial.verdict() == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "buble_wrap"}, "Did you mean 'bubblewrap'"),
        ({"backend": "pathlib:Path"}, "no subclass"),
        ({"backend": OWN.backend, "args": {"region": "x"}}, "unexpected keyword argument 'region'"),
        ({"backend": "docker"}, "needs sandbox.image"),
        ({"backend": "sandbox_fusion"}, "needs sandbox.url"),
        ({"backend": "sandbox_fusion", "url": "http://127.0.0.1", "network": True}, "sandbox.network would do nothing"),
        ({"image": "python:3.12"}, "sandbox.image would do nothing"),
        ({"read_only": ["/no/such/folder"]}, "does not exist"),
        ({"python": "/no/such/python"}, "does not run as a Python"),
    ],
)
def test_settings_that_cannot_work_are_refused(calls, settings, cause):
    with pytest.raises(Refusal, match=cause):
        probe(SandboxConfig(**settings))


def test_a_tool_is_refused_a_sandbox_without_state(fusion):
    with pytest.raises(Refusal, match="The tool `shell` keeps files"):
        probe(fusion.settings, "The tool `shell`")
