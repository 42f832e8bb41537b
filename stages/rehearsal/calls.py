"""These types carry the planner's calls to a rehearsed rank, and its answers. This module does not import torch."""

from dataclasses import dataclass
from typing import Any, Literal

from conf.schema import Config


@dataclass(frozen=True)
class RankCall:
    method: Literal["load", "onload", "offload", "run", "take_from", "send", "receive"]  # see rank.py
    model: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Script:
    """A `Script` lists the calls of the first rank of one worker group."""

    config: Config
    world_size: int
    calls: dict[str, RankCall]  # in order, each under the name that an error gives it


@dataclass(frozen=True)
class Collective:
    """A `Collective` sums up the calls of one kind on groups of one size. A call's bytes are its larger side's."""

    name: str
    ranks: int
    calls: int
    total_bytes: int
    largest_bytes: int


@dataclass(frozen=True)
class StepUsage:
    peak_bytes: int
    where: str  # the code that made the peak's last tensor
    held: dict[str, int]  # the peak's bytes, by the code that made them
    collectives: tuple[Collective, ...]
    work: str  # what was run, in words
