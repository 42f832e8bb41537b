"""A Ray cluster of several nodes on loopback, with logical CPUs and GPUs."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from conf.schema import ClusterConfig
from flows.cluster.connect import EMBEDDED, joined_cluster
from flows.process.environment import environment, home_for_ray
from tests.support.processes import wait_for


class Node:
    def __init__(self, cluster, node):
        self._cluster, self._node = cluster, node
        self._raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def hosts(self, pid):
        return self._raylet in psutil.Process(pid).parents()

    def signal(self, number):
        for process in [self._raylet, *self._raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        """As a machine that loses power: the raylet and all its workers at once."""
        with suppress(psutil.NoSuchProcess):
            for process in [self._raylet, *self._raylet.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._node.kill_all_processes(check_alive=False, allow_graceful=False)
        self._cluster.worker_nodes.discard(self._node)


class RayCluster:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self._folder = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)  # short, for Ray's sockets
        self._cluster, self._nodes = Cluster(), []

    @property
    def address(self):
        return self._cluster.address

    @property
    def folder(self):
        return Path(self._folder.name)

    def add_node(self, cpus, gpus=0):
        places = {
            "RAY_TMPDIR": self._folder.name,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        }
        if gpus:  # Ray wants a name for each. The node's GPUs are only counted, and never used
            places["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
        head = {} if self._nodes else {"include_dashboard": False}
        with environment({**EMBEDDED, **places, **home_for_ray(Path(self._folder.name) / "home")}):
            node = self._cluster.add_node(wait=False, num_cpus=cpus, num_gpus=gpus, object_store_memory=10**8, **head)
        self._nodes.append(Node(self._cluster, node))
        return self._nodes[-1]

    def remove(self, nodes):
        """Returns once Ray has missed them, so that the next test finds the cluster's true size."""
        import ray

        for node in nodes:
            node.kill()
        self._nodes = [node for node in self._nodes if node not in nodes]
        with joined_cluster(ClusterConfig(address=self.address)):
            wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == len(self._nodes), "Ray to miss the nodes")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self._nodes):
            node.kill()
        self._folder.cleanup()
