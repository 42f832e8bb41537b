"""Binds a workflow's stages to their ops and models."""

import inspect
import re
from dataclasses import replace

from conf.errors import Refusal, suggest
from conf.schema import Config
from conf.schema.workflow import StageConfig
from flows.plan.compiler.turns import with_turns
from stages.models.micro_batches import ROUTED_EXPERTS
from stages.ops.converse import CONVERSE, columns_written
from stages.ops.registry import find_op
from stages.stage import Binding

ID_COLUMNS = ("sample_id", "group_id")
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")  # names become file names and step ids


def bind_stages(declared: dict[str, StageConfig], config: Config, sampler_differs: bool) -> list[Binding]:
    """The stages that are switched on, with sums expanded. Optional columns are settled by the graph."""
    kept: dict[str, StageConfig] = {}
    for name, stage in declared.items():
        if _is_on(name, stage, sampler_differs):
            kept |= _expand_sum(name, stage) if stage.sum_of else {name: stage}
    if config.algorithm.replay_routing:
        _check_replay(config)
    return [_bind(name, stage, config) for name, stage in with_turns(kept, config).items()]


def _check_replay(config: Config) -> None:
    if config.rollout.is_multi_turn:
        raise Refusal("algorithm.replay_routing does not combine with tools, an environment or an agent.")
    if not any(
        stage.op == "generate" and stage.model in config.workflow.sync for stage in config.workflow.stages.values()
    ):
        raise Refusal(
            f"algorithm.replay_routing would do nothing: the workflow '{config.workflow.name}' trains on nothing that "
            "the op `generate` samples."
        )


def check_name(name: str, what: str) -> None:
    if not NAME.fullmatch(name):
        raise Refusal(f"The {what} '{name}' needs a name of letters, digits and underscores.")


def _is_on(name: str, stage: StageConfig, sampler_differs: bool) -> bool:
    if isinstance(stage.when, str) and stage.when != "sampler_differs":
        raise Refusal(f"Stage '{name}': `when` is '{stage.when}'. Use true, false, a number or sampler_differs.")
    return sampler_differs if stage.when == "sampler_differs" else bool(stage.when)


def _expand_sum(name: str, stage: StageConfig) -> dict[str, StageConfig]:
    writes = find_op(stage.op).writes
    if len(writes) != 1 or not isinstance(stage.sum_of, dict):
        raise Refusal(f"Stage '{name}': `sum_of` maps models to weights, and needs an op that writes one column.")
    column = stage.rename.get(writes[0], writes[0])
    weights = {f"{column}_{model}": weight for model, weight in stage.sum_of.items()}
    if wrong := [model for model, weight in stage.sum_of.items() if not isinstance(weight, int | float)]:
        raise Refusal(f"Stage '{name}': in `sum_of`, the weight of '{wrong[0]}' is not a number.")
    parts = {
        f"{name}_{model}": replace(stage, model=model, rename={**stage.rename, writes[0]: f"{column}_{model}"})
        for model in stage.sum_of
    }
    total = StageConfig("weighted_sum", rename={"score": column}, reads=list(weights), args={"weights": weights})
    return {**parts, name: total}


def _bind(name: str, stage: StageConfig, config: Config) -> Binding:
    check_name(name, "stage")
    try:
        op = find_op(stage.op)
        inspect.signature(op.function).bind(None, None, **stage.args)
    except Refusal as refusal:
        raise Refusal(f"Stage '{name}': {refusal}") from refusal
    except TypeError as error:
        raise Refusal(f"Stage '{name}': its `args` do not suit {stage.op}(batch, context, ...): {error}.") from error
    if stage.model is not None and stage.model not in config.models:
        raise Refusal(f"Stage '{name}' names the model '{stage.model}'. {suggest(stage.model, config.models)}")
    if (op.needs or op.trains) and stage.model is None:
        raise Refusal(f"Stage '{name}' needs a model: add `model: NAME` to it.")
    if stage.model and not op.needs:
        raise Refusal(f"Stage '{name}' names a model, but {stage.op} declares no `needs`. Drop one or add the other.")
    reads = (*ID_COLUMNS, *op.reads, *op.optional, *stage.reads)
    for column in stage.rename:
        if column not in (*reads, *op.writes):
            known = suggest(column, (*reads, *op.writes))
            raise Refusal(f"Stage '{name}' renames the column '{column}', which {stage.op} does not use. {known}")
    reads = tuple(column for column in reads if not _is_of_another_text(column, stage))
    if config.rollout.agent and op.needs in ("logprobs", "values") and "response_ids" not in stage.rename:
        reads += ("prompt_mask",)  # by which an engine parts a sample's rows
    writes = columns_written(config) if stage.op == CONVERSE else op.writes
    rename = dict(stage.rename)
    if config.algorithm.replay_routing:
        if response := rename.get("response_ids"):
            rename[ROUTED_EXPERTS] = f"{response}_{ROUTED_EXPERTS}"
        if stage.op == "generate":
            writes = (*writes, ROUTED_EXPERTS)
        elif op.needs == "logprobs" and stage.model in config.workflow.sync.values():
            reads += (ROUTED_EXPERTS,)
    return Binding(
        name,
        stage.op,
        stage.model,
        reads={column: rename.get(column, column) for column in reads},
        writes={column: rename.get(column, column) for column in writes},
        args=stage.args,
        needs=op.needs,
        trains=op.trains,
    )


def _is_of_another_text(column: str, stage: StageConfig) -> bool:
    """A reward that is pointed at another `response` must not get the first one's token ids or messages."""
    is_left_behind = column.removesuffix("_ids") in stage.rename and column not in (*stage.rename, *stage.reads)
    is_of_the_turns = column == "rollout_messages" and "response" in stage.rename and column not in stage.reads
    return stage.op == "score" and (is_left_behind or is_of_the_turns)
