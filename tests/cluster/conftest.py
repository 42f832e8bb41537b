"""One Ray cluster of two nodes and one `flows.serve`, shared by all the tests here."""

import os
from pathlib import Path

import httpx
import pytest

from flows import launch
from flows.store.directory import RunDirectory
from stages.ports import free_port
from tests.support.in_process import tiny
from tests.support.processes import SGLANG_PYTHON, rota, wait_for
from tests.support.ray_cluster import RayCluster

os.environ["RAY_AUTH_MODE"] = "disabled"  # for the test clusters, which would otherwise need a token in the user's home


@pytest.fixture(scope="session")
def cluster():
    with RayCluster() as nodes:
        nodes.add_node(cpus=3)
        nodes.add_node(cpus=3)
        yield nodes


class Server:
    def __init__(self, port, folder):
        self.url, self.folder = f"http://127.0.0.1:{port}", folder

    def get(self, path):
        return self._request("GET", path)

    def post(self, path, **body):
        return self._request("POST", path, json=body)

    def _request(self, method, path, **options):
        def answer():
            """Status 503 is how the server tells a client to ask again while SQLite is busy."""
            response = httpx.request(method, f"{self.url}/api{path}", timeout=60, **options)
            return response.status_code != 503 and response

        return wait_for(answer, f"an answer to {path}", 60).raise_for_status().json()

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
    with rota("serve", f"--port={port}", log=folder / "serve.log", cwd=folder) as serve:
        serve.until_it_says("Rota is ready")
        yield Server(port, folder)


@pytest.fixture(scope="session")
def on_cluster(cluster, server):
    """Runs `tiny` through Prefect and Ray, with this process as the driver."""

    def run(folder, *overrides):
        return RunDirectory(launch(tiny(folder, f"cluster.address={cluster.address}", *overrides)))

    return run


@pytest.fixture
def sglang():
    if not Path(SGLANG_PYTHON).exists():
        pytest.skip("there is no SGLang environment: run tests/sglang_env/build.sh")
    return ["models.policy.engine=sglang", f"models.policy.sglang.python={SGLANG_PYTHON}"]
