"""The hub's client is real. The hub is a server on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from conf.catalog import shipped_configs
from tests.support.planning import grpo

COMMIT = "a" * 40
FILES = {"config.json": json.dumps(shipped_configs()["Qwen/Qwen3-8B"]).encode(), "model.safetensors": b"weights"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, name = self.path.partition("?")[0], self.path.rpartition("/")[2]
        self.server.asked.append(path)
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if "someone/model" not in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        elif "/resolve/" in path:
            body = FILES[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif "/tree/" in path:
            files = [(name, hashlib.sha1(data).hexdigest(), len(data)) for name, data in FILES.items()]
            body = json.dumps(
                [{"type": "file", "path": n, "oid": oid, "size": size} for n, oid, size in files]
            ).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "someone/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def plan_with(hub, home, name):
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    env |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "flows.plan", *grpo(name, "cluster.device=cpu", "plan.format=json")]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr


def test_a_model_that_is_not_cached_has_its_configuration_fetched_and_no_weights(hub, tmp_path):
    plan, _ = plan_with(hub, tmp_path, "someone/model")
    assert plan["models"]["policy"]["estimate"]["parameters"] == 8_190_735_360
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_the_plan_says_why_the_hub_did_not_give_a_model(hub, tmp_path):
    plan, said = plan_with(hub, tmp_path, "someone/else")
    assert (plan["fits"], plan["seconds_per_episode"]) == (None, None)
    assert all(words in said for words in ("models.policy", "'someone/else'", "RepositoryNotFoundError", "HF_TOKEN"))
