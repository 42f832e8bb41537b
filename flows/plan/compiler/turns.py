"""Makes a workflow multi-turn: `converse` samples in place of `generate`, and a rollout's reward adds to `score`."""

from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from conf.schema.workflow import StageConfig
from stages.ops.converse import CONVERSE
from stages.ops.registry import find_op
from stages.ops.reward import ROLLOUT_SCORE

Stages = dict[str, StageConfig]


def with_turns(stages: Stages, config: Config) -> Stages:
    """`stages` are those that are switched on, with their sums expanded."""
    samplers = [name for name, stage in stages.items() if stage.op in ("generate", CONVERSE) and not stage.rename]
    if not (config.rollout.is_multi_turn and samplers):
        return stages
    stages = stages | {samplers[0]: replace(stages[samplers[0]], op=CONVERSE)}
    return _with_own_reward(stages, config) if config.rollout.gives_rewards else stages


def require_turns(ops: set[str], config: Config) -> None:
    """`ops` are those of the training, or of the evaluation where nothing trains."""
    rollout = vars(config.rollout)
    given = [name for name in ("tools", "mcp_servers", "environment", "agent") if rollout[name]]
    if given and CONVERSE not in ops:
        raise Refusal(
            f"rollout.{given[0]} would do nothing: no stage of the workflow '{config.workflow.name}' samples with "
            "the op `generate` and no `rename`. For supervised data, list the tools in each row's column `tools`."
        )


def _with_own_reward(stages: Stages, config: Config) -> Stages:
    name = next((name for name, stage in stages.items() if _own_name_of_score(stage)), None)
    if name is None:
        return stages | {"rollout_reward": _sum_of({ROLLOUT_SCORE: 1.0})}
    stage = stages[name]
    if stage.op == "weighted_sum":
        return stages | {name: _sum_of({**stage.args["weights"], ROLLOUT_SCORE: 1.0})}
    model = config.models.get(stage.model or "")
    if model and not (model.path or model.is_callable):  # the workflow's reward is not set, and is not needed
        return stages | {name: _sum_of({ROLLOUT_SCORE: 1.0})}
    part = stage.model or "own"
    renamed = replace(stage, rename={**stage.rename, str(_own_name_of_score(stage)): f"score_{part}"})
    others = {other: stage for other, stage in stages.items() if other != name}
    return others | {f"{name}_{part}": renamed, name: _sum_of({f"score_{part}": 1.0, ROLLOUT_SCORE: 1.0})}


def _own_name_of_score(stage: StageConfig) -> str | None:
    return next((own for own in find_op(stage.op).writes if stage.rename.get(own, own) == "score"), None)


def _sum_of(weights: dict[str, float]) -> StageConfig:
    return StageConfig("weighted_sum", reads=list(weights), args={"weights": weights})
