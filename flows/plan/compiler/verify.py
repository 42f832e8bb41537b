"""The verifier checks a schedule on its own. It trusts only the steps and their edges, in any order they allow."""

from collections.abc import Iterator

from flows.plan.estimates.memory import Memory
from flows.plan.steps import EpisodeParts, ModelStep, RunStep, Step, SyncStep, TransferStep
from flows.plan.types import Graph, Holding, Peak, Placement, Rounds, Slot


class UnsoundPlan(AssertionError):
    """A schedule breaks a rule. That is a fault of the planner, not of the settings."""


def verify(
    steps: tuple[Step, ...], graph: Graph, memory: Memory, before: frozenset[Holding], after: frozenset[Holding]
) -> dict[str, Peak]:
    """Raise `UnsoundPlan`, or return each step's worst peak for the caller to hold against the capacity."""
    replay = _Replay(steps, graph, memory.placement)
    replay.check_stages()
    replay.check_slots()
    replay.check_residency(before, after)
    peaks: dict[str, Peak] = {}
    for step, slot, resident in replay.worst_cases(memory, before):
        held = memory.breakdown(slot, resident)
        held |= memory.transient(step)
        if step.id not in peaks or sum(held.values()) > peaks[step.id].total:
            peaks[step.id] = Peak(slot, held, _moved(step, memory))
    return peaks


def verify_rounds(
    parts: EpisodeParts, rounds: Rounds, graph: Graph, memory: Memory, at_rest: frozenset[Holding]
) -> None:
    """Check that a round can be repeated, and that one which runs ahead has its slots to itself."""
    stages = {name: graph[name] for name in rounds.stages}
    _expect(not any(node.stage.trains for node in stages.values()), "a round updates a model")
    verify(parts.rollout, stages, memory, at_rest, at_rest)
    if not rounds.max_staleness:
        return
    for ahead in parts.rollout:
        _expect(ahead.kind != "sync", f"{ahead.id} would take weights that are being updated")
        for step in parts.learn:
            shared = _places(ahead, memory.placement) & _places(step, memory.placement)
            _expect(not shared, f"{ahead.id} of a later episode and {step.id} may run at once")


def _places(step: Step, placement: Placement) -> frozenset[Slot]:
    own = placement.models[step.model].places if step.model else frozenset()
    return own | placement.models[step.source].places if isinstance(step, SyncStep) else own


def _moved(step: Step, memory: Memory) -> float:
    if isinstance(step, TransferStep):
        size = sum(memory.size((step.model, part)) for part in step.parts if part != "kv_cache")
    elif isinstance(step, SyncStep) and step.transport != "alias":
        size = memory.synced(step)
    else:
        return 0
    return size * memory.placement.models[step.model].ranks


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise UnsoundPlan(message)


class _Replay:
    def __init__(self, steps: tuple[Step, ...], graph: Graph, placement: Placement) -> None:
        self.steps, self.graph, self.placement = steps, graph, placement
        self.finished_before: dict[str, set[str]] = {}  # surely over when the step starts
        self.fed_by: dict[str, set[str]] = {}  # surely over when the step ends
        for step in steps:
            _expect(step.id not in self.fed_by, f"two steps are called {step.id}")
            _expect(set(step.after) <= set(self.fed_by), f"{step.id} waits for a step that is not before it")
            _expect(set(step.streams) <= set(step.after), f"{step.id} streams from a step that it does not follow")
            self.fed_by[step.id] = set(step.after).union(*(self.fed_by[name] for name in step.after))
            firm = set(step.after) - set(step.streams)
            self.finished_before[step.id] = firm.union(*(self.fed_by[name] for name in firm))

    def check_stages(self) -> None:
        runs = [step for step in self.steps if step.kind == "run"]
        _expect(sorted(step.stage for step in runs) == sorted(self.graph), "not every stage runs exactly once")
        for step in runs:
            node = self.graph[step.stage]
            for name in node.after:
                _expect(
                    name in step.streams or self._precedes(name, step.id), f"{step.id} may start before {name} ends"
                )
            for receiver, placed in self.placement.models.items():
                if node.stage.trains and placed.spec.source == step.model:
                    syncs = [sync for sync in self.steps if sync.kind == "sync" and sync.model == receiver]
                    _expect(any(self._precedes(step.id, sync.id) for sync in syncs), f"{receiver} misses {step.id}")

    def check_slots(self) -> None:
        for index, step in enumerate(self.steps):
            for other in self.steps[:index]:
                if self._precedes(other.id, step.id):
                    continue
                same_lane = isinstance(step, TransferStep) == isinstance(other, TransferStep)
                share_a_lane = same_lane and not self._places(step).isdisjoint(self._places(other))
                conflict = share_a_lane or self._touched(step) & self._touched(other)
                _expect(not conflict, f"{other.id} and {step.id} may run at once")

    def check_residency(self, before: frozenset[Holding], after: frozenset[Holding]) -> None:
        """Check that each step finds its parts resident. Steps on one part are ordered, so one walk covers all."""
        resident, discarded = set(before), set()
        for step in self.steps:
            touched = self._touched(step)
            if step.kind == "onload":
                _expect(not touched & resident, f"{step.id} loads what is resident")
            else:
                missing = touched - resident - (self._own(step) if step.kind == "load" else set())
                _expect(not missing, f"{step.id} needs {sorted(missing)}, which is not resident")
            resident = resident - touched if step.kind == "offload" else resident | touched
            spec = self.placement.models[step.model].spec if step.model else None
            if spec and spec.discards_weights:
                if step.kind == "load" or (step.kind == "offload" and "weights" in step.parts):
                    discarded.add(spec.name)
                elif step.kind == "sync":
                    discarded.discard(spec.name)
                _expect(step.kind != "run" or spec.name not in discarded, f"{step.id} runs on discarded weights")
        _expect(resident == after and not discarded, "the phase does not end at rest")

    def worst_cases(self, memory: Memory, before: frozenset[Holding]) -> Iterator[tuple[Step, Slot, set[Holding]]]:
        """Yield, for each step and slot, every residency that the slot can have while the step runs."""
        for slot in memory.distinct(frozenset().union(*map(self._places, self.steps))):
            here = [step for step in self.steps if slot in self._places(step)]
            changes = [step for step in here if step.kind in ("onload", "offload", "load")]
            states = [set(before)]
            for change in changes:
                touched = self._touched(change)
                states.append(states[-1] - touched if change.kind == "offload" else states[-1] | touched)
            for step in here:
                first = sum(self._precedes(change.id, step.id) for change in changes)
                last = sum(not self._precedes(step.id, change.id) for change in changes)
                yield from ((step, slot, state) for state in states[first : last + 1])

    def _precedes(self, first: str, second: str) -> bool:
        return first in self.finished_before[second]

    def _places(self, step: Step) -> frozenset[Slot]:
        return _places(step, self.placement)

    def _own(self, step: ModelStep) -> set[Holding]:
        return {(step.model, part) for part in self.placement.models[step.model].spec.parts}

    def _touched(self, step: Step) -> set[Holding]:
        if step.model is None:
            return set()
        if isinstance(step, TransferStep):
            return {(step.model, part) for part in step.parts}
        touched = set(self.placement.needs(step.model, "weights"))
        if step.kind == "sync":
            return touched | {(step.source, "weights")}
        if isinstance(step, ModelStep) and step.kind in ("load", "restore", "save", "rewind"):
            return touched | {held for held in self._own(step) if step.kind == "load" or held[1] == "optimizer"}
        if isinstance(step, RunStep):
            trains = self.graph[step.stage].stage.trains
            return touched | self.placement.needs(step.model, "optimizer" if trains else "kv_cache")
        return touched
