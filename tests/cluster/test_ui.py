"""Prefect's UI in a real browser."""

import json
import logging
import os
import re
import socket
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import urlsplit

import psutil
import pytest
from prefect import flow
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.settings import temporary_settings

from flows.health.findings import standing_collapse
from flows.store.directory import RunDirectory
from flows.ui import tasks
from flows.ui.api import prefect_api
from flows.ui.controls import Controls, arrange_to_go_on
from tests.cluster import faults
from tests.cluster.faults import harming
from tests.rollout.support import CODE
from tests.support import in_process
from tests.support.browser import chromium
from tests.support.processes import rota, running, wait_for
from tests.support.results import computed_twice
from tests.support.secrets import MARK, files_with_a_secret
from tests.support.service import chat_endpoint

pytestmark = pytest.mark.slow

MARKUP = "**bold** <img src=x onerror=alert(1)> [link](/x) `code`\n# title ![image](/x.png)"
TOO_FAST = "models.ppo_policy.optimizer.lr=0.3"
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
# What a page gets of the server. It is even given the password, so that only its origin stands in its way.
REACH = """async ([url, password, deployment]) => {
    const submit = `${url}/api/deployments/${deployment}/create_flow_run`;
    const headers = {Authorization: `Basic ${btoa(password)}`};
    const body = new Blob([JSON.stringify({state: {type: "CANCELLED"}})]);
    const status = (reply) => reply.then((answer) => answer.status, () => "blocked");
    await fetch(submit, {method: "POST", mode: "no-cors", body});
    const socket = new WebSocket(`${url.replace("http", "ws")}/api/events/out`, "prefect");
    return {
        events: await new Promise((resolve) => {
            socket.onopen = () => socket.send(JSON.stringify({type: "auth", token: password}));
            socket.onmessage = (message) => resolve(JSON.parse(message.data).type);
            socket.onclose = () => resolve("blocked");
        }),
        health: await status(fetch(`${url}/api/health`)),
        read: await status(fetch(`${url}/api/deployments/${deployment}`, {headers})),
        start: await status(fetch(submit, {method: "POST", headers, body})),
    };
}"""


@pytest.fixture(scope="module")
def page(server):
    """A tab in which the owner has logged in."""
    with chromium() as browser:
        page = browser.new_context(viewport={"width": 1400, "height": 1000}).new_page()
        page.set_default_timeout(90_000)
        log_in(page, server.url, server.password)
        yield page


def log_in(page, url, password):
    page.goto(url)
    page.get_by_placeholder("admin:pass").fill(password)
    page.get_by_role("button", name="Login").click()
    page.get_by_role("link", name="Deployments").first.wait_for()


@contextmanager
def tunnel(server):
    """Yields an address on another port, which passes bytes to and from the server as `ssh -L` does."""

    class Forward(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as far, suppress(OSError):
                other_end = {far: self.request, self.request: far}
                while data := (end := select(list(other_end), [], [])[0][0]).recv(1 << 16):
                    other_end[end].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Forward) as near:
        near.daemon_threads = True
        Thread(target=near.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{near.server_address[1]}"
        finally:
            near.shutdown()


def start_from_the_form(page, server, overrides, form="rota/tiny", name=None, **fields):
    deployment = server.get(f"/deployments/name/{form}")
    page.goto(f"{server.url}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("button", name="Add item").wait_for()
    if name:
        page.locator("input[name=name]").fill(name)
    for field, value in fields.items():
        if field == "on_collapse":
            page.get_by_role("button", name="Select").last.click()
            page.get_by_role("option", name=value).click()
        else:
            page.get_by_label(re.compile(rf"^{field}( \(Optional\))?$")).fill(str(value))
    items = page.get_by_role("group").filter(has=page.get_by_role("button", name="Add item"))
    for override in overrides:
        page.get_by_role("button", name="Add item").click()
        items.get_by_role("textbox").last.fill(override)
    with page.expect_response(re.compile("create_flow_run")) as created:
        page.get_by_role("button", name="Submit").click()
    run_id = created.value.json()["id"]
    page.goto("about:blank")  # the graph is drawn in software here, which would take a core from the run
    return run_id


def press(page, server, run_id, action, confirmation, timeout_s=None):
    page.goto(f"{server.url}/v2/runs/flow-run/{run_id}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()
    if timeout_s:
        page.get_by_label("Timeout (seconds)").fill(str(timeout_s))
    with page.expect_response(lambda reply: run_id in reply.url and reply.request.method != "GET" and reply.ok):
        page.locator("[role$=dialog]").get_by_role("button", name=confirmation, exact=True).click()
    page.goto("about:blank")


def ending(server, run_id):
    return wait_for(lambda: (state := server.state(run_id))["type"] in ENDED and state, "the run's end")


def assert_cancelled_in_good_order(server, run_id):
    def logged():
        return "\n".join(log["message"] for log in server.of_run("logs", run_id))

    wait_for(lambda: "Finished work is kept. To go on: python -m flows.resume" in logged(), "the last log line", 60)
    assert not re.search("Traceback|Crash", logged())


def test_a_page_on_another_port_can_neither_read_nor_start_a_run(page, server, tmp_path):
    arguments = [server.url, server.password, server.get("/deployments/name/rota/tiny")["id"]]
    runs = server.post("/flow_runs/count")
    (tmp_path / "index.html").write_text(f'<iframe src="{server.url}/v2/deployments"></iframe>')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as foreign:
        Thread(target=foreign.serve_forever, args=[0.02]).start()
        try:
            page.goto(f"http://127.0.0.1:{foreign.server_port}")
        finally:
            foreign.shutdown()
    assert set(page.evaluate(REACH, arguments).values()) == {"blocked"}
    assert page.frames[1].url.startswith("chrome-error:"), "the logged-in UI is not shown in its frame"
    assert server.post("/flow_runs/count") == runs
    page.goto(f"{server.url}/api/health")
    assert page.evaluate(REACH, arguments) == {"events": "auth_success", "health": 200, "read": 200, "start": 201}


def test_no_secret_of_a_run_from_the_form_is_stored_anywhere(page, server, cluster, tmp_path):
    overrides = [f"cluster.address={cluster.address}", "workflow=evaluate", "models.reward.num_cpu=1"]
    overrides += ["+models.reward.call.args.access=${oc.env:SHOP}"]
    reward = f"{CODE}/careless.py:failing"
    run_id = start_from_the_form(page, server, overrides, reward=reward, output_dir=tmp_path / "run")
    assert "PermissionError: <redacted> was not accepted" in ending(server, run_id)["message"]
    assert files_with_a_secret(tmp_path, server.folder, cluster.folder, os.environ["PREFECT_HOME"]) == []


def test_a_run_from_the_command_line_appears_and_its_workers_get_the_shells_variables(server, cluster, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "home.py").write_text(
        "from huggingface_hub.constants import HF_HOME\n"
        f"def reward(prompt, response, row): return HF_HOME == '{tmp_path}/hub'"
    )
    env = {"HF_HOME": str(tmp_path / "hub"), "GRADER": f"{MARK}-grader"}
    with chat_endpoint(lambda body: f"{body['authorization']}\nScore: 4") as (url, requests):
        settings = ["+experiment=tiny", f"cluster.address={cluster.address}", f"runtime.output_dir={tmp_path}/typed"]
        settings += [f"models.reward={{url:'{url}',num_cpu:1,judge:{{model:any,rubric:Kind,api_key_env:GRADER}}}}"]
        settings += [f"+models.home={{function:'{tmp_path}/code/home.py:reward',num_cpu:1}}"]
        with rota("evaluate", *settings, "algorithm.rewards={reward:1,home:1}", log=tmp_path / "log", env=env) as run:
            assert run.status() == 0, run.output
    assert {request["authorization"] for request in requests} == {f"Bearer {MARK}-grader"}
    assert RunDirectory(tmp_path / "typed").metrics.read()[0]["eval_reward_mean"] == 5
    (shown,) = server.post("/flow_runs/filter", flow_runs={"name": {"any_": ["typed"]}})
    assert shown["state"]["type"] == "COMPLETED"
    assert files_with_a_secret(tmp_path, cluster.folder, os.environ["PREFECT_HOME"]) == []


def test_a_failed_run_is_retried_from_the_stage_that_failed(page, server, cluster, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text(json.dumps({"prompt": MARKUP}) + "\n")
    overrides = [
        f"cluster.address={cluster.address}",
        "runtime.offload=auto",
        *harming("reward", "score", tmp_path, "raise"),
    ]
    run_id = start_from_the_form(page, server, overrides, name="Second try #2", episodes=2, data_path=f" {data} ")
    state = ending(server, run_id)
    assert state["type"] == "FAILED"
    assert "episode 2 / reward, rank 0" in state["message"]
    assert all(words in state["message"] for words in ("a fault that the test put in", "flows.resume"))
    assert "Traceback" not in state["message"]
    errors = [log["message"] for log in server.of_run("logs", run_id) if log["level"] >= logging.ERROR]
    assert len(errors) == 1, errors
    assert f'File "{faults.__file__}"' in errors[0]
    assert sum("Traceback" in log["message"] for log in server.of_run("logs", run_id)) == 1
    assert any("faults.py" in log["message"] for log in server.of_run("logs", run_id))

    page.goto(f"{server.url}/v2/runs/flow-run/{run_id}")
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_placeholder(re.compile("search", re.IGNORECASE)).last.fill("generation")
    page.get_by_text("episode 2 / generation").first.wait_for()
    press(page, server, run_id, "Retry", "Retry")
    assert ending(server, run_id)["type"] == "COMPLETED"
    directory = RunDirectory(server.folder / "outputs" / "Second-try-2")
    generations = [step for step in directory.steps.read() if (step["phase"], step["stage"]) == ("train", "generation")]
    assert [step["source"] for step in generations] == ["computed", "computed", "journal", "journal"]
    assert computed_twice(directory) == []

    artifacts = {artifact["key"]: artifact for artifact in server.of_run("artifacts", run_id)}
    assert {"viewer", "health", "plan", "progress", "reward", "kl", "samples", "time"} <= set(artifacts)
    assert len(artifacts) == len(server.of_run("artifacts", run_id))
    assert artifacts["progress"]["data"] == 100
    logged = "\n".join(log["message"] for log in server.of_run("logs", run_id))
    for path in (directory.export, directory.path / "report.html"):
        assert f": {path}" in logged
        assert f": {path}" in artifacts["results"]["data"]
    page.goto(f"{server.url}/v2/artifacts/artifact/{artifacts['reward']['id']}")
    assert page.get_by_role("img", name="Reward").evaluate("picture => picture.decode().then(() => true)")
    assert "base64" not in page.inner_text("body")
    for address in (f"{server.url}/{ui}artifacts/artifact/{artifacts['samples']['id']}" for ui in ("v2/", "")):
        page.goto(address)
        page.locator("td").get_by_text("**bold** <img src=x onerror=alert(1)> [link](/x)").first.wait_for()
        assert page.locator("td :is(img, a, strong, h1)").count() == 0
        assert page.locator("td").first.inner_text() == MARKUP
    page.goto((directory.path / "report.html").as_uri())
    assert MARKUP in page.locator("table.samples").last.text_content()
    assert page.locator("img").count() == 0
    assert "Second-try-2" in page.title()
    page.set_viewport_size({"width": 390, "height": 800})
    try:
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("td.text").first.bounding_box()["width"] > 300
        assert page.get_by_role("img", name="Timeline").bounding_box()["width"] > 1000, "it scrolls, at a legible size"
    finally:
        page.set_viewport_size({"width": 1400, "height": 1000})


@pytest.mark.long
def test_cancel_frees_the_slots_and_leaves_the_run_resumable(page, server, cluster, tmp_path):
    overrides = [
        f"cluster.address={cluster.address}",
        "runtime.offload=auto",
        *harming("reward", "score", tmp_path, "hang"),
    ]
    run_id = start_from_the_form(page, server, overrides, output_dir=tmp_path / "run")
    marker = tmp_path / "reward"
    worker = int(wait_for(lambda: marker.exists() and marker.read_text(), "the second episode"))
    press(page, server, run_id, "Cancel", "Cancel Flow Run")
    assert ending(server, run_id)["type"] == "CANCELLED"
    wait_for(lambda: not psutil.pid_exists(worker), "the worker's end")
    assert_cancelled_in_good_order(server, run_id)

    deployment = server.get("/deployments/name/rota-resume/resume")
    resumed = server.post(
        f"/deployments/{deployment['id']}/create_flow_run", parameters={"run_dir": str(tmp_path / "run")}
    )
    assert ending(server, resumed["id"])["type"] == "COMPLETED"
    assert computed_twice(RunDirectory(tmp_path / "run")) == []


@pytest.fixture(scope="module")
def collapsed(server):
    """A finished run in the server's folder, whose rate was far too high."""
    settings = ["workflow=grpo", "runtime.num_episode=5", "runtime.keep_checkpoints=3", TOO_FAST]
    return in_process.run(server.folder / "outputs" / "wild", *settings)


def test_a_run_that_ended_collapsed_is_not_green(page, server, collapsed):
    state = ending(server, start_from_the_form(page, server, [], "rota-resume/resume", run_dir="wild"))
    assert (state["type"], state["name"]) == ("FAILED", "Collapsed")
    assert state["message"] == standing_collapse(collapsed).describe()


def test_a_forks_page_follows_it_and_leads_to_the_comparison_through_a_tunnel(page, server, cluster, collapsed):
    overrides = [f"cluster.address={cluster.address}\nruntime.offload=auto", " "]
    fields = {"run_dir": "wild", "new_dir": "tamed", "episode": 2, "episodes": 9, "on_collapse": "stop"}
    run_id = start_from_the_form(page, server, overrides, "rota-fork/fork", **fields)
    with tunnel(server) as url:
        log_in(page, url, server.password)
        page.route("**/graph-v2", lambda route: route.abort())  # drawing it would take a core from the run
        page.goto(f"{url}/v2/runs/flow-run/{run_id}?tab=Artifacts")
        page.locator("body").evaluate("body => { body.append(body.kept = document.createElement('input')) }")
        page.evaluate("document.body.kept.focus({preventScroll: true})")  # a page that is in use is never reloaded
        page.get_by_text(re.compile("^(Collapsed|Failed|Crashed|Completed)$")).first.wait_for(timeout=240_000)
        state, fork = ending(server, run_id), RunDirectory(collapsed.path.with_name("tamed"))
        assert state["name"] == "Collapsed", state["message"]
        page.get_by_text("Collapsed since episode").wait_for()
        page.get_by_text(f"Episode {len(fork.metrics.read())} of 9").wait_for()
        page.get_by_text(re.compile("flow run (did|has) not")).wait_for(state="detached")
        assert page.evaluate("Boolean(document.body.kept)")
        page.unroute("**/graph-v2")
        page.get_by_role("link", name="Compare with its parent", exact=True).click()
        page.get_by_role("link", name="tamed").first.wait_for()  # with no second login
        assert page.url == f"{url}/runs-viewer/compare?run=wild&run=tamed"
        page.goto("about:blank")
    assert len(fork.metrics.read()) < 9, "it has stopped at the collapse"
    assert state["message"].startswith(standing_collapse(fork).describe())
    assert (fork.settings()["cluster"]["address"], fork.settings()["runtime"]["offload"]) == (cluster.address, "auto")


def test_the_viewer_asks_a_new_browser_for_the_password(page, server, collapsed):
    with page.context.browser.new_context() as stranger:
        tab = stranger.new_page()
        assert tab.goto(f"{server.url}/runs-viewer").status == 401
        tab.get_by_label("Password").fill("rota:guess")
        tab.get_by_role("button", name="Log in").click()
        tab.get_by_text("That is not the password.").wait_for()
        tab.get_by_label("Password").fill(server.password)
        tab.get_by_role("button", name="Log in").click()
        tab.get_by_role("link", name="wild").first.wait_for()


@pytest.fixture
def in_a_flow(server):
    """Calls a function as a flow of this process, and returns its result."""

    def call(work):
        with prefect_api() as api, temporary_settings(api.settings()):
            return flow(name="test", persist_result=False)(work)()

    return call


def test_a_run_learns_of_its_pause_and_its_deletion(server, in_a_flow):
    heard, end = [], "2999-01-01T00:00:00Z"

    def work():
        controls = Controls(on_deletion=lambda: heard.append("deleted"))
        controls.on_pause = lambda: heard.append("paused")
        controls.check()
        assert heard == []
        pause = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_timeout": end}}
        server.post(f"/flow_runs/{flow_run.id}/set_state", state=pause, force=True)
        controls.check()
        assert heard == ["paused"]
        arrange_to_go_on()
        details = server.state(flow_run.id)["state_details"]
        assert (details["pause_timeout"], details["scheduled_time"]) == (None, end), "Prefect fails it at a timeout"
        server.delete(f"/flow_runs/{flow_run.id}")
        controls.check()
        controls.check()
        raise Abort

    with pytest.raises(Abort):
        in_a_flow(work)
    assert heard.count("deleted") == 1


def test_steps_that_the_graph_has_no_room_for_still_run(server, in_a_flow, monkeypatch):
    monkeypatch.setattr(tasks, "MOST_WITH_STEPS", 3)
    monkeypatch.setattr(tasks, "MOST_TASKS", 5)
    done = []

    def work():
        submit = tasks.Tasks().submit

        def episode():
            first = submit("first", lambda: done.append(1), [])
            first.result()
            submit("second", lambda: done.append(2), [first]).result()

        for number in range(1, 5):
            submit(f"episode {number}", episode, []).result()
        return flow_run.id

    run_id = in_a_flow(work)
    assert done == [1, 2] * 4
    titles = ["episode 1", "episode 2 (no room for its steps)", "episode 3 (the last that the graph has room for)"]
    titles += ["first", "second"]
    wait_for(lambda: sorted(task["name"] for task in server.of_run("task_runs", run_id)) == titles, "the tasks", 60)


@pytest.mark.long
def test_a_paused_run_goes_on_and_a_deleted_one_frees_the_queue(page, server, cluster, tmp_path):
    overrides = [f"cluster.address={cluster.address}", "workflow=grpo", "runtime.offload=auto"]
    overrides += harming("reward", "score", tmp_path, "hang")
    directory, marker = RunDirectory(tmp_path / "run"), tmp_path / "reward"
    run_id = start_from_the_form(page, server, overrides, episodes=2000, output_dir=directory.path)
    worker = int(wait_for(lambda: marker.exists() and marker.read_text(), "the second episode"))
    press(page, server, run_id, "Pause", "Pause Flow Run", timeout_s=5)
    wait_for(lambda: not psutil.pid_exists(worker), "the worker's end")
    wait_for(lambda: len(directory.metrics.read()) >= 2, "the run to go on")
    assert server.state(run_id)["type"] == "RUNNING"

    queued = start_from_the_form(page, server, [], "rota-fork/fork", run_dir="run", new_dir=" ")
    driver = psutil.Process(int((directory.path / ".owner").read_text().split()[1]))
    press(page, server, run_id, "Delete", "Delete")
    assert ending(server, queued)["message"].startswith("The field new_dir is empty.")
    assert not running([driver])
    assert computed_twice(directory) == []
    assert "The run was deleted in the UI. Finished work is kept." in (server.folder / "serve.log").read_text()


@pytest.mark.long
def test_a_paused_run_is_resumed_early_or_cancelled(page, server, cluster, tmp_path):
    metrics = RunDirectory(tmp_path).metrics
    run_id = start_from_the_form(
        page, server, [f"cluster.address={cluster.address}"], episodes=2000, output_dir=tmp_path
    )
    for action, confirmation in [("Resume", "Resume"), ("Cancel", "Cancel Flow Run")]:
        before = len(metrics.read())
        wait_for(lambda before=before: len(metrics.read()) > before, "another episode")
        press(page, server, run_id, "Pause", "Pause Flow Run", timeout_s=3600)
        wait_for(lambda: "It goes on at" in (server.state(run_id)["message"] or ""), "the pause")
        press(page, server, run_id, action, confirmation)
    assert ending(server, run_id)["type"] == "CANCELLED"


@pytest.mark.long
def test_a_run_from_the_command_line_ends_collapsed_or_stops_when_it_is_deleted(server, cluster):
    def shown(name):
        return wait_for(lambda: server.post("/flow_runs/filter", flow_runs={"name": {"any_": [name]}}), name)[0]

    outputs, settings = server.folder / "outputs", ["+experiment=tiny", f"cluster.address={cluster.address}"]
    wild = ["runtime.num_episode=8", TOO_FAST, f"runtime.output_dir={outputs}/typed-wild"]
    with rota("grpo", *settings, *wild, log=server.folder / "log") as run:
        run.status()
    assert shown("typed-wild")["state"]["name"] == "Collapsed"
    assert "could not be told" not in run.output
    artifacts = {
        artifact["key"]: artifact["data"] for artifact in server.of_run("artifacts", shown("typed-wild")["id"])
    }
    assert "(/runs-viewer/run?run=typed-wild)" in artifacts["viewer"]
    endless = ["runtime.num_episode=2000", f"runtime.output_dir={outputs}/endless"]
    with rota("grpo", *settings, *endless, log=server.folder / "log") as run:
        run.until_it_says("episode 1/")
        server.delete(f"/flow_runs/{shown('endless')['id']}")
        assert run.status() == 1
    assert "The run was deleted in the UI. Finished work is kept." in run.output
    assert "Traceback" not in run.output


def test_a_bad_value_fails_with_the_command_lines_message(server):
    deployment = server.get("/deployments/name/rota/tiny")
    run = server.post(f"/deployments/{deployment['id']}/create_flow_run", parameters={"episodes": 0})
    state = ending(server, run["id"])
    assert (state["type"], state["message"]) == ("FAILED", "runtime.num_episode is 0; it must be at least 1.")


@pytest.mark.long
def test_runs_are_submitted_and_cancelled_while_one_trains(page, server, tmp_path):
    deployment = server.get("/deployments/name/rota/tiny")
    submit = f"/deployments/{deployment['id']}/create_flow_run"
    metrics = RunDirectory(tmp_path).metrics
    training = server.post(submit, parameters={"episodes": 2000, "output_dir": str(tmp_path)})["id"]
    wait_for(lambda: len(metrics.read()) >= 3, "the third episode")

    queued = [server.post(submit)["id"] for _ in range(20)]  # each is asked once, and any error raises
    queued.append(start_from_the_form(page, server, []))
    for run_id in queued:
        server.post(f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLED"})
    press(page, server, training, "Cancel", "Cancel Flow Run")
    assert ending(server, training)["type"] == "CANCELLED"
    assert_cancelled_in_good_order(server, training)


@pytest.mark.long
def test_sigterm_ends_a_deployments_run_and_its_log_says_how_to_go_on(server, tmp_path):
    deployment = server.get("/deployments/name/rota/tiny")
    parameters = {"episodes": 2000, "output_dir": str(tmp_path), "held_out_data": " builtin:tiny_train "}
    run_id = server.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=parameters)["id"]
    wait_for((tmp_path / "metrics.jsonl").exists, "the first episode")
    driver = psutil.Process(int((tmp_path / ".owner").read_text().split()[1]))
    tree = [driver, *driver.children(recursive=True)]
    driver.terminate()
    wait_for(lambda: not running(tree), "the run's processes to end", 30)
    assert ending(server, run_id)["type"] == "CRASHED"
    assert any(f"python -m flows.resume {tmp_path}" in log["message"] for log in server.of_run("logs", run_id))
    assert RunDirectory(tmp_path).settings()["runtime"]["eval_data_path"] == "builtin:tiny_train"
