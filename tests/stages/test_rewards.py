import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from conf.schema.reward import CallConfig
from stages import Batch
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.processes.failures import diagnose
from stages.rewards.engine import CallableEngine, RewardAlwaysFails
from stages.rewards.functions import load_reward
from stages.rewards.maths import math_reward
from stages.rewards.text import format_reward, length_reward
from tests.stages.helpers import survivors
from tests.support.service import serving

FILE = Path(__file__).with_name("reward_functions.py")
OBEY, NAN = f"{FILE}:obey", np.nan


def engine_for(function=None, url=None, num_cpu=1, **call):
    settings = ModelConfig(function=function, url=url, num_cpu=num_cpu, call=CallConfig(**call))
    config = Config()
    config.runtime.sample_per_episode = 8
    return CallableEngine(
        ModelSpec("reward", settings, "callable", "score"), RankContext(EngineSettings.of(config), Path()), config
    )


@pytest.fixture
def start():
    """Builds an engine in a thread that then ends, as an actor's may."""
    engines = []

    def build(*args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            engines.append(thread.submit(engine_for, *args, **kwargs).result())
        return engines[-1]

    before = set(psutil.Process().children())
    yield build
    for engine in engines:
        engine.close()
    assert set(psutil.Process().children()) <= before


def scores(engine, *responses, **row):
    size = len(responses)
    batch = Batch({"prompt": ["why?"] * size, "response": responses, "row": [{"bonus": 12, **row}] * size})
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(engine.scores, batch).result()


def test_a_function_sees_its_row_and_arguments_and_order_is_kept(start):
    engine = start(OBEY, num_cpu=2, args={"scale": 2})
    assert_array_equal(scores(engine, "1", "2", "3", "4", "6"), [24, 12, 8, 6, 4])
    assert scores(engine).shape == (0,)


def test_an_async_function_is_found_by_its_import_path(start):
    assert_array_equal(scores(start("tests.stages.reward_functions:awaited"), "", ""), [4, 4])


def test_a_right_answer_scores_one_outside_the_main_thread(start):
    """math-verify's time limit raises outside a main thread. Swallowing that would score every answer 0."""
    assert_array_equal(scores(start("math"), r"So \boxed{18}.", "It is 17.", answer="9 + 9\n#### 18"), [1, 0])


def test_a_spinning_function_is_killed_and_its_worker_replaced(start, tmp_path):
    """A function that never returns must neither hang the run nor leave it a process short."""
    engine = start(OBEY, num_cpu=2, timeout_s=1)
    assert_array_equal(scores(engine, "1", "spin", "2", pids=str(tmp_path / "pids")), [12, NAN, 6])
    assert "limit of 1 s" in engine.last_error
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert not survivors([process for process in psutil.process_iter() if process.pid in pids])
    assert len({scores(engine, "pid")[0] for _ in range(4)} - set(pids)) == 2


def test_whatever_is_not_a_finite_number_is_missing(start):
    """None, NaN, infinity, text or a crash must not count as a score, such as 0."""
    engine = start(OBEY)
    assert_array_equal(scores(engine, "none", "nan", "inf", "text", "0", "crash", "3"), [NAN] * 6 + [4])
    assert "status 7" in engine.last_error


def test_a_reward_that_always_raises_stops_the_run_but_one_bad_row_does_not(start):
    """A broken reward must not pass for missing scores for ever, even where each chunk holds one row."""
    engine = start(OBEY)
    for response in ["0", "1"] * 10 + ["0"] * 7:
        assert np.isnan(scores(engine, response)[0]) == (response == "0")
    with pytest.raises(RewardAlwaysFails, match=r"(?s)8 samples.*reward_functions.py.*in obey.*ZeroDivisionError"):
        scores(engine, "0")


def test_a_forked_child_that_raises_shifts_no_reward(start):
    assert_array_equal(scores(start(OBEY), "fork", "1", "2", "3"), [5, 12, 6, 4])


@pytest.mark.parametrize("end", [CallableEngine.close, lambda engine: scores(engine, "crash")])
def test_a_child_in_a_session_of_its_own_ends_with_the_reward(start, tmp_path, end):
    engine = start(OBEY)
    scores(engine, "detach", pids=str(tmp_path / "pid"))
    orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    end(engine)
    assert not survivors([orphan], wait_s=5)


def test_the_processes_end_when_their_owner_is_killed(tmp_path):
    pids = tmp_path / "pids"
    program = f"from {__name__} import *; scores(engine_for(OBEY), 'spin', pids={str(pids)!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        while owner.poll() is None and not (pids.exists() and pids.read_text()):
            time.sleep(0.05)
        tree = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert {int(pid) for pid in pids.read_text().split()} <= {process.pid for process in tree}
    assert not survivors(tree)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (ModelConfig(function="maths"), "Did you mean 'math'"),
        (ModelConfig(function="absent.py:reward"), "Cannot import"),
        (ModelConfig(function=f"{FILE}:obay"), "Did you mean 'obey'"),
        (ModelConfig(function=f"{FILE}:takes_one"), r"function\(prompt, response, row"),
        (ModelConfig(function="length", call=CallConfig(args={"taget": 3})), "taget"),
        (ModelConfig(function="format", call=CallConfig(args={"pattern": "("})), "cannot work with"),
        (ModelConfig(url="127.0.0.1/score"), "http://"),
        (ModelConfig(url="http://127.0.0.1", call=CallConfig(headers_from_env={"Key": "ROTA_UNSET"})), "Export"),
    ],
)
def test_a_wrong_reward_is_refused_before_launch(settings, cause):
    with pytest.raises(Refusal, match=cause):
        load_reward(settings)


@pytest.fixture
def service():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"]})
            tries = sum(request["response"] == body["response"] for request in requests)
            if body["response"] == "hang":
                return release.wait(30)
            status, reply = {
                "bare": (200, 0.5),
                "flaky": (200, {"score": 2}) if tries == 3 else (503, "busy"),
                "down": (503, "busy"),
                "denied": (401, f"{self.headers['Authorization']} is wrong"),
            }[body["response"]]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    release = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}/score", requests
        release.set()
        server.shutdown()


def test_a_service_is_retried_within_bounds_and_its_token_is_never_shown(start, service, monkeypatch):
    url, requests = service
    monkeypatch.setenv("JUDGE_KEY", "Bearer made-up-token")
    engine = start(
        url=url, retries=2, concurrency=1, args={"rubric": "r"}, headers_from_env={"Authorization": "JUDGE_KEY"}
    )
    assert_array_equal(scores(engine, "bare", "flaky", "down", "denied"), [0.5, 2, NAN, NAN])
    assert [request["response"] for request in requests] == ["bare", *["flaky"] * 3, *["down"] * 3, *["denied"] * 3]
    sent = {"prompt": "why?", "response": "bare", "row": {"bonus": 12}, "rubric": "r", "key": "Bearer made-up-token"}
    assert requests[0] == sent
    assert "HTTP 401" in engine.last_error
    assert "made-up-token" not in engine.last_error


@pytest.mark.parametrize("compressed", [False, True])
def test_a_reply_of_300_mb_is_refused_unread(start, compressed):
    def handle(request, body):
        request.send_response(200)
        request.send_header("Content-Encoding", "gzip" if compressed else "identity")
        request.end_headers()
        packer = zlib.compressobj(1, wbits=31)
        with suppress(ConnectionError):
            for piece in [b"1", *[b" " * 2**20] * (300 if body["response"] == "huge" else 1)]:
                request.wfile.write(packer.compress(piece) if compressed else piece)
            request.wfile.write(packer.flush() if compressed else b"")

    with serving(handle) as url:
        engine = start(url=url)
        assert_array_equal(scores(engine, "huge", "small"), [NAN, 1])
    assert "limit of 4 MiB" in engine.last_error
    status = Path(f"/proc/{engine._pool._processes[0]._session.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 250_000


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda port: httpx.get(f"http://127.0.0.1:{port}", trust_env=False), "away"),
        (lambda port: socket.create_connection(("127.0.0.1", port)), "away"),
        (
            lambda port: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}"),
            "away",
        ),
        (lambda port: open(f"/absent/{port}"), "sample"),  # noqa: SIM115
    ],
)
def test_a_refused_connection_is_an_outage_with_any_client(ask, cause):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises((OSError, httpx.HTTPError)) as raised:
            ask(unheard.getsockname()[1])
    assert diagnose(raised.value).cause == cause


def test_a_silent_service_meets_the_deadline(start, service):
    assert_array_equal(scores(start(url=service[0], timeout_s=1), "hang", "bare"), [NAN, 0.5])


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"answer": "2 * 600 = 1200\n#### 1,200"}, "The answer is 1200.", "The answer is 200."),
        ({"answer": "#### -3"}, "5 - 8, in 2 steps\n#### -3", "#### 3"),
        ({"reward_model": {"style": "rule", "ground_truth": r"\frac{1}{2}"}}, r"\boxed{0.5}", r"\boxed{2}"),
        ({"label": 0}, "It is 0", "It is 1"),
        ({"label": 1e-05}, r"\boxed{0.00001}", r"\boxed{5}"),
        ({"ground_truth": ["4", r"2\sqrt{2}"]}, r"\boxed{\sqrt{8}}", r"\boxed{2}"),
        ({"solution": r"Add 1 to get $\boxed{x+1}$ in 2 steps."}, r"\boxed{1+x}", r"\boxed{2}"),
        ({"output": "Six times 7 is 42."}, "#### 42 apples", "I do not know."),
    ],
)
def test_maths_finds_the_answer_in_the_usual_layouts(row, right, wrong):
    assert (math_reward("", right, row), math_reward("", wrong, row)) == (1, 0)


def test_maths_raises_for_a_row_with_no_answer():
    with pytest.raises(KeyError, match="answer_key"):
        math_reward("", "4", {"extra": {"result": 4}})
    assert math_reward("", "4", {"extra": {"result": 4}}, answer_key="extra.result") == 1


def test_format_and_length():
    assert [format_reward("", text, {}) for text in ("<think>a\nb</think> 4", "<think>a</think>", "4")] == [1, 0, 0]
    assert [length_reward("", "x" * size, {}, target=4) for size in (2, 4, 12)] == [-0.5, 0, -2]
    assert [length_reward("", "x" * size, {}, target=4, at_most=True) for size in (2, 12)] == [0, -2]
