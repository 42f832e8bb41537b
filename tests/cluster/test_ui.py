"""Prefect's UI in a real browser."""

import json
import re
import shutil

import psutil
import pytest

from flows.store.directory import RunDirectory
from tests.cluster.faults import harming
from tests.support.processes import wait_for
from tests.support.results import computed_twice

MARKUP = "**bold** <img src=x onerror=alert(1)> [link](/x) `code`\n# title ![image](/x.png)"
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-sandbox", *offline])
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(90_000)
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


def test_a_failed_run_is_retried_from_the_stage_that_failed(page, server, cluster, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text(json.dumps({"prompt": MARKUP}) + "\n")
    overrides = [
        f"cluster.address={cluster.address}",
        "runtime.offload=auto",
        *harming("reward", "score", tmp_path, "raise"),
    ]
    run_id = start_from_the_form(page, server, overrides, episodes=2, data_path=data)
    state = ending(server, run_id)
    assert state["type"] == "FAILED"
    assert "episode 2 / reward, rank 0" in state["message"]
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
    for address in (f"{server.url}/{ui}artifacts/artifact/{artifacts['samples']['id']}" for ui in ("v2/", "")):
        page.goto(address)
        page.locator("td").get_by_text("**bold** <img src=x onerror=alert(1)> [link](/x)").first.wait_for()
        assert page.locator("td :is(img, a, strong, h1)").count() == 0
    page.goto((directory.path / "report.html").as_uri())
    assert MARKUP in page.locator("table.samples").last.text_content()
    assert page.locator("img").count() == 0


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
    assert not any("Traceback" in log["message"] for log in server.of_run("logs", run_id))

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
