"""A server that a rollout cannot reach is waited for. It is never a tool's result, nor a failure of the policy."""

import asyncio
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from threading import Thread

import grpc
import httpx
import psutil
import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from flows.process.errors import RunFailed
from stages.backends.sglang.server import free_port
from stages.rollout.outages import StayedAway
from stages.rollout.user.serve import trouble_of
from tests.rollout.support import (
    CODE,
    MCP_OVER_STDIO,
    called,
    policy,
    results_of,
    roll,
    rolled_out,
    small_run,
    user_code,
)
from tests.support.in_process import resume, run
from tests.support.rounds import trained_samples
from tests.support.service import Server, judge

CLIENTS = ("httpx", "requests", "urllib", "openai")
NO_WAIT = "rollout.outage_wait_s=0"
ADD = called("add", a=1, b=2)


@pytest.fixture(scope="module")
def shared_service():
    with judge() as service, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVICE_URL", service.url)
        yield service


@pytest.fixture
def service(shared_service):
    shared_service.come_back()
    shared_service.answered.clear()
    return shared_service


@pytest.fixture(scope="module")
def search(shared_service):
    with closing(user_code(f"rollout.tools={CODE}/clients.py:search")) as code:
        yield code


def failing_once(status):
    statuses = iter([status])
    return lambda body: next(statuses, None)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("status", [0, 401, 402, 403, 429, 500, 524])
def test_a_tools_call_is_made_again_after_an_outage(search, service, client, status):
    service.trouble = failing_once(status)
    trajectory = roll(search, called("search", query="a", client=client))
    assert (results_of(trajectory), trajectory.tool_calls, trajectory.tool_errors) == (["found"], 1, 0)


@pytest.mark.parametrize("status", [400, 404, 422])
def test_a_request_that_is_wrong_is_the_tools_result(search, service, status):
    service.trouble = failing_once(status)
    assert str(status) in results_of(roll(search, called("search", query="a")))[0]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_address_that_the_policy_chose_is_no_outage(search, client):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/"
        assert roll(search, called("search", query="a", client=client, url=url)).tool_errors == 1


def test_a_call_that_alone_breaks_the_service_is_the_policys(search, service):
    service.trouble = lambda body: 500 if body["response"] == "poison" else None
    roll(search, called("search", query="a"))
    assert "500" in results_of(roll(search, called("search", query="poison")))[0]


@pytest.mark.parametrize("setting", ["environment={}:Remote", "agent={}:agent"])
def test_an_environment_or_an_agent_begins_anew_after_an_outage_and_gives_up_at_the_limit(service, setting):
    with closing(user_code(f"rollout.{setting.format(CODE / 'clients.py')}")) as code:
        service.trouble = failing_once(503)
        trajectory = roll(code)
        assert (trajectory.reward, trajectory.turns, trajectory.error) == (1, 1, "")
        service.away_after(0, status=500)
        code.settings.outage_wait_s = 0.5
        with pytest.raises(StayedAway, match=r"rollout\.outage_wait_s"):
            roll(code)


def test_the_loss_of_the_process_that_forks_costs_no_rollout(search, service):
    def kill_it(body):
        service.come_back()
        processes = psutil.Process(search.runner.fork_server.process.pid)
        for process in [processes, *processes.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        search.runner.fork_server.exit_status(wait_s=30)

    service.trouble = kill_it
    assert results_of(roll(search, called("search", query="a"))) == ["found"]


@pytest.mark.slow
def test_a_run_stops_in_an_outage_with_no_error_shown_to_the_policy_and_resumes(caller, tmp_path, service):
    settings = [*small_run(caller), f"rollout.tools={CODE}/clients.py:add", "runtime.num_episode=1", NO_WAIT]
    service.away_after(2, status=402)
    with pytest.raises(RunFailed, match=r"(?s)the tool `add` had no answer.*402.*resume"):
        run(tmp_path, *settings)
    service.come_back()
    directory = resume(tmp_path)
    messages = [message for sample in trained_samples(directory) for message in sample["rollout_messages"]]
    assert {message["content"] for message in messages if message["role"] == "tool"} == {"3"}
    assert directory.metrics.read()[0]["rollout_failures"] == 0


@pytest.mark.slow
def test_an_mcp_server_that_dies_is_started_again_and_one_that_a_call_kills_fails_that_rollout(tmp_path):
    with closing(user_code(MCP_OVER_STDIO)) as code:
        (tmp_path / "once").touch()
        trajectory = roll(code, called("end", marker=str(tmp_path / "once")))
        assert (results_of(trajectory), trajectory.error) == (["alive"], "")
        trajectory = roll(code, called("end"))
        assert (results_of(trajectory), "MCP server is gone" in trajectory.error) == ([], True)


@contextmanager
def over_http(port):
    with subprocess.Popen([sys.executable, CODE / "mcp_server.py", str(port)]) as server:
        try:
            url = f"http://127.0.0.1:{port}/mcp"
            Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.2))(httpx.head, url, trust_env=False)
            yield url
        finally:
            server.kill()


@pytest.mark.slow
def test_an_mcp_server_over_http_is_waited_for_until_it_is_back():
    port = free_port()
    with over_http(port) as url:
        code = user_code(f"+rollout.mcp_servers.sums.url={url}", NO_WAIT)

    async def while_it_returns():
        rollout = asyncio.create_task(rolled_out(code, policy(ADD)))
        await asyncio.sleep(0.5)
        with over_http(port):
            return await rollout

    with closing(code):
        with pytest.raises(StayedAway, match="the MCP server 'sums'"):
            roll(code, ADD)
        code.settings.outage_wait_s = 120
        assert results_of(asyncio.run(while_it_returns())) == ["served 3"]


@pytest.mark.slow
def test_a_gateways_status_in_the_middle_of_an_mcp_session_is_no_result():
    statuses = [401, None, 429, None, 502, None, 0, None]

    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = statuses.pop(0) if b"tools/call" in body and statuses else None
            if status is not None:
                return status and self.send_error(status)
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            reply = httpx.post(url, content=body, headers=headers, trust_env=False)
            self.send_response(reply.status_code)
            for name in {"content-type", "mcp-session-id"} & set(reply.headers):
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

    with over_http(free_port()) as url, Server(("127.0.0.1", 0), Gateway) as gateway:
        Thread(target=gateway.serve_forever, args=[0.02], daemon=True).start()
        with closing(user_code(f"+rollout.mcp_servers.sums.url=http://127.0.0.1:{gateway.server_port}/mcp")) as code:
            assert results_of(roll(code, ADD * 4)) == ["served 3"] * 4
        gateway.shutdown()
    assert statuses == []


def test_a_frozen_socket_and_a_grpc_server_that_is_away_are_no_results_of_a_tool():
    silent, listening = socket.socketpair()
    listening.settimeout(0.01)
    with silent, listening, pytest.raises(TimeoutError) as timed_out:
        listening.recv(1)
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        channel = grpc.insecure_channel(f"127.0.0.1:{unserved.getsockname()[1]}", [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/search/Find")(b"")
    assert [trouble_of(caught.value).cause for caught in (timed_out, refused)] == ["unclear", "away"]
    assert trouble_of(TimeoutError("the program ran too long")) is None
