"""In a multi-turn run, `converse` samples in place of `generate`, and a rollout's own reward is added to `score`."""

from collections.abc import Iterable
from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.workflow import StageConfig
from stages.ops.registry import find_op
from stages.ops.reward import ROLLOUT_SCORE
from stages.stage import Binding, column_names

Stages = dict[str, StageConfig]


def with_turns(stages: Stages, config: Config) -> Stages:
    """Return `stages` with the turns of `config.rollout`. They must be switched on, and have their sums expanded."""
    ops = {name: find_op(stage.op) for name, stage in stages.items()}
    samplers = [name for name in ops if ops[name].role in ("generation", "conversation") and not stages[name].rename]
    sampler = samplers[0] if samplers and config.is_multi_turn else None
    for name, op in ops.items():
        if (name == sampler or op.role == "conversation") and op.built_in is not op:
            raise Refusal(
                f"Stage '{name}' samples with {stages[name].op}, which would never be called: with tools, an "
                "environment or an agent, the driver asks the generator for each turn as it comes due.\n"
                "Use the op `generate` here, and work on the finished rollouts in a stage that reads their columns."
            )
    if sampler is None:
        return stages
    stages = stages | {sampler: replace(stages[sampler], op="converse")}
    return _with_rollout_reward(stages, config) if config.rollouts_give_rewards else stages


def require_turns(stages: Iterable[Binding], config: Config) -> None:
    """Refuse multi-turn settings that none of `stages` would use."""
    names = ("tools", "mcp_servers", "environment", "agent", "harness", "harbor")
    given = [name for name in names if any(vars(rollout)[name] for rollout in config.rollouts)]
    if given and not any(stage.role == "conversation" for stage in stages):
        raise Refusal(
            f"rollout.{given[0]} would do nothing: no stage of the workflow '{config.workflow.name}' samples with "
            "the op `generate` and no `rename`. For supervised data, list the tools in each row's column `tools`."
        )


def _with_rollout_reward(stages: Stages, config: Config) -> Stages:
    name = next((name for name, stage in stages.items() if _own_name_of_score(stage, config)), None)
    if name is None:
        return stages | {"rollout_reward": _sum_of({ROLLOUT_SCORE: 1.0})}
    stage = stages[name]
    op = find_op(stage.op)
    if op.role == "sum":
        args = stage.args | {"weights": {**stage.args.get("weights", {}), ROLLOUT_SCORE: 1.0}}
        return stages | {name: replace(stage, reads=[*stage.reads, ROLLOUT_SCORE], args=args)}
    model = config.models.get(stage.model or "")
    if model and not (model.path or model.is_callable):  # the workflow's reward is not set, and is not needed
        if op.built_in is not op:
            raise Refusal(
                f"Stage '{name}' would never call {stage.op}, since models.{stage.model} has no path, function or "
                "url. Set one, or leave the stage out: the rollout's own reward needs none."
            )
        return stages | {name: _sum_of({ROLLOUT_SCORE: 1.0})}
    part = stage.model or "own"
    renamed = replace(stage, rename={**stage.rename, str(_own_name_of_score(stage, config)): f"score_{part}"})
    others = {other: stage for other, stage in stages.items() if other != name}
    return others | {f"{name}_{part}": renamed, name: _sum_of({f"score_{part}": 1.0, ROLLOUT_SCORE: 1.0})}


def _own_name_of_score(stage: StageConfig, config: Config) -> str | None:
    writes = column_names(find_op(stage.op).writes, config)
    return next((own for own in writes if stage.rename.get(own, own) == "score"), None)


def _sum_of(weights: dict[str, float]) -> StageConfig:
    return StageConfig("weighted_sum", reads=list(weights), args={"weights": weights})
