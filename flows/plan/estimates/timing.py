"""An episode's predicted time is the critical path through its steps."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from conf.schema import Config
from flows.plan.estimates.costs import Cost, Seconds, step_seconds
from flows.plan.estimates.images import tower_flops
from flows.plan.estimates.lengths import Lengths, Seen, expected_lengths
from flows.plan.estimates.memory import Memory
from flows.plan.estimates.rates import Rates, rates_for
from flows.plan.estimates.shapes import find_shapes
from flows.plan.steps import RunStep, Step
from flows.plan.types import Hardware, Placed, Plan, TimeEstimate
from stages.engines.workload import Workload

# The range allows for rates that are off by this factor, and for guessed lengths between these shares of their limits.
SPREAD, CALIBRATED_SPREAD = 1.5, 1.25
SHORT, LONG = 0.2, 1.0


@dataclass(frozen=True)
class Calibration:
    """A `Calibration` says how a real run differed from its hardware's profile."""

    run: str
    seen: Seen
    factors: dict[str, float] = field(default_factory=dict)  # by how much each of `Rates` was faster
    between_steps_s: float = 0.0  # of an episode, outside its steps
    rounds: float = 1.0  # in an episode with dynamic sampling


def with_timing(plan: Plan, config: Config, calibration: Calibration | None = None) -> Plan:
    """Return the plan with its predicted time, or unchanged if a model's shape is unknown."""
    seen = calibration.seen if calibration else None
    lengths = expected_lengths(config, seen)
    memory = memory_of(plan, config)
    if memory.unknown:
        return plan
    rates = calibrated_rates(config, plan.hardware, plan.placement.total_gpus, calibration)

    def predict(share: float) -> float:
        other = expected_lengths(config, seen, share)
        return episode_seconds(plan, config, totals(causes_by_step(plan, memory, config, other, rates)), calibration)

    causes = causes_by_step(plan, memory, config, lengths, rates)
    seconds = totals(causes)
    episode = episode_seconds(plan, config, seconds, calibration)
    spread = CALIBRATED_SPREAD if calibration else SPREAD
    in_episode, episodes = _repeated(plan, seconds, calibration), config.runtime.num_episode if plan.trains else 1
    timing = TimeEstimate(
        steps=causes,
        episode=episode,
        low=predict(SHORT) / spread,
        high=predict(LONG) * spread,
        episodes=None if config.runtime.num_data_epochs else episodes,
        idle=_idle_shares(plan, in_episode, episode),
        bottleneck=max(in_episode, key=in_episode.__getitem__),
        deadline=config.runtime.step_timeout_s,
        profile=rates.name,
        calibrated_on=calibration.run if calibration else None,
        prompt_tokens=lengths.prompt,
        response_tokens=lengths.response,
        longest_response=lengths.longest(config.runtime.sample_per_episode),
        assumed=lengths.assumed,
        left_out=tuple(_left_out(plan, config, calibration)),
    )
    return replace(plan, timing=timing)


def memory_of(plan: Plan, config: Config) -> Memory:
    return Memory(plan.placement, find_shapes(placed.spec for placed in plan.models.values()), config, plan.hardware)


def calibrated_rates(config: Config, hardware: Hardware, slots: int, calibration: Calibration | None) -> Rates:
    rates = rates_for(config, hardware, slots)
    return rates.faster_by(calibration.factors) if calibration else rates


def causes_by_step(plan: Plan, memory: Memory, config: Config, lengths: Lengths, rates: Rates) -> dict[str, Seconds]:
    recomputing = {stage.name for stage in plan.stages if stage.recomputes_logprobs}
    causes = {
        step.id: step_seconds(step, memory, config, lengths, rates, step.id in recomputing) for step in plan.episode
    }
    for step, flops in tower_flops(plan.episode, memory, config).items():
        causes[step.id]["images"] = Cost(memory.footprints[step.model], lengths, rates).encoding(flops)
    return causes


def totals(causes: Mapping[str, Seconds]) -> dict[str, float]:
    return {step: sum(seconds.values()) for step, seconds in causes.items()}


def episode_seconds(
    plan: Plan, config: Config, seconds: Mapping[str, float], calibration: Calibration | None = None
) -> float:
    """Rollout, learn and sync follow one another, but a rollout that runs ahead lies beside the learning."""
    between = calibration.between_steps_s if calibration else 0.0
    chunks = {step.id: _chunks(plan.models[step.model], config) for step in plan.episode if isinstance(step, RunStep)}
    if not plan.trains:
        return critical_path(plan.episode, seconds, chunks) + between
    repeated = _repeated(plan, seconds, calibration)
    rollout, learn, sync = (critical_path(part, repeated, chunks) for part in plan.parts)
    runs_ahead = plan.rounds and plan.rounds.max_staleness
    return (max(rollout, learn) if runs_ahead else rollout + learn) + sync + between


def critical_path(steps: Iterable[Step], seconds: Mapping[str, float], chunks: Mapping[str, int]) -> float:
    """Return when the last step ends. A streaming step starts and ends one chunk after its producer does."""
    starts: dict[str, float] = {}
    ends: dict[str, float] = {}
    for step in steps:
        streamed = [name for name in step.streams if name in ends]
        waits = [ends[name] for name in step.after if name in ends and name not in streamed]
        waits += [starts[name] + seconds[name] / chunks[name] for name in streamed]
        starts[step.id] = max(waits, default=0.0)
        last_chunks = (ends[name] + seconds[step.id] / chunks[name] for name in streamed)
        ends[step.id] = max([starts[step.id] + seconds[step.id], *last_chunks])
    return max(ends.values(), default=0.0)


def _chunks(placed: Placed, config: Config) -> int:
    """Return how many chunks a replica finishes in turn. A server has all of its own at once."""
    workload = Workload.of(config).for_model(placed.spec, placed.ranks)
    return 1 if placed.spec.in_server else math.ceil(workload.replica_rows / workload.chunk_rows)


def samples_dynamically(plan: Plan) -> bool:
    """Return whether dynamic sampling repeats a whole rollout. A round of partial rollouts is only a part of one."""
    return bool(plan.rounds and plan.rounds.drops and not plan.rounds.tokens_per_round)


def _repeated(plan: Plan, seconds: Mapping[str, float], calibration: Calibration | None) -> dict[str, float]:
    """Return each step's seconds over all of an episode's rounds."""
    rounds = calibration.rounds if calibration and samples_dynamically(plan) else 1
    return {**seconds, **{step.id: rounds * seconds[step.id] for step in plan.parts.rollout}}


def _idle_shares(plan: Plan, seconds: Mapping[str, float], episode: float) -> dict[str, float]:
    """Return each pool's idle share. As in a run's metrics, a slot is idle while it runs no stage."""
    busy = dict.fromkeys(plan.placement.pools, 0.0)
    for step in plan.episode:
        if isinstance(step, RunStep):
            placed = plan.models[step.model]
            busy[placed.pool] += seconds[step.id] * len(placed.slots)
    pools = plan.placement.pools
    return {name: max(1 - busy[name] / pool.size / episode, 0.0) for name, pool in pools.items() if pool.size}


def _left_out(plan: Plan, config: Config, calibration: Calibration | None) -> Iterable[str]:
    yield from ("loading", "evaluations", "checkpoints") if plan.trains else ("loading", "all but one batch of rows")
    if plan.rounds and plan.rounds.drops and math.isclose(calibration.rounds if calibration else 1, 1):
        yield "the rounds that dynamic sampling adds"
    if config.is_multi_turn:
        yield "waiting for tools"
    if any(placed.spec.kind == "judge" or placed.spec.settings.url for placed in plan.models.values()):
        yield "what a judge or a service takes beyond a quick score"
