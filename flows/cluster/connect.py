"""Joins a Ray cluster, or starts an embedded one on loopback. Ray is imported only once its switches are set."""

import logging
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from conf.errors import Refusal
from conf.schema import ClusterConfig
from flows.cluster.scratch import Scratch
from flows.errors import RunFailed
from flows.plan.types import Hardware
from flows.quiet import LOOPBACK, environment, home_for_ray

START_ATTEMPTS = 3  # on a loaded machine, Ray gives up on its own agent
LONGEST_TEMP_FOLDER = 16  # Ray's sockets lie 90 characters below it, and a socket's path may have 107
CONNECT_TIMEOUT_S = 10
OBJECT_STORE_BYTES = 2**30  # batches of token ids are small, and Ray spills what does not fit
EMBEDDED = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "MALLOC_ARENA_MAX": "1",  # so that the workers' threads reuse freed tensors' memory: see `reuse_freed_memory`
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages for those tensors, where the kernel waits to be asked
    "RAY_AUTH_MODE": "token",  # loopback is open to every user of the machine
}
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process


@contextmanager
def embedded_cluster(cpus: int, gpus: int) -> Iterator[None]:
    parent = tempfile.gettempdir()
    scratch = Scratch(parent if len(parent) <= LONGEST_TEMP_FOLDER else "/tmp")
    with ExitStack() as stack:
        stack.callback(scratch.close)
        stack.enter_context(environment({**LOOPBACK, **EMBEDDED, "RAY_AUTH_TOKEN": _TOKEN}))
        import ray

        started: list[psutil.Process] = []
        stack.callback(_shut_down, started)
        for attempt in range(1, START_ATTEMPTS + 1):
            before = psutil.Process().children()
            try:
                with environment(home_for_ray(scratch.path / "home")):
                    _init(
                        "local",
                        num_cpus=cpus,
                        num_gpus=gpus,
                        include_dashboard=False,
                        object_store_memory=OBJECT_STORE_BYTES,
                        _node_ip_address="127.0.0.1",
                        _temp_dir=str(scratch.path),
                    )
                break
            except Exception as error:
                ray.shutdown()
                if attempt == START_ATTEMPTS:
                    raise RunFailed(f"Ray did not start in {attempt} attempts: {error}") from error
            finally:
                started += [child for child in psutil.Process().children() if child not in before]
        with _swept_up_if_killed(_with_descendants(started), scratch.path):
            yield


@contextmanager
def joined_cluster(cluster: ClusterConfig) -> Iterator[Hardware]:
    address = str(cluster.address)
    _require_listener(address)
    import ray

    try:
        _init(address)
    except Exception as error:
        ray.shutdown()
        raise Refusal(f"The Ray cluster at cluster.address={address} cannot be joined: {error}") from error
    try:
        yield _survey(cluster.device)
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise Refusal(
            f"cluster.address is '{address}'. Give the head's HOST:PORT or `auto`, and run on a cluster node."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise Refusal(
            f"No Ray cluster answers at cluster.address={address} ({error}). Start one, or unset it."
        ) from error


def _init(address: str, **options: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if threading.current_thread() is threading.main_thread():  # Ray has put in a handler of its own
            signal.signal(signal.SIGTERM, handler)


def _survey(device: str) -> Hardware:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cuda = device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes))
    slots = tuple(int(node.get("GPU" if cuda else "CPU", 0)) for node in nodes)
    memory = [
        node.get("memory", 0) + node.get("object_store_memory", 0) for node, n in zip(nodes, slots, strict=True) if n
    ]
    return Hardware(
        "cuda" if cuda else "cpu", slots, _gpu_bytes() if cuda and any(slots) else None, min(memory, default=None)
    )


def _gpu_bytes() -> float | None:
    """Asks one node with GPUs. Ray counts them, but does not know their size."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from flows.plan.hardware import gpu_memory

    node = next(node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    probe = ray.remote(lambda: gpu_memory(visible=None)).options(
        num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    )
    try:
        return min(ray.get(probe.remote(), timeout=60), default=None)
    except ray.exceptions.RayError as error:
        raise Refusal(
            f"The node {node['NodeManagerHostname']} cannot run Rota. Is it installed there?\n{error}"
        ) from error


def _shut_down(started: list[psutil.Process]) -> None:
    """`ray.shutdown` returns while workers and agents are still on their way out."""
    import ray

    tree = _with_descendants(started)
    ray.shutdown()
    for process in tree:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([process for process in tree if _is_running(process)], timeout=1)


@contextmanager
def _swept_up_if_killed(processes: list[psutil.Process], folder: Path) -> Iterator[None]:
    """Ray's agents outlive a killed driver by minutes. A shell ends them when the driver's pipe closes."""
    command = [
        "/bin/sh",
        "-c",
        'read _; kill -KILL "$@"; rm -rf "$0"',
        str(folder),
        *(str(member.pid) for member in processes),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    tree = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            tree += process.children(recursive=True)
    return tree


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
