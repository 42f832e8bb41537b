"""The `Sequencer` decides what is resident when, and puts onload and offload steps between the pieces of work."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from conf.schema import Config
from flows.plan.compiler.work import Work, sync_work
from flows.plan.estimates.memory import Memory
from flows.plan.steps import RunStep, TransferKind, TransferStep
from flows.plan.types import Holding, Slot

Sequenced = list[Work]  # work and transfers, in one order that is safe


def sequence_phases(
    works: dict[str, list[Work]], memory: Memory, config: Config, round_stages: int
) -> tuple[dict[str, Sequenced], frozenset[Holding], int]:
    """Return each phase's sequence, what is resident between phases, and how many steps a round has.

    Between phases, whatever an episode leaves behind stays resident. If the first `round_stages` are a round, which may
    be repeated, it is whatever a round leaves.
    """
    episode = works["train"] or works["eval"]
    trial = Sequencer(memory, config, episode, frozenset())
    trial.perform(works["start"] + episode + episode + episode[:round_stages])
    trial.sync_discarded()
    at_rest = frozenset(trial.resident)
    sequences, round_steps = {}, 0
    for phase, work in works.items():
        sequencer = Sequencer(memory, config, episode, frozenset() if phase == "start" else at_rest)
        if phase == "train" and round_stages:
            sequencer.perform(work[:round_stages])
            sequencer.return_to(at_rest)
            work, round_steps = work[round_stages:], len(sequencer.sequence)
        sequencer.perform(work)
        sequencer.return_to(at_rest)
        sequences[phase] = sequencer.sequence
    return sequences, at_rest, round_steps


class Sequencer:
    def __init__(self, memory: Memory, config: Config, episode: list[Work], resident: frozenset[Holding]) -> None:
        self.memory, self.config, self.episode = memory, config, episode
        self.models = memory.placement.models
        self.resident = set(resident)
        self.sequence: Sequenced = []
        self.ids: Counter[str] = Counter()
        self.discardable: set[Holding] = {
            (name, "weights") for name, placed in self.models.items() if placed.spec.discards_weights
        }

    def perform(self, works: list[Work]) -> None:
        for index, work in enumerate(works):
            self._do(work, works[index + 1 :])

    def sync_discarded(self) -> None:
        for model, _ in sorted(self.discardable - self.resident):
            self._do(sync_work(self.models[model], self.memory.placement, self.config), [])

    def return_to(self, wanted: frozenset[Holding]) -> None:
        if self.discardable & wanted:
            self.sync_discarded()
        self._move("offload", self.resident - wanted)
        self._move("onload", wanted - self.resident)

    def _do(self, work: Work, ahead: list[Work]) -> None:
        step = work.step
        if isinstance(step, RunStep) and (step.model, "weights") in self.discardable - self.resident:
            self._do(sync_work(self.models[step.model], self.memory.placement, self.config), [work, *ahead])
        self._move("offload", self._evictions(work, ahead + self.episode))
        created = {holding for holding in work.needs if step.kind == "load" and holding[0] == step.model}
        self._move("onload", work.needs - self.resident - created)
        self.resident |= created
        self._append(work)
        if self.config.runtime.offload == "always":
            following = next((later.needs for later in ahead if later.places & work.places), frozenset())
            self._move("offload", work.needs - following - self.discardable)

    def _evictions(self, work: Work, future: list[Work]) -> set[Holding]:
        """Return what must leave so that `work` fits: first caches, which need no copy, then what is needed latest."""
        policy = self.config.runtime.offload
        beside = {name for name, placed in self.models.items() if not placed.places.isdisjoint(work.places)}
        idle = [held for held in sorted(self.resident - work.needs) if held[0] in beside]
        if policy == "never" or not idle:
            return set()
        if self.memory.budget is None or beside.intersection(self.memory.unknown):
            in_use = {model for model, _ in work.needs}
            return {held for held in idle if held[0] not in in_use and held not in self._only_synced(future)}

        def next_use(held: Holding) -> int:
            return next((index for index, later in enumerate(future) if held in later.needs), len(future))

        evicted: list[Holding] = []
        for held in sorted(idle, key=lambda held: (held in self.discardable, held[1] != "kv_cache", -next_use(held))):
            if self.models[held[0]].places & self._overfull(work, evicted) and self.memory.size(held):
                evicted.append(held)
        for held in reversed(evicted):  # a later, larger eviction may have made an earlier one needless
            if not self._overfull(work, set(evicted) - {held}):
                evicted.remove(held)
        caches: set[Holding] = {(model, "kv_cache") for model, part in evicted if part == "weights"}
        return set(evicted) | caches & self.resident - work.needs

    def _only_synced(self, future: list[Work]) -> set[Holding]:
        """Return the discardable weights that no sync is about to restore."""
        synced = {later.step.model for later in future[: -len(self.episode) or None] if later.step.kind == "sync"}
        return {held for held in self.discardable if held[0] not in synced}

    def _overfull(self, work: Work, leaving: Iterable[Holding]) -> set[Slot]:
        held = (self.resident | work.needs) - set(leaving)
        extra = sum(self.memory.transient(work.step).values())
        budget = self.memory.budget or 0.0
        return {slot for slot in self.memory.distinct(work.places) if self.memory.level(slot, held) + extra > budget}

    def _move(self, kind: TransferKind, holdings: Iterable[Holding]) -> None:
        holdings = set(holdings)
        for model in (name for name in self.models if any(owner == name for owner, _ in holdings)):
            parts = tuple(part for part in self.models[model].spec.parts if (model, part) in holdings)
            moved = frozenset((model, part) for part in parts)
            self.resident = self.resident | moved if kind == "onload" else self.resident - moved
            step = TransferStep(id=f"{kind}.{model}", kind=kind, model=model, parts=parts)
            self._append(Work(step, moved, self.models[model].places))

    def _append(self, work: Work) -> None:
        self.ids[work.step.id] += 1
        if (count := self.ids[work.step.id]) > 1:
            work = replace(work, step=replace(work.step, id=f"{work.step.id}.{count}"))
        self.sequence.append(work)
