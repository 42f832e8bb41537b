"""`RayWorkerGroups` runs the worker groups of a plan as Ray actors on reserved slots."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import ray

from conf.schema import Config
from flows.cluster.actor import Identity, RemoteRank, SlotConfig, WorkerConfig
from flows.cluster.autoscaler import can_grow, slot_timeout_s
from flows.cluster.calls import Call, Lane, Waiter
from flows.cluster.devices import library_options
from flows.cluster.link import ask, send, tidy
from flows.cluster.pools import SlotLocation, reserve, slot_locations, unplaced
from flows.plan.types import Plan
from flows.process.errors import ClusterLost, RunFailed
from stages.engines.base import ModelSpec
from stages.rewards.service import variables_of

ANSWER_S = 5.0  # for a question that needs no work
HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
HUB_PLACES = ("_HOME", "_CACHE", "_PATH")
PASSED_ON = ("OMP_NUM_THREADS", "ROTA_SGLANG_PYTHON")


class RayWorkerGroups:
    def __init__(self, plan: Plan, config: Config) -> None:
        self.halt = Event()
        self.identities: dict[str, list[Identity]] = {}
        self._plan, self._config = plan, config
        self._run_path: Path | None = None
        self._actors: dict[str, list[Any]] = {}
        self._setting_up: dict[str, list[Call]] = {}
        self._configuring: dict[str, list[Call]] = {}
        placed = plan.placement.worker_groups
        self._variables = {name: worker_variables(config, group.models) for name, group in placed.items()}
        self._can_grow, self._slot_timeout_s = can_grow(config.cluster), slot_timeout_s(config.cluster)
        self._pools = reserve(plan, self._slot_timeout_s, self._can_grow)

    @property
    def locations(self) -> list[SlotLocation]:
        return slot_locations(self._plan, self._pools)

    def launch(self) -> None:
        """Start the actors that are missing, and return while they import their libraries."""
        for pool in self._pools.values():
            if not pool.locate(time.monotonic() + self._slot_timeout_s):
                raise RunFailed(unplaced(pool, self._slot_timeout_s, self._can_grow))
        for worker_group in self._plan.placement.worker_groups:
            if worker_group not in self._actors:
                locations = self._locations(worker_group)
                self._actors[worker_group] = [self._start_actor(worker_group, location) for location in locations]
                self._setting_up[worker_group] = self._call_each(worker_group, "set_up", self._slot_config)

    def start(self, config: Config, run_path: Path) -> None:
        """Give the workers the resolved run's settings and its directory, without waiting for them."""
        self._config, self._run_path = config, run_path
        self._configure()

    def wait_until_ready(self) -> None:
        self._configure()
        waiter = Waiter(self, "starting the workers", self._config.runtime.start_timeout_s, "runtime.start_timeout_s")
        for starting in (self._setting_up, self._configuring):
            waiter.all([call for calls in starting.values() for call in calls])
        self._setting_up.clear()
        joining: list[Call] = []
        for worker_group in list(self._configuring):
            self.identities[worker_group] = [call.future.result().value for call in self._configuring.pop(worker_group)]
            lead = self.identities[worker_group][0]
            rendezvous = (lead.address, lead.port) if lead.port else None
            joining += [
                Call(worker_group, rank, "", send(actor.join, rendezvous))
                for rank, actor in enumerate(self._actors[worker_group])
            ]
        waiter.all(joining)

    def stop(self, worker_groups: Iterable[str]) -> None:
        worker_groups = set(worker_groups)
        actors = [actor for worker_group in worker_groups for actor in self._actors.pop(worker_group, ())]
        with suppress(ClusterLost):
            wait([send(actor.close) for actor in actors], ANSWER_S)
        for actor in actors:
            tidy(ray.kill, actor)
        for worker_group in worker_groups:
            self._setting_up.pop(worker_group, None)
            self._configuring.pop(worker_group, None)

    def close(self) -> None:
        self.halt.set()
        self.stop(list(self._actors))
        for pool in self._pools.values():
            pool.release()

    def submit(
        self, worker_group: str, rank: int, lane: Lane, method: Callable[..., Any], model: str, *args: Any
    ) -> Call:
        perform = self._actors[worker_group][rank].perform
        perform = perform if lane == "compute" else perform.options(concurrency_group=lane)
        return Call(worker_group, rank, model, send(perform, method, model, *args))

    def share(self, value: Any) -> Any:
        return ask(ray.put, value)

    def dead_groups(self) -> set[str]:
        asked = {send(actor.stacks): name for name, actors in list(self._actors.items()) for actor in actors}
        done, _ = wait(asked, ANSWER_S)
        return {asked[answer] for answer in done if answer.exception()}

    def stacks(self, worker_group: str, rank: int) -> str:
        try:
            return str(send(self._actors[worker_group][rank].stacks).result(ANSWER_S))
        except Exception:
            return "  (it does not answer: the process is stopped, gone, or inside a call that holds Python's lock)"

    def host(self, worker_group: str, rank: int) -> str:
        return self.identities[worker_group][rank].address

    def name(self, worker_group: str, rank: int) -> str:
        if worker_group not in self.identities or worker_group in self._configuring:
            return f"rank {rank} of {worker_group}"
        identity = self.identities[worker_group][rank]
        return f"rank {rank} (process {identity.pid} on {identity.hostname})"

    def _locations(self, worker_group: str) -> list[SlotLocation]:
        placed = self._plan.placement.worker_groups[worker_group]
        return [self._pools[placed.pool].locations[slot] for slot in placed.slots or (0,)]

    def _start_actor(self, worker_group: str, location: SlotLocation) -> Any:
        options = library_options(self._config.network)
        strategy = self._pools[self._plan.placement.worker_groups[worker_group].pool].strategy(location.bundle)
        return ask(RemoteRank.options(num_cpus=0, scheduling_strategy=strategy, **options).remote)

    def _configure(self) -> None:
        self.launch()
        for worker_group in self._setting_up.keys() - self._configuring.keys():
            self._configuring[worker_group] = self._call_each(worker_group, "configure", self._worker_config)

    def _call_each(self, worker_group: str, method: str, argument: Callable[[str, int], Any]) -> list[Call]:
        return [
            Call(worker_group, rank, "", send(getattr(actor, method), argument(worker_group, rank)))
            for rank, actor in enumerate(self._actors[worker_group])
        ]

    def _slot_config(self, worker_group: str, rank: int) -> SlotConfig:
        placed, locations = self._plan.placement.worker_groups[worker_group], self._locations(worker_group)
        slots_on = Counter(location.node for location in self.locations)
        device = self._plan.hardware.device if placed.slots else "cpu"
        return SlotConfig(
            config=self._config,
            device=device,
            rank=rank,
            device_ids=tuple(location.gpu for location in locations),
            neighbours=slots_on[locations[rank].node],
            single_node=len(slots_on) <= 1,
            libraries=libraries_of([self._plan.models[model].spec for model in placed.models], device),
            env=self._variables[worker_group],
        )

    def _worker_config(self, worker_group: str, rank: int) -> WorkerConfig:
        assert self._run_path, "the workers have not been given a run"
        placed = self._plan.placement.worker_groups[worker_group]
        return WorkerConfig(
            config=self._config,
            run_path=self._run_path,
            owner=(self._run_path / ".owner").read_text(),
            log_name=f"{placed.pool}.{placed.models[0]}.rank{rank}",
            uses_torch=bool(placed.slots),
        )


def libraries_of(specs: list[ModelSpec], device: str) -> tuple[str, ...]:
    """Return the slow imports that the models' engines will make. DeepSpeed's would already ask a GPU about itself."""
    needed = {
        "torch": any(not spec.is_callable for spec in specs),
        "transformers.modeling_layers": any(spec.on_torch for spec in specs),
        "transformers.modeling_utils": any(spec.on_torch for spec in specs),
        "deepspeed": device == "cpu" and any(spec.trains for spec in specs),
    }
    return tuple(library for library, is_needed in needed.items() if is_needed)


def worker_variables(config: Config, models: Iterable[str]) -> dict[str, str]:
    """Return the driver's variables that the workers of `models` get. A reward's key goes only to its own workers.

    They are sent as a call's argument, since every client of the cluster can read a `runtime_env`.
    """
    named = [name for model in models for name in variables_of(config.models[model])]
    variables = _hub_variables() | {name: os.environ[name] for name in (*PASSED_ON, *named) if name in os.environ}
    if not config.cluster.address:
        return variables | {"HOME": os.path.expanduser("~")}  # Ray's own processes have a scratch one
    from huggingface_hub import get_token

    token = get_token()  # `hf auth login` has stored it on this machine only
    return {"HF_TOKEN": token} | variables if token else variables


def _hub_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(HUB_PREFIXES)}
    for name, value in variables.items():
        if value and name.endswith(HUB_PLACES):  # a worker has another working folder, and may have another home
            variables[name] = os.path.abspath(os.path.expandvars(os.path.expanduser(value)))
    return variables
