"""The teams of a plan, as Ray actors on reserved slots."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import ray

from conf.schema import Config
from flows.cluster.actor import Briefing, Identity, RemoteRank
from flows.cluster.autoscaler import can_grow, slot_timeout_s
from flows.cluster.calls import Call, Lane, Waiter
from flows.cluster.devices import library_options
from flows.cluster.link import ask, send, tidy
from flows.cluster.pools import Seat, alive_nodes, reserve, slot_seats, unplaced
from flows.errors import ClusterLost, RunFailed
from flows.plan.types import Plan

ANSWER_S = 5.0  # for a question that needs no work
HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_TOKEN")
PASSED_ON = ("OMP_NUM_THREADS", "ROTA_SGLANG_PYTHON", *HUB_VARIABLES)  # from the driver's environment


class RayCrew:
    def __init__(self, plan: Plan, config: Config, run_path: Path) -> None:
        self.halt = Event()
        self.identities: dict[str, list[Identity]] = {}
        self._plan, self._config, self._run_path = plan, config, run_path
        self._actors: dict[str, list[Any]] = {}
        self._settling: dict[str, list[Call]] = {}
        self._hub_login = _hub_login() if config.cluster.address else {}
        self._can_grow, self._slot_timeout_s = can_grow(config.cluster), slot_timeout_s(config.cluster)
        self._pools = reserve(plan, self._slot_timeout_s, self._can_grow)

    @property
    def seats(self) -> list[Seat]:
        return slot_seats(self._plan, self._pools)

    def recruit(self) -> None:
        """Starts the actors that are missing, and returns while they import their libraries."""
        for pool in self._pools.values():
            if not pool.locate(time.monotonic() + self._slot_timeout_s, alive_nodes()):
                raise RunFailed(unplaced(pool, self._slot_timeout_s, self._can_grow))
        for team in self._plan.placement.teams:
            if team not in self._actors:
                self._actors[team] = [self._start_actor(team, seat) for seat in self._seats(team)]
                self._settling[team] = [
                    Call(team, rank, "", send(actor.settle, self._briefing(team, rank)))
                    for rank, actor in enumerate(self._actors[team])
                ]

    def assemble(self) -> None:
        self.recruit()
        waiter = Waiter(self, "starting the workers", self._config.runtime.start_timeout_s, "runtime.start_timeout_s")
        waiter.all([call for calls in self._settling.values() for call in calls])
        joining = []
        for team in list(self._settling):
            lead, *_ = self.identities[team] = [call.future.result().value for call in self._settling.pop(team)]
            rendezvous = (lead.address, lead.port) if lead.port else None
            joining += [
                Call(team, rank, "", send(actor.join, rendezvous)) for rank, actor in enumerate(self._actors[team])
            ]
        waiter.all(joining)

    def dismiss(self, teams: Iterable[str]) -> None:
        teams = set(teams)
        actors = [actor for team in teams for actor in self._actors.pop(team, ())]
        with suppress(ClusterLost):
            wait([send(actor.close) for actor in actors], ANSWER_S)
        for actor in actors:
            tidy(ray.kill, actor)
        for team in teams:
            self._settling.pop(team, None)

    def close(self) -> None:
        self.halt.set()
        self.dismiss(list(self._actors))
        for pool in self._pools.values():
            pool.release()

    def submit(self, team: str, rank: int, lane: Lane, action: str, model: str, *args: Any) -> Call:
        method = self._actors[team][rank].perform
        method = method if lane == "compute" else method.options(concurrency_group=lane)
        return Call(team, rank, model, send(method, action, model, *args))

    def share(self, value: Any) -> Any:
        return ask(ray.put, value)

    def dead_teams(self) -> set[str]:
        asked = {send(actor.stacks): team for team, actors in list(self._actors.items()) for actor in actors}
        done, _ = wait(asked, ANSWER_S)
        return {asked[answer] for answer in done if answer.exception()}

    def stacks(self, team: str, rank: int) -> str:
        try:
            return str(send(self._actors[team][rank].stacks).result(ANSWER_S))
        except Exception:
            return "  (it does not answer: the process is stopped, gone, or inside a call that holds Python's lock)"

    def host(self, team: str, rank: int) -> str:
        return self.identities[team][rank].address

    def name(self, team: str, rank: int) -> str:
        if team not in self.identities or team in self._settling:
            return f"rank {rank} of {team}"
        identity = self.identities[team][rank]
        return f"rank {rank} (process {identity.pid} on {identity.hostname})"

    def _seats(self, team: str) -> list[Seat]:
        placed = self._plan.placement.teams[team]
        return [self._pools[placed.pool].seats[slot] for slot in placed.slots or (0,)]

    def _start_actor(self, team: str, seat: Seat) -> Any:
        options = library_options(self._config.network)
        strategy = self._pools[self._plan.placement.teams[team].pool].strategy(seat.bundle)
        return ask(RemoteRank.options(num_cpus=0, scheduling_strategy=strategy, **options).remote)

    def _briefing(self, team: str, rank: int) -> Briefing:
        placed, seats = self._plan.placement.teams[team], self._seats(team)
        slots_on = Counter(seat.node for seat in self.seats)
        headers = [
            name for model in placed.models for name in self._config.models[model].call.headers_from_env.values()
        ]
        env = {name: os.environ[name] for name in (*PASSED_ON, *headers) if name in os.environ}
        if not self._config.cluster.address:
            env["HOME"] = os.path.expanduser("~")  # Ray's own processes have a scratch one
        return Briefing(
            config=self._config,
            run_path=self._run_path,
            owner=(self._run_path / ".owner").read_text(),
            log_name=f"{placed.pool}.{placed.models[0]}.rank{rank}",
            device=self._plan.hardware.device if placed.slots else "cpu",
            rank=rank,
            device_ids=tuple(seat.gpu for seat in seats),
            neighbours=slots_on[seats[rank].node],
            single_node=len(slots_on) <= 1,
            uses_torch=bool(placed.slots),
            env=self._hub_login | env,
        )


def _hub_login() -> dict[str, str]:
    """The token that `hf auth login` stored here. It travels as a call's argument: Ray would log a `runtime_env`."""
    from huggingface_hub import get_token

    return {"HF_TOKEN": token} if (token := get_token()) else {}
