"""Prefect's UI in a real browser."""

import json
import logging
import os
import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest

from flows import load_config
from flows.store.directory import RunDirectory
from tests.cluster import faults
from tests.cluster.faults import harming
from tests.rollout.support import CODE
from tests.support.processes import rota, running, wait_for
from tests.support.results import computed_twice
from tests.support.secrets import MARK, files_with_a_secret
from tests.support.service import chat_endpoint

pytestmark = pytest.mark.slow

MARKUP = "**bold** <img src=x onerror=alert(1)> [link](/x) `code`\n# title ![image](/x.png)"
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
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-sandbox", *offline])
        page = browser.new_context(viewport={"width": 1400, "height": 1000}).new_page()
        page.set_default_timeout(90_000)
        page.goto(server.url)
        page.get_by_placeholder("admin:pass").fill(server.password)
        page.get_by_role("button", name="Login").click()
        page.get_by_role("link", name="Deployments").first.wait_for()
        yield page
        browser.close()


def start_from_the_form(page, server, overrides, **fields):
    deployment = server.get("/deployments/name/rota/tiny")
    page.goto(f"{server.url}/v2/deployments/deployment/{deployment['id']}/run")
    for name, value in fields.items():
        page.get_by_label(f"{name} (Optional)").fill(str(value))
    items = page.get_by_role("group").filter(has=page.get_by_role("button", name="Add item"))
    for override in overrides:
        page.get_by_role("button", name="Add item").click()
        items.get_by_role("textbox").last.fill(override)
    with page.expect_response(re.compile("create_flow_run")) as created:
        page.get_by_role("button", name="Submit").click()
    run_id = created.value.json()["id"]
    page.goto("about:blank")  # the graph is drawn in software here, which would take a core from the run
    return run_id


def press(page, server, run_id, action, confirmation):
    page.goto(f"{server.url}/v2/runs/flow-run/{run_id}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()
    with page.expect_response(lambda response: "set_state" in response.url and response.ok):
        page.get_by_role("alertdialog").get_by_role("button", name=confirmation, exact=True).click()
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
    run_id = start_from_the_form(page, server, overrides, episodes=2, data_path=f" {data} ")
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
    directory = RunDirectory(server.folder / "outputs" / f"tiny-{run_id}")
    generations = [step for step in directory.steps.read() if (step["phase"], step["stage"]) == ("train", "generation")]
    assert [step["source"] for step in generations] == ["computed", "computed", "journal", "journal"]
    assert computed_twice(directory) == []

    artifacts = {artifact["key"]: artifact for artifact in server.of_run("artifacts", run_id)}
    assert {"plan", "progress", "reward", "kl", "samples", "time"} <= set(artifacts)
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


@pytest.mark.parametrize(
    ("typed", "kind"),
    [
        (" math ", "function"),
        ("my.rewards:score", "function"),
        ("https://rewards.example/score?v=1", "url"),
        ("random:reward", "path"),
        ("team/reward-model", "path"),
    ],
)
def test_the_forms_reward_replaces_the_experiments(typed, kind):
    from flows.ui.deployed import reward_overrides

    for experiment in ("tiny", "gsm8k"):
        reward = load_config([f"+experiment={experiment}", *reward_overrides(typed)]).models["reward"]
        assert getattr(reward, kind) == (reward.url or reward.function or reward.path) == typed.strip()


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
