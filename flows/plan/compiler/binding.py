"""Binding resolves each stage of a workflow to its op, its model and the columns that it reads and writes."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import replace

from conf.errors import Refusal, suggest
from conf.schema import Config
from conf.schema.setting import walk
from conf.schema.workflow import StageConfig
from conf.tasks import reward_stages, reward_weights
from flows.plan.compiler.turns import with_turns
from stages.batch import TASK
from stages.engines.inputs import INPUT_COLUMNS, ROUTED_EXPERTS, TEMPERATURES
from stages.images.spans import IMAGE_SPANS
from stages.ops.registry import find_op
from stages.ops.reward import ROLLOUT_SCORE
from stages.ops.sums import NORMALIZED
from stages.stage import Binding, Stage, column_names

ID_COLUMNS = ("sample_id", "group_id")
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")  # names become file names and step ids


def bind_stages(declared: dict[str, StageConfig], config: Config, sampler_differs: bool) -> list[Binding]:
    """Bind the stages that are switched on, with their sums expanded. `build_graph` settles the optional columns."""
    kept: dict[str, StageConfig] = {}
    tasks_of: dict[str, tuple[str, ...]] = {}  # by the stages that run only on some tasks' rows
    by_task = {task: reward_weights(config, own) for task, own in config.tasks.items()}
    summing = list(reward_stages(config).values()) if by_task else []
    for name, stage in declared.items():
        is_by_task = stage in summing
        if is_by_task or _is_on(name, stage, sampler_differs):
            _op_of(name, stage)  # an op that cannot be found is refused under its stage's name
            if is_by_task:
                kept |= _expand_by_task(name, stage, config, by_task)
                for task, weights in sorted(by_task.items()):
                    for part in (f"{name}_{model}" for model in weights):
                        tasks_of[part] = (*tasks_of.get(part, ()), task)
            else:
                kept |= _expand_sum(name, stage, config) if stage.sum_of else {name: stage}
    if config.algorithm.replay_routing:
        _check_replay(config)
    bound = [_bind(name, stage, config) for name, stage in with_turns(kept, config).items()]
    _require_sampling_by_task(bound, config)
    _require_the_parts(bound)
    return [replace(stage, tasks=tasks_of[stage.name]) if stage.name in tasks_of else stage for stage in bound]


def _require_sampling_by_task(stages: list[Binding], config: Config) -> None:
    """Refuse a task's `sampling` if an op of the user's samples, and does not say that it heeds each row's."""
    given = (item for task, own in config.tasks.items() for item in walk(own.sampling, f"tasks.{task}.sampling."))
    keys = [key for key, value, _ in given if value is not None]
    for stage in stages:
        if keys and stage.needs == "sampling" and stage.is_own and TEMPERATURES not in stage.writes:
            raise Refusal(
                f"{keys[0]} would do nothing: stage '{stage.name}' samples with {stage.op}, which gets one `sampling` "
                "for all rows. Have it call stages.built_in('generate'), and declare it `like` that."
            )


def _require_the_parts(stages: list[Binding]) -> None:
    """Refuse GDPO where the advantages are taken from another score than the sum of the rewards."""
    sums = [stage for stage in stages if NORMALIZED in stage.writes and len(stage.args.get("weights", ())) > 1]
    for stage in (stage for stage in stages if NORMALIZED in stage.reads and sums):
        if not any(stage.reads[NORMALIZED] in other.writes.values() for other in stages):
            raise Refusal(
                f"algorithm.advantage_scale=parts cannot reach the parts of stage '{sums[0].name}': stage "
                f"'{stage.name}' reads '{stage.reads['score']}', which another stage has made. Make that a reward too."
            )


def _check_replay(config: Config) -> None:
    synced = [stage for stage in config.workflow.stages.values() if stage.when and stage.model in config.workflow.sync]
    if not any(ROUTED_EXPERTS in column_names(find_op(stage.op).writes, config) for stage in synced):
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


def _expand_sum(name: str, stage: StageConfig, config: Config) -> dict[str, StageConfig]:
    writes = column_names(find_op(stage.op).writes, config)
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


def _expand_by_task(
    name: str, stage: StageConfig, config: Config, by_task: dict[str, dict[str, float]]
) -> dict[str, StageConfig]:
    """Return a stage for each reward that some task has, and their sum with each task's own weights."""
    every_reward = {model: 1.0 for weights in by_task.values() for model in weights}
    stages = _expand_sum(name, replace(stage, sum_of=every_reward), config)
    total, column, weights = stages[name], stages[name].rename["score"], {}
    for task, alone in config.by_task.items():
        weights[task] = {f"{column}_{model}": weight for model, weight in by_task[task].items()}
        if alone.rollout.gives_rewards and column == "score":
            weights[task][ROLLOUT_SCORE] = 1.0
    return stages | {name: replace(total, args=total.args | {"by_task": weights})}


def _bind(name: str, stage: StageConfig, config: Config) -> Binding:
    op = _checked_op(name, stage, config)
    optional, writes = column_names(op.optional, config), column_names(op.writes, config)
    reads = (*ID_COLUMNS, *([TASK] if config.tasks else []), *column_names(op.reads, config), *optional, *stage.reads)
    if op.needs_old_logprobs and "old_logprobs" not in reads:
        reads, optional = (*reads, "old_logprobs"), (*optional, "old_logprobs")
    for column in stage.rename:
        if column not in (*reads, *writes):
            known = suggest(column, (*reads, *writes))
            raise Refusal(f"Stage '{name}' renames the column '{column}', which {stage.op} does not use. {known}")
    if op.role == "reward":
        reads = tuple(column for column in reads if not _is_of_another_text(column, stage))
    response = stage.rename.get("response_ids", "response_ids")
    prefix = "" if response == "response_ids" else f"{response}_"
    of_response = ["prompt_mask", *(name for name, column in INPUT_COLUMNS.items() if column.is_sampled)]
    rename = {column: prefix + column for column in of_response}
    rename |= {NORMALIZED: f"normalized_{stage.rename.get('score', 'score')}"} | stage.rename

    def renamed(columns: Iterable[str]) -> dict[str, str]:
        return {column: rename.get(column, column) for column in columns}

    bound = Binding(name, stage.op, stage.model, renamed(reads), renamed(writes), stage.args, **op.traits())
    for column in _model_inputs(bound, config):
        if column not in (*reads, *writes):
            reads += (column,)
            if not (column == ROUTED_EXPERTS and config.algorithm.replay_routing):  # without them, nothing is replayed
                optional += (column,)
    return replace(bound, reads=renamed(reads), optional=optional, is_own=op.built_in is None)


def _model_inputs(stage: Binding, config: Config) -> list[str]:
    """Return the columns of `ModelInput` that a stage's model gets, wherever another stage writes them."""
    if stage.needs == "sampling":
        return [name for name, column in INPUT_COLUMNS.items() if not column.is_sampled]
    if stage.needs not in ("logprobs", "values"):
        return [IMAGE_SPANS] if stage.trains else []  # a reward model that only scores is given text
    is_policy = stage.needs == "logprobs" and stage.model in config.workflow.sync.values()
    names = ["prompt_mask"]  # by which an engine parts a sample's sequences
    for name, column in INPUT_COLUMNS.items():
        is_idle = (column.policy_only and not is_policy) or (column.per == "response" and stage.needs == "values")
        if not is_idle:
            names.append(name)
    return names


def given_inputs(model: str, stages: list[Binding]) -> list[str]:
    """Return the columns of `ModelInput` that `model` gets from one of `stages` other than generation."""
    written = {column for stage in stages for column in stage.writes.values()}
    read = {own for stage in stages if stage.model == model for own, column in stage.reads.items() if column in written}
    return [name for name, column in INPUT_COLUMNS.items() if name in read - {IMAGE_SPANS} and not column.is_sampled]


def _checked_op(name: str, stage: StageConfig, config: Config) -> Stage:
    check_name(name, "stage")
    op = _op_of(name, stage)
    try:
        inspect.signature(op.function).bind(None, None, **stage.args)
    except TypeError as error:
        raise Refusal(f"Stage '{name}': its `args` do not suit {stage.op}(batch, context, ...): {error}.") from error
    if stage.model is not None and stage.model not in config.models:
        raise Refusal(f"Stage '{name}' names the model '{stage.model}'. {suggest(stage.model, config.models)}")
    if (op.needs or op.trains) and stage.model is None:
        raise Refusal(f"Stage '{name}' needs a model: add `model: NAME` to it.")
    if stage.model and not op.needs:
        raise Refusal(f"Stage '{name}' names a model, but {stage.op} declares no `needs`. Drop one or add the other.")
    for key in op.own_settings:
        keys = [known for known, *_ in walk(config)]
        if key not in keys:
            raise Refusal(f"Stage '{name}': {stage.op} declares '{key}', which is no setting. {suggest(key, keys)}")
    return op


def _op_of(name: str, stage: StageConfig) -> Stage:
    try:
        return find_op(stage.op)
    except Refusal as refusal:
        raise Refusal(f"Stage '{name}': {refusal}") from refusal


def _is_of_another_text(column: str, stage: StageConfig) -> bool:
    """Return whether `column` describes a text that a reward has renamed away, such as that text's token ids."""
    is_left_behind = column.removesuffix("_ids") in stage.rename and column not in (*stage.rename, *stage.reads)
    is_of_the_turns = column == "rollout_messages" and "response" in stage.rename and column not in stage.reads
    return is_left_behind or is_of_the_turns
