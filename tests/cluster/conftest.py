"""One Ray cluster of two nodes and one `flows.serve`, shared by all the tests here."""

import os
from pathlib import Path

import httpx
import pytest

from flows import launch
from flows.store.directory import RunDirectory
from stages.backends.sglang.server import free_port
from tests.support.in_process import tiny
from tests.support.processes import SGLANG_PYTHON, rota
from tests.support.ray_cluster import RayCluster
from tests.support.secrets import PLANTED


@pytest.fixture(scope="session")
def cluster():
    with RayCluster() as nodes:
        nodes.add_node(cpus=3)
        nodes.add_node(cpus=3)
        yield nodes


class Server:
    def __init__(self, port, folder):
        self.url, self.folder = f"http://127.0.0.1:{port}", folder
        self.password = (Path(os.environ["PREFECT_HOME"]) / "rota-serve-password").read_text().strip()

    def get(self, path):
        return self._request("GET", path)

    def post(self, path, **body):
        return self._request("POST", path, json=body)

    def delete(self, path):
        self._request("DELETE", path)

    def _request(self, method, path, **options):
        options |= {"auth": tuple(self.password.split(":")), "timeout": 60}
        reply = httpx.request(method, f"{self.url}/api{path}", **options).raise_for_status()
        return reply.json() if reply.content else None

    def of_run(self, things, run_id):
        found = []
        only = (
            {"logs": {"flow_run_id": {"any_": [run_id]}}}
            if things == "logs"
            else {"flow_runs": {"id": {"any_": [run_id]}}}
        )
        while page := self.post(f"/{things}/filter", **only, offset=len(found)):
            found += page
        return found

    def state(self, run_id):
        return self.get(f"/flow_runs/{run_id}")["state"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("serve"), free_port()
    with rota("serve", f"--port={port}", log=folder / "serve.log", cwd=folder, env=PLANTED) as serve:
        serve.until_it_says("Rota is ready")
        yield Server(port, folder)


@pytest.fixture(scope="session")
def on_cluster(cluster, server):
    """Runs `tiny` through Prefect and Ray, with this process as the driver."""

    def run(folder, *overrides):
        return RunDirectory(launch(tiny(folder, f"cluster.address={cluster.address}", *overrides)))

    return run


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The variables of a machine on which nothing was set up: no switches, no server, and an empty home."""
    home = tmp_path_factory.mktemp("home")
    switches = [name for name in os.environ if name.startswith(("RAY_", "PREFECT_", "GLOO_", "SGLANG_", "NCCL_"))]
    return home, {"env": {"HOME": str(home), **dict.fromkeys(switches)}}


@pytest.fixture
def sglang():
    if not Path(SGLANG_PYTHON).exists():
        pytest.skip("there is no SGLang environment: run tests/sglang_env/build.sh")
    return ["models.policy.engine=sglang", f"models.policy.sglang.python={SGLANG_PYTHON}"]
