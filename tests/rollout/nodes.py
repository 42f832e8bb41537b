"""A cluster without Ray. Each node's real `Host` runs in this process, and its calls can fail or hang."""

import asyncio
import pickle
import sys
from unittest.mock import patch

import psutil

from flows.process.environment import environment
from stages.processes.host import Host
from stages.processes.remote import Node


class Link:
    def __init__(self, cluster, name):
        self._cluster, self._name, self._host, self._is_dead = cluster, name, Host(), False

    async def call(self, method, *arguments):
        arguments = pickle.loads(pickle.dumps(arguments))
        await self._get_through()
        if method == "start":
            variables = {"RAY_NODE_OF_THE_TEST": self._name, **self._cluster.variables.get(self._name, {})}
            with environment(variables), patch.object(sys, "path", list(sys.path)):
                return await self._host.start(*arguments)
        result = await getattr(self._host, method)(*arguments)
        await self._get_through()
        return result

    async def kill(self):
        if not self._is_dead and hasattr(self._host, "_runner"):
            self._is_dead = True
            await self._host.stop()

    async def _get_through(self):
        self._cluster.at_each_call()
        while self._name in self._cluster.frozen:
            await asyncio.sleep(0.01)
        if self._is_dead or self._name in self._cluster.failing:
            raise OSError("its worker is gone")


class FakeCluster:
    def __init__(self, *names, own_cores=1):
        self.names, self.frozen, self.failing, self.variables = list(names), set(), set(), {}
        self._own = Node("", "driver", own_cores, None)

    def at_each_call(self):
        pass

    async def nodes(self):
        return [self._own, *(Node(name, name, 1, None, frozenset({f"has_{name}"})) for name in self.names)]

    async def new_host(self, node):
        return Link(self, node.name)


def noted(folder, kind):
    """The nodes on which `on_nodes.py` has noted this kind of call."""
    return {file.name.split(".")[1] for file in folder.glob(f"{kind}.*")}


def have_ended(numbers):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, numbers))


def pids(folder, kind):
    return [int(file.suffix[1:]) for file in folder.glob(f"{kind}.*")]
