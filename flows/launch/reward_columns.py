"""Refuses, before launch, a reward with a parameter that the data cannot fill."""

import logging

from flows.plan.types import Plan
from stages.data.dataset import Dataset
from stages.rewards.columns import check_columns, idle_settings

log = logging.getLogger("rota")


def check_reward_columns(plan: Plan, datasets: dict[str, Dataset]) -> None:
    """`datasets` are by their keys under `runtime`. Only the rewards that score a set are held against it."""
    for name, placed in plan.models.items():
        for warning in idle_settings(name, placed.spec.settings):
            log.warning("%s", warning)
    for setting, data in datasets.items():
        graph = plan.graphs["train" if setting == "data_path" else "eval"]
        models = dict.fromkeys(str(node.stage.model) for node in graph.values() if node.stage.op == "score")
        has_environment = any("rollout_environment" in node.stage.writes for node in graph.values())
        given = {"environments": None} if has_environment else {}  # TRL's name for them
        for name in models:
            rows = (data.examples([index])[0].row | given for index in range(len(data)))
            for warning in check_columns(name, plan.models[name].spec.settings, rows, f"the data in runtime.{setting}"):
                log.warning("%s", warning)
