"""The viewer in a real Chromium, at the widths of a desktop and a phone, mounted under a prefix."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import uvicorn
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from flows.view import reading
from flows.view.app import viewer
from flows.view.links import link
from tests.support.browser import chromium
from tests.support.in_process import run
from tests.view.support import HTML, graded

DESKTOP = {"viewport": {"width": 1300, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
PATIENCE_S = 90
expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def serving(folder):
    app = Starlette(routes=[Mount("/under/a-prefix", viewer(folder))])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/under/a-prefix/"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url(runs):
    with serving(runs) as url:
        yield url


@pytest.fixture(scope="module")
def browser(runs):
    with chromium() as browser:
        yield browser


@contextmanager
def tab(browser, device):
    """A tab in which no script may fail, and which may ask for nothing outside the viewer."""
    with browser.new_context(**device) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: "/under/a-prefix/" in request.url or faults.append(request.url))
        yield page
        assert faults == []


@pytest.fixture(scope="module", params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def page(browser, request):
    with tab(browser, request.param) as page:
        yield page


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def drawn(page, title):
    chart = page.locator(f'[id="chart {title}"]')
    chart.scroll_into_view_if_needed()
    return chart


def points(chart):
    return chart.locator(".scatterlayer .trace").first.locator(".point")


def test_from_the_list_of_runs_to_a_comparison_and_on_to_a_token(page, url):
    page.goto(url)
    assert fits(page)
    for name in ("graded", "sweep/<b>fork"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("heading", name="Held-out reward (higher is better)")).to_be_visible()
    legend = drawn(page, "KL to the reference").locator(".legendtext")
    expect(legend).to_have_count(2)
    assert set(legend.all_text_contents()) == {"graded", "sweep/<b>fork"}
    assert fits(page)

    page.get_by_role("link", name="graded", exact=True).click()
    expect(points(drawn(page, "Reward"))).to_have_count(4)
    assert fits(page)
    page.get_by_role("link", name="Samples", exact=True).click()
    page.get_by_label("Search").fill("Mixed")
    page.get_by_label("Order").select_option("lowest")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("mark")).to_have_text(["mixed"] * 8)
    assert fits(page)

    page.locator("article a").first.click()
    token = page.locator(".tokens .trained .shade-4").filter(visible=True).first
    assert token.evaluate("token => getComputedStyle(token).backgroundColor") == "rgb(251, 157, 80)"
    token.click()
    expect(page.locator("#token")).to_contain_text("advantage -")
    assert fits(page)
    page.get_by_role("link", name="This prompt across episodes").click()
    expect(points(drawn(page, "Pass rate"))).to_have_count(2)
    assert fits(page)


def test_a_point_of_a_curve_leads_to_its_episodes_samples(browser, url):
    with tab(browser, DESKTOP) as page:
        page.goto(url + "run?run=graded")
        point = points(drawn(page, "Entropy")).nth(2)
        point.hover(force=True)  # Plotly listens on a layer above the points
        expect(page.locator(".hoverlayer .legend")).to_be_visible()
        point.click(force=True)
        expect(page.locator("article a")).to_have_text([f"Episode 3, sample {row}" for row in range(1, 9)])


def test_a_response_that_holds_html_stays_text(page, url):
    for address, holder in {
        link("samples", run="html", text="<think>"): "article .text:not(.prompt)",
        link("sample", run="html", phase="train", episode=1, row=0): ".tokens",
        link("run", run="sweep/<b>fork"): ".finding .text",
        link("report", run="html"): "td.text",
    }.items():
        page.goto(url + address)
        expect(page.locator(holder).first).to_contain_text(HTML)
        assert (page.locator("body img, body script, think").count(), page.title() == "hacked") == (0, False)
        assert fits(page)


def test_the_report_cuts_no_column(page, url):
    page.goto(url + link("report", run="graded"))
    for cell in page.locator("table.figures th").all():
        box, table = cell.bounding_box(), cell.locator("xpath=ancestor::div[1]").bounding_box()
        assert box["x"] + box["width"] <= table["x"] + table["width"] + 1, cell.inner_text()
    expect(page.get_by_role("columnheader", name="error")).to_be_visible()


def test_a_page_that_was_cut_short_completes_itself(page, url, monkeypatch):
    monkeypatch.setattr(reading, "time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr(reading, "READING_S", 1.5)  # the first attempt has time for one file
    assert "Still reading" in page.goto(url + link("samples", run="graded", text="easy one")).text()
    expect(page.locator("article")).to_have_count(8)
    expect(page.get_by_text("Still reading")).to_have_count(0)


def test_pages_follow_a_live_run_and_keep_what_the_reader_did(browser, tmp_path):
    reached, goes_on = threading.Event(), threading.Event()

    def wait_in_episode_3(schedule, step):
        if (schedule.name, schedule.episode) == ("train", 3):
            reached.set()
            assert goes_on.wait(10 * PATIENCE_S)

    with ExitStack() as stack:
        url, thread = stack.enter_context(serving(tmp_path / "runs")), stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(goes_on.set)
        desktop, phone, listing = (stack.enter_context(tab(browser, device)) for device in (DESKTOP, PHONE, PHONE))
        listing.goto(url)
        desktop.goto(url + "run?run=live")
        expect(desktop.get_by_role("alert")).to_contain_text("There is no run 'live'")
        training = thread.submit(run, tmp_path / "runs" / "live", *graded(tmp_path), before_step=wait_in_episode_3)
        while not reached.wait(0.1):
            assert not training.done(), training.result()

        phone.goto(url + "report?run=live")
        expect(phone.get_by_text("2 of 4 episodes")).to_be_visible()
        assert not (tmp_path / "runs" / "live" / "report.html").exists()
        phone.goto(url + "samples?run=live")
        expect(phone.locator("article")).to_have_count(16)
        being_read = phone.get_by_role("link", name="Episode 1, sample 1")
        being_read.scroll_into_view_if_needed()
        place = being_read.bounding_box()
        expect(desktop.get_by_text("2 of 4 episodes")).to_be_visible()
        expect(points(drawn(desktop, "Reward"))).to_have_count(2)
        desktop.get_by_text("more metrics").click()
        listing.get_by_label("Compare live").check()

        goes_on.set()
        training.result()
        for page in (desktop, phone, listing):
            expect(page.get_by_text("4 episodes, finished")).to_have_count(1)
        expect(points(drawn(desktop, "Reward"))).to_have_count(4)
        assert desktop.locator("#others").evaluate("details => details.open")
        assert listing.get_by_label("Compare live").is_checked()
        assert being_read.bounding_box() == pytest.approx(place, abs=2)
        phone.evaluate("scrollTo(0, 0)")
        expect(phone.locator("article").first).to_contain_text("Episode 4, sample 1")
