"""`Memory` adds up what a placement's models hold together on each slot, and during each step."""

from collections.abc import Iterable
from functools import lru_cache

from conf.schema import Config
from flows.plan.estimates.footprint import PROCESS_BYTES, SGLANG_PROCESSES, Footprint
from flows.plan.steps import RunStep, Step, SyncStep, TransferStep
from flows.plan.types import Hardware, Holding, Placement, Slot
from stages.models.shape import Shape


class Memory:
    """The scheduler and the verifier work with these sizes. A model of unknown shape counts as nothing."""

    def __init__(self, placement: Placement, shapes: dict[str, Shape], config: Config, hardware: Hardware) -> None:
        self.placement = placement
        self.budget = hardware.slot_bytes and hardware.slot_bytes * (1 - config.plan.headroom)
        self._process = PROCESS_BYTES[hardware.device]
        self.footprints = {name: Footprint(placement.models[name], shapes[name], config, hardware) for name in shapes}
        self.unknown = [name for name, placed in placement.models.items() if placed.slots and name not in shapes]
        seats = tuple((name, placed.pool, placed.slots) for name, placed in placement.models.items())
        self._models_on, self._distinct = _occupants(seats)
        # A search compiles hundreds of plans, and each asks for these a thousand times.
        self._levels: dict[tuple[frozenset[str], frozenset[Holding]], float] = {}
        self._sizes: dict[Holding, float] = {}
        self._transients: dict[object, dict[str, float]] = {}

    def distinct(self, places: frozenset[Slot]) -> list[Slot]:
        """Return one slot of `places` for each set of models, since slots with the same models are alike."""
        return [slot for slot in self._distinct if slot in places]

    def breakdown(self, slot: Slot, resident: Iterable[Holding]) -> dict[str, float]:
        names = self._models_on[slot]
        models = [self.placement.models[name] for name in names]
        servers = sum(placed.spec.in_server for placed in models)
        processes = len({placed.worker_group for placed in models}) + SGLANG_PROCESSES * servers
        held = {"process": self._process * processes}
        for model, part in sorted(resident):
            if model in names:
                held[part] = held.get(part, 0.0) + self.size((model, part))
        return held

    def level(self, slot: Slot, resident: Iterable[Holding]) -> float:
        key = self._models_on[slot], frozenset(resident)
        if key not in self._levels:
            self._levels[key] = sum(self.breakdown(slot, key[1]).values())
        return self._levels[key]

    def size(self, holding: Holding) -> float:
        if holding not in self._sizes:
            model, part = holding
            self._sizes[holding] = self.footprints[model].part(part) if model in self.footprints else 0.0
        return self._sizes[holding]

    def synced(self, step: SyncStep) -> float:
        """Return the bytes that each of the receiver's slots takes in a sync."""
        if self.placement.models[step.model].spec.adapters and (source := self.footprints.get(step.source)):
            return source.adapters * source.width
        return self.size((step.model, "weights"))

    def transient(self, step: Step) -> dict[str, float]:
        """Return the bytes that `step` adds while it runs, by use. The result is shared."""
        key = step.kind, step.model, getattr(step, "trains", None), getattr(step, "transport", None)
        if key not in self._transients:
            self._transients[key] = self._transient(step)
        return self._transients[key]

    def _transient(self, step: Step) -> dict[str, float]:
        footprint = self.footprints.get(step.model or "")
        if footprint is None or isinstance(step, TransferStep) or (step.kind == "sync" and step.transport == "alias"):
            return {}
        if isinstance(step, RunStep):
            return footprint.computing(step.trains)
        if footprint.spec.shares:
            return {}
        if isinstance(step, SyncStep):
            return {"buffers": self._syncing(step, footprint)}
        return {"buffers": footprint.loading if step.kind == "load" else max(2 * footprint.bucket, footprint.sending())}

    def _syncing(self, step: SyncStep, receiver: Footprint) -> float:
        """Return a sync's buffers. Where sender and receiver have slots of their own, the fuller side counts."""
        source = self.footprints.get(step.source)
        if source and receiver.spec.adapters:
            return 3 * self.synced(step)  # as gathered, as converted and as packed
        sending = source.sending(to_server=receiver.spec.in_server) if source else 0.0
        if step.transport == "handoff":
            return sending + receiver.packing
        return max(sending, 2 * receiver.bucket + receiver.packing)


@lru_cache(maxsize=256)
def _occupants(seats: tuple[tuple[str, str, tuple[int, ...]], ...]) -> tuple[dict[Slot, frozenset[str]], list[Slot]]:
    """Return the models on each slot, and the first slot of each set of models. `seats` has their pools and slots."""
    models_on: dict[Slot, frozenset[str]] = {}
    for name, pool, slots in seats:
        for slot in slots:
            models_on[pool, slot] = models_on.get((pool, slot), frozenset()) | {name}
    firsts = {names: slot for slot, names in sorted(models_on.items(), reverse=True)}
    return models_on, sorted(firsts.values())
