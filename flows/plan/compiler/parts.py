"""An episode's steps are divided into three parts: rollout, learn and sync."""

from flows.plan.steps import EpisodeParts, Step, is_update
from flows.plan.types import Graph, Placement


def divide_episode(steps: tuple[Step, ...], graph: Graph, placement: Placement) -> EpisodeParts:
    """Rollout is generation and what needs no trainer, with the steps that can run beside those.

    Learn is the other stages, with all that they wait for. Sync is the rest.
    """
    ancestors: dict[str, set[str]] = {}  # with the step itself
    finished_before: dict[str, set[str]] = {}
    for step in steps:
        ancestors[step.id] = {step.id}.union(*(ancestors[name] for name in step.after))
        waits = (finished_before[name] if name in step.streams else ancestors[name] for name in step.after)
        finished_before[step.id] = set().union(*waits)
    updates = {step.id for step in steps if is_update(step)}
    before_updates = {step.id for step in steps if not updates & ancestors[step.id]}
    rollout_stages = _rollout_stages(graph, placement) & before_updates
    rollout = {name for name in before_updates if not rollout_stages <= finished_before[name]}
    learn = before_updates.union(*(ancestors[name] for name in graph)) - rollout
    sync = set(ancestors) - rollout - learn
    return EpisodeParts(*(tuple(step for step in steps if step.id in part) for part in (rollout, learn, sync)))


def divide_after_a_round(steps: tuple[Step, ...], round_steps: int) -> EpisodeParts:
    """Make the first `round_steps` the rollout. The other stages, with all that they wait for, become learn."""
    rollout, rest = steps[:round_steps], steps[round_steps:]
    learn = {step.id for step in rest if step.kind == "run"}
    for step in reversed(rest):
        if step.id in learn:
            learn.update(step.after)
    return EpisodeParts(
        rollout, tuple(step for step in rest if step.id in learn), tuple(step for step in rest if step.id not in learn)
    )


def _rollout_stages(graph: Graph, placement: Placement) -> set[str]:
    stages: set[str] = set()
    for name, node in graph.items():
        spec = placement.models[node.stage.model].spec if node.stage.model else None
        needs_trainer = spec and (spec.trains or spec.source) and not spec.generates
        if not needs_trainer and stages.issuperset(node.producers):
            stages.add(name)
    return stages
