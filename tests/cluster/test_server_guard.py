"""Whom Rota's Prefect servers answer, and who gets the password. tests/cluster/test_ui.py tries a real browser."""

import socket
import stat
from pathlib import Path

import httpx
import pytest
from prefect.settings import temporary_settings
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.testclient import TestClient

from flows.process.guards import OwnPagesOnly, PasswordRequired, keep_password
from flows.ui.api import announced, configured_api, configured_password, password_file, prefect_api

LOOPBACK, EVERYWHERE, PROXIED = ["127.0.0.1"], ["0.0.0.0"], ["127.0.0.1", "rota.example"]


@pytest.mark.parametrize(
    ("names", "host", "origin", "status"),
    [
        (LOOPBACK, "127.0.0.1:4200", None, 200),
        (LOOPBACK, "localhost:9999", "http://localhost:9999", 200),  # through a tunnel
        (LOOPBACK, "[::1]:9999", "http://[::1]:9999", 200),
        (LOOPBACK, "127.0.0.1:4200", "http://127.0.0.1:8000", 403),
        (LOOPBACK, "127.0.0.1:4200", "http://127.0.0.1", 403),
        (LOOPBACK, "127.0.0.1:4200", "null", 403),
        (LOOPBACK, "127.0.0.1:4200", "", 403),
        (LOOPBACK, "rebound.example:4200", "http://rebound.example:4200", 403),
        (LOOPBACK, "127.0.0.1.rebound.example", None, 403),
        (LOOPBACK, "192.0.2.7:4200", None, 403),
        (LOOPBACK, "[", None, 403),
        (EVERYWHERE, "192.0.2.7:4200", "http://192.0.2.7:4200", 200),
        (EVERYWHERE, f"{socket.gethostname()}:4200", None, 200),
        (EVERYWHERE, "rebound.example:4200", None, 403),
        (PROXIED, "rota.example", "https://rota.example", 200),
        (PROXIED, "127.0.0.1:4200", "https://rota.example", 200),  # the proxy has rewritten Host
        (PROXIED, "rota.example", "https://rota.example:8000", 403),
    ],
)
def test_only_the_servers_own_names_and_pages_are_answered(names, host, origin, status):
    """The requests stay in this process."""
    client = TestClient(OwnPagesOnly(PlainTextResponse("Hello"), names[0], names[1:]))
    headers = {"Host": host} if origin is None else {"Host": host, "Origin": origin}
    assert client.get("/", headers=headers).status_code == status


def test_an_answer_forbids_foreign_frames():
    client = TestClient(OwnPagesOnly(PlainTextResponse("Hello"), "127.0.0.1"), base_url="http://127.0.0.1")
    assert client.get("/").headers["Content-Security-Policy"] == "frame-ancestors 'self'"


def test_the_password_buys_a_cookie_that_opens_only_its_own_pages():
    def mounted():
        pages = PasswordRequired(PlainTextResponse("Hello"), "rota:right")
        return TestClient(Router([Mount("/pages", pages)]), base_url="http://127.0.0.1:4200")

    client = mounted()
    for login in (None, ("rota", "wrong"), ("rota", "rïght")):
        refused = client.get("/pages/a", auth=login)
        assert (refused.status_code, "Hello" in refused.text, len(client.cookies)) == (401, False, 0)
    cookie = client.get("/pages/a", auth=("rota", "right")).headers["Set-Cookie"]
    assert cookie.endswith("; Path=/pages; HttpOnly; SameSite=Lax")
    assert client.get("/pages/b").text == "Hello"
    assert mounted().get("/pages/b", headers={"Cookie": cookie.partition(";")[0]}).status_code == 401


@pytest.fixture
def home(tmp_path):
    with temporary_settings({"home": tmp_path / "prefect"}):
        yield


def test_the_password_lasts_unless_others_could_read_it(home):
    first = keep_password(password_file())
    assert keep_password(password_file()) == first
    password_file().chmod(0o644)
    assert keep_password(password_file()) != first
    assert stat.S_IMODE(password_file().stat().st_mode) == 0o600


@pytest.mark.parametrize("setting", ["server.api.auth_string", "api.auth_string"])
def test_prefects_own_password_wins(home, setting):
    keep_password(password_file())
    with temporary_settings({setting: "me:mine"}):
        assert configured_password() == "me:mine"


def test_the_password_goes_only_to_the_server_that_it_was_made_for(home):
    def password_for(url):
        with temporary_settings({"api.url": url}):
            return configured_api().password

    password = keep_password(password_file())
    with announced("http://127.0.0.1:4200/api", Path("/runs")):
        assert password_for("http://localhost:4200/api/") == password
        assert password_for("http://127.0.0.1:4201/api") is None
    assert password_for("http://127.0.0.1:4200/api") is None, "once it has ended, the port may be anyone's"


@pytest.mark.slow
def test_flows_serve_wants_its_password_and_its_own_name(server):
    def status(**options):
        return httpx.post(f"{server.url}/api/deployments/filter", **options).status_code

    login = tuple(server.password.split(":"))
    assert [status(auth=login), status(), status(auth=("rota", "guess"))] == [200, 401, 401]
    assert status(auth=login, headers={"Host": "rebound.example"}) == 403
    assert status(auth=login, headers={"Origin": "http://127.0.0.1:1"}) == 403
    viewer = f"{server.url}/runs-viewer/"
    assert [httpx.get(viewer, auth=one).status_code for one in (login, None)] == [200, 401]
    assert httpx.get(viewer, auth=login, headers={"Host": "rebound.example"}).status_code == 403
    with prefect_api() as found:
        assert (found.url, found.password, found.own) == (f"{server.url}/api", server.password, None)
    said = (server.folder / "serve.log").read_text()
    assert f"cat {password_file()}" in said
    assert login[1] not in said
