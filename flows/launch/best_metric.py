"""Holds `workflow.best` against the metrics that the plan's stages declare."""

from difflib import get_close_matches
from fnmatch import fnmatchcase

from conf.errors import Refusal, suggest
from conf.schema import Config
from flows.launch.run_data import evaluated_paths
from flows.plan.types import Graph, Plan
from flows.runtime.metrics import LOOP_METRICS
from stages.ops.registry import find_op

ROUND_METRICS = ("rounds", "groups_*", "staleness_max", "stale_token_fraction")
MISSPELT = 0.92  # a name that is this like a known one is no extra of a reward


def check_best_metric(config: Config, plan: Plan) -> None:
    """Refuse a `workflow.best` that no episode would log."""
    name, held_out = config.workflow.best.removeprefix("-"), list(evaluated_paths(config, plan))
    if name.startswith("eval_") and not held_out:  # flows/plan/compiler/unused.py speaks of that
        return
    known = {*LOOP_METRICS, *(ROUND_METRICS if plan.rounds else ())}
    if not name.startswith("eval_"):
        known |= _declared(plan.graphs["train"], config)
    evaluated = _declared(plan.graphs["eval"], config)
    known |= {f"{phase}_{metric}" for phase in {"eval", *held_out} for metric in evaluated if held_out}
    whole_names = {metric for metric in known if "*" not in metric}
    if name in whole_names:
        return
    patterns = known - whole_names
    has_own_op = bool(patterns & {"*", "eval_*"})  # which has not said what it logs
    is_misspelt = not has_own_op and get_close_matches(name, whole_names, cutoff=MISSPELT)
    if is_misspelt or not any(fnmatchcase(name, pattern) for pattern in patterns):
        raise Refusal(f"workflow.best is '{name}', which is no metric of this run. {suggest(name, whole_names)}")


def _declared(graph: Graph, config: Config) -> set[str]:
    """Where stages log the same name, it may also have a stage's name in front."""
    by_stage = {}
    for name, node in graph.items():
        logs = find_op(node.stage.op).logs
        by_stage[name] = set(logs(config, node.stage) if callable(logs) else logs)
    names = set[str]().union(*by_stage.values())
    for stage, own in by_stage.items():
        others = set(LOOP_METRICS).union(*(logs for other, logs in by_stage.items() if other != stage))
        names |= {f"{stage}_{metric}" for metric in own if metric in others or "*" in others}
    return names
