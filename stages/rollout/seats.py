"""Each rollout takes a `Seat` on one node, and waits for it while all nodes are full.

A paused rollout keeps its processes but counts as running no longer, so nothing ever waits for one.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from threading import Lock

from stages.processes.remote import Node, RemoteRunner
from stages.processes.session import Runner
from stages.rollout.room import Room

POLL_S = 0.005


@dataclass(frozen=True)
class Place:
    """A `Place` is a node on which one task's code has loaded."""

    node: Node
    runner: Runner
    room: Room

    @property
    def loss(self) -> str:
        return self.runner.loss if isinstance(self.runner, RemoteRunner) else ""

    async def is_lost_by_now(self) -> bool:
        return isinstance(self.runner, RemoteRunner) and await self.runner.is_lost_by_now()


@dataclass
class Load:
    """`Load` is the share of each node's room that is taken, by all tasks and steps of a run together."""

    spare_bytes: Callable[[Node], float | None] = lambda node: node.memory  # what the run's models leave of a node
    running: dict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    held: dict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))
    lock: Lock = field(default_factory=Lock)  # an evaluation may run beside a rollout, in another thread

    def can_run(self, place: Place) -> bool:
        return self.running[place.node.id] + Fraction(1, place.room.running) <= 1

    def can_hold(self, place: Place) -> bool:
        return self.held[place.node.id] + Fraction(1, place.room.held) <= 1


class Places:
    """`Places` lists where one task's rollouts can run now. A `Spread` changes the list from its own thread."""

    def __init__(self, own: Place, load: Load) -> None:
        self.load, self.by_node = load, {own.node.id: own}
        self.is_settled = True  # False until each node that the run began with has loaded the code, or is gone
        self.failure: Exception | None = None  # which stops the run

    @property
    def living(self) -> list[Place]:
        return [place for place in list(self.by_node.values()) if not place.loss]

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure


class Seat:
    def __init__(self, places: Places, queue: asyncio.Lock) -> None:
        self._places, self._load, self._queue = places, places.load, queue
        self._place: Place | None = None
        self._is_running = self._is_paused = False

    async def take(self) -> Place | None:
        """Wait for room on a node, and return that node. Return None if no node is left."""
        async with self._queue:
            while True:
                self._places.raise_if_failed()
                living = self._places.living
                if self._places.is_settled and (not living or self._sit(living)):
                    return self._place
                await asyncio.sleep(POLL_S)

    def pause(self) -> None:
        with self._load.lock:
            self._is_paused = True
            self._count_as_running(False)

    async def resume(self) -> None:
        """Wait until the rollout's own node has room for it again."""
        self._is_paused = False
        async with self._queue:
            while not self._go_on():
                await asyncio.sleep(POLL_S)

    def leave(self) -> None:
        with self._load.lock:
            self._count_as_running(False)
            if self._place:
                self._load.held[self._place.node.id] -= Fraction(1, self._place.room.held)
            self._place = None

    def _sit(self, living: list[Place]) -> bool:
        with self._load.lock:
            # If paused rollouts fill every node, as after a loss, none of them would leave before this one has run.
            candidates = [place for place in living if self._load.can_hold(place)] or living
            free = [place for place in candidates if self._load.can_run(place)]
            if not free:
                return False
            self._place = min(free, key=self._crowding)
            self._load.held[self._place.node.id] += Fraction(1, self._place.room.held)
            self._count_as_running(not self._is_paused)
            return True

    def _crowding(self, place: Place) -> Fraction:
        """Return the rollouts for each core that the node would have with this one."""
        return (self._load.held[place.node.id] * place.room.held + 1) / (place.node.cores or 1)

    def _go_on(self) -> bool:
        with self._load.lock:
            if self._place and not self._place.loss and not self._is_running:
                if not self._load.can_run(self._place):
                    return False
                self._count_as_running(True)
            return True

    def _count_as_running(self, is_running: bool) -> None:
        if self._place and is_running != self._is_running:
            self._load.running[self._place.node.id] += Fraction(1 if is_running else -1, self._place.room.running)
            self._is_running = is_running
