"""For a run that samples in rounds: which stages a round runs, and how old a trained token can be."""

import math
from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.workflow import StageConfig
from flows.plan.compiler.graph import with_producers
from flows.plan.types import Graph, Placement, Rounds, Slot
from stages.stage import Binding

KEEP = "keep"  # the column of a user's filter stage
ROUNDS_PER_RESPONSE = 10  # the default `max_rounds`, in the rounds that the longest response takes
COMPARING_OPS = ("group_advantage", "leave_one_out", "pick_pairs", "discounted_returns")


class SharedSlots(Refusal):
    """Rollout and learn would use a slot at once. `sides` has the models of each."""

    def __init__(self, message: str, placement: Placement, sides: tuple[list[str], list[str]]) -> None:
        super().__init__(message)
        self.placement, self.sides = placement, sides


def with_correction(declared: dict[str, StageConfig], stages: list[Binding]) -> dict[str, StageConfig]:
    """Adds the trainer's own log-probabilities where a policy update lacks them: they weigh its stale tokens."""
    written = {column for stage in stages for column in stage.writes.values()}
    added = {}
    for update in (stage for stage in stages if stage.op == "ppo_policy_update"):
        if (column := update.reads["old_logprobs"]) not in written:
            written.add(column)
            rename = {own: update.reads[own] for own in ("prompt_ids", "response_ids")} | {"logprobs": column}
            name = f"{update.name}_{column}" if column in declared else column
            added[name] = StageConfig("logprobs", update.model, rename)
    return declared | added


def plan_rounds(graph: Graph, placement: Placement, config: Config) -> Rounds | None:
    """None where an episode is one batch of prompts, sampled whole by the newest weights."""
    samplers = [name for name, node in graph.items() if node.stage.needs == "sampling"]
    if not (config.samples_in_rounds and samplers):
        return None
    runtime, group_size = config.runtime, config.workflow.samples_per_prompt
    generation = next((name for name in samplers if "response_ids" in graph[name].stage.writes.values()), samplers[0])
    drops = _reasons_to_drop(graph, config)
    deciding = _writers(graph, "score", KEEP) if runtime.refill else []
    stages = with_producers(graph, [*samplers, *deciding])
    _refuse_what_cannot_run(graph, generation, stages, placement, config)
    _require_no_dated_columns(graph, stages - with_producers(graph, samplers), placement)
    if runtime.max_staleness:
        stages |= set() if runtime.refill else _free_to_run_ahead(graph, stages, placement)
        _require_slots_apart(graph, stages, placement)
    first = with_producers(graph, [generation])
    ordered = sorted((name for name in graph if name in stages), key=lambda name: name not in first)

    instalments = math.ceil(config.sampling.max_new_tokens / (config.sampling.tokens_per_round or math.inf)) or 1
    # A group is finished within `instalments` episodes. The older groups that it then waits for fill `queued` more.
    queued = min(group_size, instalments) if instalments > 1 or runtime.refill else 0
    between_syncs = placement.models[str(graph[generation].stage.model)].spec.sync_policy.frequency - 1
    return Rounds(
        stages=tuple(ordered),
        generation=generation,
        max_staleness=runtime.max_staleness,
        tokens_per_round=config.sampling.tokens_per_round,
        drops=drops,
        max_rounds=runtime.max_rounds or ROUNDS_PER_RESPONSE * instalments,
        greatest_lag=runtime.max_staleness + instalments - 1 + queued + between_syncs,
    )


def rollout_first(graph: Graph, rounds: Rounds) -> Graph:
    return {name: graph[name] for name in rounds.stages} | graph


def part_of(graph: Graph, stages: list[str]) -> Graph:
    """These stages alone. The columns of the others reach them as data."""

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
    compares = config.algorithm.drop_uniform_groups or any(node.stage.op in COMPARING_OPS for node in graph.values())
    applies = {
        "filtered": _writers(graph, KEEP),
        "cut": config.algorithm.drop_truncated and _writers(graph, "finish_reason"),
        "unscored": _writers(graph, "score"),
        "tied": compares and config.workflow.samples_per_prompt > 1 and _writers(graph, "score"),
        "unpaired": config.algorithm.drop_truncated and any(node.stage.op == "pick_pairs" for node in graph.values()),
    }
    reasons = tuple(reason for reason, holds in applies.items() if holds)
    if set(reasons) <= {"unscored"}:
        raise Refusal(
            f"runtime.refill replaces the groups that are dropped, and the workflow '{config.workflow.name}' drops "
            "none: no built-in stage of it compares the responses of a group.\n"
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
    if config.sampling.tokens_per_round and graph[generation].stage.op != "generate":
        raise Refusal(
            f"sampling.tokens_per_round needs the built-in op `generate`, which can go on with a response. "
            f"Stage '{generation}' samples with {graph[generation].stage.op}."
        )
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


def _require_no_dated_columns(graph: Graph, deciding: set[str], placement: Placement) -> None:
    """A kept group may wait for a later episode, whose update needs log-probabilities and values of its own weights."""
    for stage in (node.stage for name, node in graph.items() if name in deciding):
        spec = placement.models[stage.model].spec if stage.model else None
        if spec and (spec.trains or spec.source) and stage.needs in ("logprobs", "values"):
            raise Refusal(
                f"runtime.refill cannot decide by stage '{stage.name}': its columns come from weights that change "
                f"while a group waits. Let '{KEEP}' and 'score' depend on responses and rewards alone. "
                "Tied groups, whose advantages are 0, need no filter."
            )


def _free_to_run_ahead(graph: Graph, required: set[str], placement: Placement) -> set[str]:
    """Frozen models and functions that share no slot with what is trained, and the sum of their rewards."""
    following = [placed for placed in placement.models.values() if placed.spec.trains or placed.spec.source]
    taken = frozenset[Slot]().union(*(placed.places for placed in following if not placed.spec.generates))
    stages = set(required)
    for name, node in graph.items():
        model = node.stage.model
        is_free = taken.isdisjoint(placement.models[model].places) if model else node.stage.op == "weighted_sum"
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
