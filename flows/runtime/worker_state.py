"""What the living workers hold. Steps consult it, so after a loss they repeat only what the loss undid."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flows.plan.types import Plan
from stages.worker.worker import Address


def state_key(phase: str, stage: str) -> str:
    return f"{phase}.{stage}"


@dataclass
class WorkerState:
    plan: Plan
    stage_states: dict[str, Any]  # `context.state` of each stage in the driver, by `state_key`
    slot_flops: float | None = None  # what one slot can do in a second
    loaded: set[str] = field(default_factory=set)
    versions: dict[str, int] = field(default_factory=dict)  # trainers and receivers whose weights are good
    applied: dict[str, int] = field(default_factory=dict)  # for each update, the last episode that the weights hold
    channels: dict[tuple[str, str], Address] = field(default_factory=dict)  # between worker groups
    # The surviving ends of channels to lost workers: the worker group, the address and whether it was the sender.
    broken_channels: list[tuple[str, Address, bool]] = field(default_factory=list)
    # The version and folder of a lagging generator's own weights, while an evaluation samples from newer ones.
    set_aside: dict[str, tuple[int, Path]] = field(default_factory=dict)

    def restored(self, model: str, version: int) -> None:
        self.versions[model] = version
        graph = self.plan.graphs["train"]
        self.applied |= {
            name: version for name, node in graph.items() if node.stage.trains and node.stage.model == model
        }

    def offloaded(self, model: str, parts: Iterable[str]) -> None:
        if "weights" in parts and self.plan.models[model].spec.discards_weights:
            self.versions.pop(model, None)

    def forget(self, worker_groups: set[str], models: set[str]) -> None:
        for name, placed in self.plan.models.items():
            if placed.worker_group in worker_groups or name in models:
                self.loaded.discard(name)
                self.versions.pop(name, None)
                self.set_aside.pop(name, None)
        for pair in [pair for pair in self.channels if worker_groups & set(pair)]:
            address = self.channels.pop(pair)
            self.broken_channels += [(worker_group, address, worker_group == pair[0]) for worker_group in pair]
        self.broken_channels = [end for end in self.broken_channels if end[0] not in worker_groups]
