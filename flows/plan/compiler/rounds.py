"""A run with stale samples works in rounds. This module picks a round's stages, and bounds a trained token's lag."""

import math
from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.workflow import StageConfig
from flows.plan.compiler.graph import with_producers
from flows.plan.types import Graph, Placement, Rounds, Slot
from stages.ops.generate import generate
from stages.stage import Binding, column_names

KEEP = "keep"  # the column of a user's filter stage
ROUNDS_PER_RESPONSE = 10  # the default `max_rounds`, in the rounds that the longest response takes


class SharedSlots(Refusal):
    """The rollout and the learning would use one slot at once. `sides` holds the models of each."""

    def __init__(self, message: str, placement: Placement, sides: tuple[list[str], list[str]]) -> None:
        super().__init__(message)
        self.placement, self.sides = placement, sides


def with_correction(declared: dict[str, StageConfig], stages: list[Binding]) -> dict[str, StageConfig]:
    """Add a `logprobs` stage for each update that `needs_old_logprobs` to weigh its stale tokens, and lacks them."""
    written = {column for stage in stages for column in stage.writes.values()}
    added = {}
    for update in (stage for stage in stages if stage.needs_old_logprobs):
        column = update.reads["old_logprobs"]
        if column not in written:
            written.add(column)
            rename = {own: update.reads.get(own, own) for own in ("prompt_ids", "response_ids")} | {"logprobs": column}
            name = f"{update.name}_{column}" if column in declared else column
            added[name] = StageConfig("logprobs", update.model, rename)
    return declared | added


def plan_rounds(graph: Graph, placement: Placement, config: Config) -> Rounds | None:
    """Plan the rounds. Return None if each episode is one batch of prompts, sampled whole by the newest weights."""
    samplers = [name for name, node in graph.items() if node.stage.needs == "sampling"]
    if not (config.samples_in_rounds and samplers):
        return None
    runtime, group_size = config.runtime, config.workflow.samples_per_prompt
    generation = next((name for name in samplers if "response_ids" in graph[name].stage.writes.values()), samplers[0])
    drops = _reasons_to_drop(graph, config)
    deciding = _writers(graph, "score", KEEP) if runtime.refill else []
    deciding += _writers(graph, "score") if config.has_curriculum else []  # the next round's prompts depend on it
    stages = with_producers(graph, [*samplers, *deciding])
    _refuse_what_cannot_run(graph, generation, stages, placement, config)
    _require_no_dated_columns(graph, stages - with_producers(graph, samplers), placement)
    if runtime.max_staleness:
        if not runtime.refill:
            stages = _free_to_run_ahead(graph, stages, placement)
        _require_slots_apart(graph, stages, placement)
    first = with_producers(graph, [generation])
    ordered = sorted((name for name in graph if name in stages), key=lambda name: name not in first)

    rounds_to_finish = math.ceil(config.max_new_tokens / (config.sampling.tokens_per_round or math.inf)) or 1
    # A group finishes within that many episodes. It then waits up to `queued` more behind older groups.
    queued = min(group_size, rounds_to_finish) if rounds_to_finish > 1 or runtime.refill else 0
    between_syncs = placement.models[str(graph[generation].stage.model)].spec.sync_policy.frequency - 1
    return Rounds(
        stages=tuple(ordered),
        generation=generation,
        max_staleness=runtime.max_staleness,
        tokens_per_round=config.sampling.tokens_per_round,
        drops=drops,
        max_rounds=runtime.max_rounds or ROUNDS_PER_RESPONSE * rounds_to_finish,
        greatest_lag=runtime.max_staleness + rounds_to_finish - 1 + queued + between_syncs,
    )


def rollout_first(graph: Graph, rounds: Rounds) -> Graph:
    return {name: graph[name] for name in rounds.stages} | graph


def part_of(graph: Graph, stages: list[str]) -> Graph:
    """Return the graph of `stages` alone. The columns of the other stages reach them as data."""

    def among(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name in stages)

    return {
        name: replace(graph[name], after=among(graph[name].after), producers=among(graph[name].producers))
        for name in stages
        if name in graph
    }


def _writers(graph: Graph, *columns: str) -> list[str]:
    return [name for name, node in graph.items() if set(columns) & set(node.stage.writes.values())]


def _reasons_to_drop(graph: Graph, config: Config) -> tuple[str, ...]:
    if not config.runtime.refill:
        return ()
    compared = {node.stage.compares for node in graph.values() if node.stage.compares}
    drops_ties = config.algorithm.drop_uniform_groups or compared
    applies = {
        "filtered": _writers(graph, KEEP),
        "cut": config.algorithm.drop_truncated and _writers(graph, "finish_reason"),
        "unscored": _writers(graph, "score"),
        "tied": drops_ties and config.workflow.samples_per_prompt > 1 and _writers(graph, "score"),
        "unpaired": config.algorithm.drop_truncated and "pairs" in compared,
    }
    reasons = tuple(reason for reason, holds in applies.items() if holds)
    if set(reasons) <= {"unscored"}:
        raise Refusal(
            f"runtime.refill replaces the groups that are dropped, and the workflow '{config.workflow.name}' drops "
            "none: no stage of it declares that it `compares` the responses of a group.\n"
            "Set algorithm.drop_uniform_groups=true for tied groups or algorithm.drop_truncated=true for cut ones, "
            f"or add a stage that writes the column '{KEEP}'."
        )
    return reasons


def _refuse_what_cannot_run(
    graph: Graph, generation: str, stages: set[str], placement: Placement, config: Config
) -> None:
    runtime = config.runtime
    if config.algorithm.recompute_logprobs == "never":
        raise Refusal(
            "algorithm.recompute_logprobs=never leaves out the correction for stale samples, which "
            "runtime.max_staleness, runtime.refill and sampling.tokens_per_round need. Leave it at auto."
        )
    if runtime.refill and runtime.num_data_epochs:
        raise Refusal(
            "runtime.num_data_epochs cannot say when a run with runtime.refill ends, since an episode then takes "
            "any number of prompts. Set runtime.num_episode."
        )
    if config.sampling.tokens_per_round:
        _require_partial_rollouts(graph[generation].stage, config)
    for stage in (node.stage for name, node in graph.items() if name in stages):
        spec = placement.models[stage.model].spec if stage.model else None
        if stage.trains:
            raise Refusal(f"Stage '{stage.name}' updates a model, so what is sampled in rounds cannot depend on it.")
        if spec and runtime.max_staleness and (spec.trains or (spec.source and not spec.generates)):
            raise Refusal(
                f"runtime.max_staleness cannot run stage '{stage.name}' ahead: it needs the newest weights of "
                f"'{spec.source or spec.name}', and the rollout depends on it."
            )
        if spec and runtime.max_staleness and spec.source and spec.sync_policy.frequency > 1:
            raise Refusal(
                f"runtime.max_staleness and models.{spec.name}.sync_frequency both say which weights sample. Set one."
            )


def _require_partial_rollouts(generation: Binding, config: Config) -> None:
    if not generation.continues:
        raise Refusal(
            "sampling.tokens_per_round needs an op that `continues` a response, as the built-in op `generate` does. "
            f"Stage '{generation.name}' samples with {generation.op}."
        )
    differing = sorted(set(generation.writes) ^ set(column_names(generate.writes, config)))
    if differing and generation.role != "conversation":  # which writes each rollout whole, once it has ended
        raise Refusal(
            f"sampling.tokens_per_round joins the rounds of a response by the columns of `generate`, and stage "
            f"'{generation.name}' differs from them in '{differing[0]}'. Write further columns in a later stage."
        )


def _require_no_dated_columns(graph: Graph, deciding: set[str], placement: Placement) -> None:
    """Refuse a filter that reads what changing weights compute, since a kept group may wait for a later episode."""
    for stage in (node.stage for name, node in graph.items() if name in deciding):
        spec = placement.models[stage.model].spec if stage.model else None
        if spec and (spec.trains or spec.source) and stage.needs in ("logprobs", "values"):
            raise Refusal(
                f"runtime.refill cannot decide by stage '{stage.name}': its columns come from weights that change "
                f"while a group waits. Let '{KEEP}' and 'score' depend on responses and rewards alone. "
                "Tied groups, whose advantages are 0, need no filter."
            )


def _free_to_run_ahead(graph: Graph, required: set[str], placement: Placement) -> set[str]:
    """Return `required`, the stages that share no slot with what is trained, and the sums of their rewards."""
    following = [placed for placed in placement.models.values() if placed.spec.trains or placed.spec.source]
    taken = frozenset[Slot]().union(*(placed.places for placed in following if not placed.spec.generates))
    stages = set(required)
    for name, node in graph.items():
        model = node.stage.model
        is_free = taken.isdisjoint(placement.models[model].places) if model else node.stage.role == "sum"
        if is_free and stages.issuperset(node.producers):
            stages.add(name)
    return stages


def _require_slots_apart(graph: Graph, stages: set[str], placement: Placement) -> None:
    def models_of(names: set[str]) -> list[str]:
        used = {graph[name].stage.model for name in names}
        return [name for name, placed in placement.models.items() if name in used and placed.slots]

    rollout, learn = models_of(stages), models_of(set(graph) - stages)
    if both := [name for name in rollout if name in learn]:
        raise Refusal(
            f"runtime.max_staleness would have '{both[0]}' work for a rollout and for learning at once. "
            "Declare a second model for one of its stages."
        )
    for ahead in rollout:
        places = placement.models[ahead].places
        if sharing := [name for name in learn if placement.models[name].places & places]:
            others = [name for name, placed in placement.models.items() if placed.slots and name not in rollout]
            raise SharedSlots(
                f"runtime.max_staleness runs rollouts while the trainer learns, but '{ahead}' shares slots with "
                f"'{sharing[-1]}'. On shared slots, use sampling.tokens_per_round.",
                placement,
                (rollout, others),
            )
