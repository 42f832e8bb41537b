"""This module joins a Ray cluster, or starts one on loopback. It imports Ray only once Ray's variables are set."""

import logging
import os
import secrets
import select
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from conf.errors import Refusal
from conf.schema import ClusterConfig, Config
from flows.cluster.link import connected, is_stuck, live_nodes, machines, once_disconnected, results, send
from flows.plan.gpus import Gpus, find_gpus
from flows.plan.types import Hardware
from flows.process.environment import LOOPBACK, environment, home_for_ray
from flows.process.errors import RunFailed
from stages.backends.sglang.interpreter import Install, find_installs
from stages.processes.managed import ManagedProcess, kill_tree
from stages.scratch import Scratch

START_ATTEMPTS = 3  # on a loaded machine, Ray gives up on its own agent
START_TIMEOUT_S = 120
LONGEST_TEMP_FOLDER = 16  # Ray's sockets lie 90 characters below it, and a socket's path may have 107
CONNECT_TIMEOUT_S = 10
PROBE_TIMEOUT_S = 360  # a node may import torch for the first time
ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",  # so that the workers' threads reuse freed tensors' memory: see `reuse_freed_memory`
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages for those tensors, where the kernel waits to be asked
}
# glibc's caches of small blocks hold the scraps that aligning a tensor leaves. These keep freed tensors from merging,
# so the heap grows with each step. A GPU's tensors are not in the heap.
WITHOUT_BLOCK_CACHES = ":glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
EMBEDDED = {
    **ALLOCATOR,
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AUTH_MODE": "token",  # loopback is open to every user of the machine
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process
Answer = TypeVar("Answer")
log = logging.getLogger("rota")


def adopt_ray_address(cluster: ClusterConfig) -> None:
    """Join the cluster that `ray job submit` names in RAY_ADDRESS. A URL there is only a dashboard's."""
    address = os.environ.get("RAY_ADDRESS", "")
    if not cluster.address and address not in ("", "local") and "://" not in address:
        log.info("Joining the Ray cluster at RAY_ADDRESS=%s.", address)
        cluster.address = "auto"  # which a resume in another job reads anew


@contextmanager
def embedded_cluster(cpus: int, gpus: int, timeout_s: float = ClusterConfig.answer_timeout_s) -> Iterator[None]:
    with starting_cluster(cpus, gpus, timeout_s) as join:
        join()
        yield


@contextmanager
def starting_cluster(cpus: int, gpus: int, timeout_s: float) -> Iterator[Callable[[], None]]:
    """Start the embedded cluster, and at once yield a function that waits for it and joins it."""
    parent = tempfile.gettempdir()
    scratch = Scratch(parent if len(parent) <= LONGEST_TEMP_FOLDER else "/tmp")
    variables = {**LOOPBACK, **EMBEDDED, "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN}
    if not gpus:
        variables["GLIBC_TUNABLES"] += WITHOUT_BLOCK_CACHES
    with ExitStack() as stack:
        stack.callback(scratch.close)
        new_head = partial(_Head, cpus, gpus, scratch.path, variables)
        heads = [stack.enter_context(closing(new_head()))]

        def address() -> str:
            return (heads.pop() if heads else stack.enter_context(closing(new_head()))).address()

        def join() -> None:
            stack.enter_context(environment(variables))
            import ray  # noqa: F401  (while the head starts)

            on_failure = retry_if_exception_type(RunFailed)
            try:
                found = Retrying(retry=on_failure, stop=stop_after_attempt(START_ATTEMPTS), reraise=True)(address)
            except RunFailed as error:
                raise RunFailed(f"Ray did not start in {START_ATTEMPTS} attempts: {error}") from error
            stack.enter_context(connected(found, timeout_s, _node_ip_address="127.0.0.1"))

        yield join


@contextmanager
def joined_cluster(cluster: ClusterConfig) -> Iterator[Hardware]:
    address, setting = str(cluster.address), "cluster.address"
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        address, setting = os.environ["RAY_ADDRESS"], "RAY_ADDRESS"
    _require_listener(address, setting)
    with ExitStack() as stack:
        try:
            stack.enter_context(connected(address, cluster.answer_timeout_s))
        except Exception as error:
            raise Refusal(f"The Ray cluster at {setting}={address} cannot be joined: {error}") from error
        yield survey(cluster.device)


def survey(device: str) -> Hardware:
    """Return what the joined cluster has now. Its GPUs count where the torch on their node can use them."""
    living = live_nodes()
    nodes, found = [node["Resources"] for node in living], tuple(machines(living))
    lists_gpus = device != "cpu" and any(node.get("GPU") for node in nodes)
    gpus = _on_a_gpu_node(find_gpus, None) if lists_gpus else Gpus()
    if gpus.obstacle and device == "cuda":
        raise Refusal(f"The cluster has GPUs, but torch on their node can use none. {gpus.obstacle}")
    cuda = device == "cuda" or (lists_gpus and not gpus.obstacle)
    slots = tuple(int(node.get("GPU" if cuda else "CPU", 0)) for node in nodes)
    memory = [node.memory or 0 for node, count in zip(found, slots, strict=True) if count]
    slot_bytes, host_bytes = min(gpus.sizes, default=None), min(memory, default=None)
    return Hardware("cuda" if cuda else "cpu", slots, slot_bytes, host_bytes, not gpus.bf16, gpus.obstacle, {}, found)


def with_sglang(found: Hardware, config: Config) -> Hardware:
    """Add to `found` what a node with GPUs has of SGLang, which `engine=auto` depends on."""
    if found.device == "cpu" or not any(found.nodes or ()):
        return found
    # The workers will get the driver's choice of interpreter, so the node is asked with it.
    named = {name: value for name, value in os.environ.items() if name == "ROTA_SGLANG_PYTHON"}

    def installs(config: Config) -> dict[str | None, Install]:
        with environment(named):
            return find_installs(config)

    return replace(found, sglang=_on_a_gpu_node(installs, config))


class _Head:
    """A `_Head` is Ray's head as it starts and runs. All of Ray descends from one `ManagedProcess`."""

    def __init__(self, cpus: int, gpus: int, folder: Path, variables: dict[str, str]) -> None:
        script, self._output = Path(__file__).with_name("head.py"), folder / "head.log"
        reading, writing = os.pipe()
        self._pipe = open(reading)  # noqa: SIM115
        with open(writing, "w"), open(self._output, "wb") as stream:
            command = [sys.executable, "-P", str(script), str(writing), str(cpus), str(gpus), str(folder)]
            env = {**os.environ, **variables, **home_for_ray(folder / "home")}
            self._process = ManagedProcess(command, env, pass_fds=[writing], stdout=stream, stderr=stream)

    def address(self) -> str:
        """Wait for the head's address. A head that gives none is ended."""
        is_up = select.select([self._pipe], [], [], START_TIMEOUT_S)[0]
        if address := is_up and self._pipe.readline().strip():
            return address
        self.close()
        last_words = self._output.read_text(errors="replace")[-2000:]
        raise RunFailed(last_words if is_up else f"it was not up after {START_TIMEOUT_S} s.")

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            _end(self._process)


def _end(head: ManagedProcess) -> None:
    """End Ray. A stuck call would end this process on losing its raylet, so then only the workers go at once."""
    if is_stuck():
        with suppress(psutil.Error):
            for daemon in psutil.Process(head.pid).children():
                with suppress(psutil.Error):
                    for worker in daemon.children():
                        kill_tree(worker)
    once_disconnected(head.kill)


def _require_listener(address: str, setting: str) -> None:
    """Refuse an address at which nothing listens, since Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise Refusal(f"{setting} is '{address}'. Give the head's HOST:PORT or `auto`, and run on a cluster node.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise Refusal(f"No Ray cluster answers at {setting}={address} ({error}). Start one, or unset it.") from error


def _on_a_gpu_node(function: Callable[[Any], Answer], argument: Any) -> Answer:
    """Call a function on one node with GPUs, since Ray only counts them."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node = next(node for node in live_nodes() if node["Resources"].get("GPU"))
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    probe = ray.remote(lambda: function(argument)).options(num_cpus=0, scheduling_strategy=strategy)
    try:
        answer: Answer = results([send(probe)], PROBE_TIMEOUT_S)[0]
    except (ray.exceptions.RayError, TimeoutError) as error:
        host = node["NodeManagerHostname"]
        raise Refusal(f"The node {host} cannot run Rota. Is it installed there?\n{error}") from error
    return answer
