"""A `RankActor` is the Ray actor around a `Worker`: one process on one slot."""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import ray

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for
from flows.cluster.devices import apply_network, claim_gpu, use_device
from flows.process.environment import keep_off_the_proxy, turn_telemetry_off
from stages.engines.base import Meter, RankContext
from stages.engines.settings import EngineSettings
from stages.processes.imports import collector_paused
from stages.processes.local import rotate_log
from stages.scratch import Scratch
from stages.worker.worker import Address, Report, Worker, collective_timeout_s, describe

THREADS = {"transfer": 1, "write": 1, "parallel": 256, "control": 2}  # of each lane beside the one that computes
LARGEST_WORKER_LOG = 32 * 2**20  # bytes


@dataclass(frozen=True)
class SlotConfig:
    """A `SlotConfig` has what a worker needs before its imports. The run directory need not exist yet."""

    config: Config
    device: Literal["cpu", "cuda"]
    rank: int
    device_ids: tuple[str, ...]  # one for each rank of the worker group; empty strings on a CPU
    neighbours: int  # slots on this node, which share its cores
    single_node: bool
    libraries: tuple[str, ...]  # the modules to import ahead, none of which may touch a GPU
    env: dict[str, str] = field(repr=False)  # it holds keys


@dataclass(frozen=True)
class WorkerConfig:
    config: Config
    run_path: Path
    owner: str  # the text of the run directory's `.owner`, which shows that this node sees the same folder
    log_name: str
    uses_torch: bool

    @property
    def log(self) -> Path:
        return self.run_path / "logs" / f"{self.log_name}.log"


@dataclass(frozen=True)
class Identity:
    hostname: str
    address: str
    pid: int
    local_device: int | None
    port: int | None  # of the worker group's rendezvous, on rank 0


class RankActor:
    """Computing has one thread. Offloads, checkpoint writes and questions about its health have their own."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._scratch: Scratch | None = None
        self._local_device: int | None = None

    def set_up(self, slot: SlotConfig) -> Report:
        return _reported(slot.config, self._set_up, slot)

    def configure(self, worker_config: WorkerConfig) -> Report:
        return _reported(worker_config.config, self._configure, worker_config)

    def join(self, rendezvous: Address | None) -> Report:
        return _reported(self._worker_config.config, self._join, rendezvous)

    def perform(self, method: Callable[..., Any], model: str, *args: Any) -> Report:
        assert self._worker
        use_device(self._local_device)
        report = self._worker.perform(method, model, *args)
        if os.fstat(1).st_size > LARGEST_WORKER_LOG:
            rotate_log(self._worker_config.log, LARGEST_WORKER_LOG)
        return report

    @ray.method(concurrency_group="control")
    def stacks(self) -> str:
        """Return the stacks of the threads that are inside a call."""
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        traces = map(traceback.extract_stack, frames)
        busy = [trace for trace in traces if any(entry.filename == __file__ for entry in trace)]
        return "\n".join("".join(traceback.format_list(trace[-12:])) for trace in busy)

    @ray.method(concurrency_group="control")
    def close(self) -> None:
        """End the servers and remove the files that would outlive the process."""
        if self._worker:
            self._worker.close()
        if self._scratch:
            self._scratch.close()

    def _set_up(self, slot: SlotConfig) -> None:
        self._slot = slot
        turn_telemetry_off()
        os.environ.update(slot.env)
        cores = max(1, len(os.sched_getaffinity(0)) // max(slot.neighbours, 1))
        os.environ["OMP_NUM_THREADS"] = slot.env.get("OMP_NUM_THREADS") or str(cores)
        apply_network(slot.config.network, slot.single_node)
        keep_off_the_proxy()
        if slot.device == "cuda":
            self._local_device = claim_gpu(slot.device_ids[slot.rank])
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if slot.libraries:
            os.environ["DS_ACCELERATOR"] = slot.device
        with collector_paused():
            for library in slot.libraries:
                import_module(library)

    def _configure(self, worker_config: WorkerConfig) -> Identity:
        self._worker_config, config = worker_config, worker_config.config
        _require_shared_folder(worker_config)
        _log_to(worker_config.log)
        redactor_for(config).scrub_output()
        sys.path.append(str(worker_config.run_path / "code"))
        self._scratch = Scratch(config.runtime.scratch_dir)
        address, port = ray.util.get_node_ip_address(), None
        if worker_config.uses_torch:
            from stages.distributed.process_group import open_store

            port = open_store(address) if self._slot.rank == 0 else None
        return Identity(socket.gethostname(), address, os.getpid(), self._local_device, port)

    def _join(self, rendezvous: Address | None) -> None:
        assert self._scratch
        config, device, rank = self._worker_config.config, self._slot.device, self._slot.rank
        device_ids, size = self._slot.device_ids, len(self._slot.device_ids)
        if rendezvous:
            import torch

            from stages.distributed.process_group import join_process_group

            if device == "cuda" and not torch.cuda.is_available():
                raise Refusal(
                    f"torch {torch.__version__} on {socket.gethostname()} finds no CUDA device. "
                    "Install a CUDA build, or set cluster.device=cpu."
                )
            use_device(self._local_device)
            join_process_group(*rendezvous, rank, size, device, collective_timeout_s(config))
        rank_context = RankContext(EngineSettings.of(config), self._scratch.path, device, rank, size, device_ids)
        self._worker = Worker(config, rank_context)


def _reported(config: Config, function: Callable[..., Any], *args: Any) -> Report:
    try:
        return Report(function(*args), None, 0.0, Meter(), 0)
    except Exception as error:
        return Report(None, describe(error, config), 0.0, Meter(), 0)


def _require_shared_folder(worker_config: WorkerConfig) -> None:
    folder = worker_config.run_path
    has_marker = folder.is_dir() and ".owner" in os.listdir(folder)
    if not has_marker or (folder / ".owner").read_text() != worker_config.owner:
        raise Refusal(
            f"The node {socket.gethostname()} ({ray.util.get_node_ip_address()}) does not see the run directory "
            f"'{folder}'. Put runtime.output_dir on a file system that all nodes share."
        )


def _log_to(file: Path) -> None:
    """Send this process's output to a file in the run directory, where it outlives the cluster."""
    file.parent.mkdir(exist_ok=True)
    with open(file, "ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)


# Not a decorator, so that Ray sends the class by name. A worker then imports `flows` first, for import_path.py.
RemoteRank = ray.remote(concurrency_groups=THREADS)(RankActor)
