"""`schedule` turns a safe sequence into a graph of steps, keeping only the order that slots and memory demand.

A slot has two lanes: one computes, one moves parts. Each lane is in order. Across the lanes, a step waits for the
earlier steps that touch its parts, and for those that it cannot overlap without overfilling the slot.
"""

import math
from dataclasses import replace

from conf.schema import Config
from flows.plan.compiler.work import Work
from flows.plan.estimates.memory import Memory
from flows.plan.steps import RunStep, Step, TransferStep
from flows.plan.types import Graph, Holding


def schedule(
    sequence: list[Work], resident: frozenset[Holding], memory: Memory, graph: Graph, config: Config, cuts: list[int]
) -> tuple[Step, ...]:
    """Return the steps with their edges. No chunk is streamed across one of `cuts`, which are places in `sequence`."""
    levels = _residency(sequence, resident)
    overlap = config.runtime.offload != "always" and memory.budget is not None and not memory.unknown
    steps: list[Step] = []
    ancestors: dict[str, set[str]] = {}
    for index, work in enumerate(sequence):
        waits = set(work.step.after)
        for place, earlier in enumerate(sequence[:index]):
            if earlier.places.isdisjoint(work.places):
                continue
            if not (overlap and _may_overlap(place, index, sequence, levels, memory)):
                waits.add(earlier.step.id)
        last_cut = max((cut for cut in cuts if cut <= index), default=0)
        streams = [step.id for step in steps[last_cut:] if _streams(step, work, memory, graph, config)]
        # A stream starts before its producer ends, so no other edge is implied by it.
        firm = waits - set(streams)
        implied = {ancestor for name in firm for ancestor in ancestors[name]}
        ancestors[work.step.id] = waits.union(*(ancestors[name] for name in waits))
        after = tuple(
            step.id for step in steps if step.id in waits and (step.id not in implied or step.id in work.step.after)
        )
        steps.append(replace(work.step, after=after, streams=tuple(name for name in streams if name not in implied)))
    return tuple(steps)


def _residency(sequence: list[Work], resident: frozenset[Holding]) -> list[frozenset[Holding]]:
    """Return what is resident before each step, and after the last."""
    levels = [resident]
    for work in sequence:
        levels.append(levels[-1] - work.needs if work.step.kind == "offload" else levels[-1] | work.needs)
    return levels


def _may_overlap(
    first: int, second: int, sequence: list[Work], levels: list[frozenset[Holding]], memory: Memory
) -> bool:
    pair = (sequence[first], sequence[second])
    computing = [work for work in pair if not isinstance(work.step, TransferStep)]
    if len(computing) != 1 or computing[0].step.kind == "load":
        return False
    if {model for model, _ in pair[0].needs} & {model for model, _ in pair[1].needs}:
        return False
    extra = sum(memory.transient(computing[0].step).values())
    return all(
        memory.level(slot, level) + extra <= (memory.budget or 0)
        for slot in memory.distinct(pair[0].places)
        if slot in pair[1].places
        for level in levels[first : second + 2]
    )


def _streams(producer: Step, work: Work, memory: Memory, graph: Graph, config: Config) -> bool:
    """Return whether `work` can start on the first chunks of `producer`, which runs on other slots and has more."""
    if not (isinstance(producer, RunStep) and isinstance(work.step, RunStep)):
        return False
    if producer.trains or work.step.trains or producer.stage not in graph[work.step.stage].producers:
        return False
    source = memory.placement.models[producer.model]
    if not source.places.isdisjoint(work.places) or producer.model == work.step.model:
        return False
    replicas = source.ranks // source.spec.replica_size
    return math.ceil(config.runtime.sample_per_episode / replicas) > config.runtime.chunk_size
