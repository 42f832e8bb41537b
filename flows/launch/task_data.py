"""This module says which files hold each task's rows, and checks that the shared ones are routed."""

from conf.schema import Config
from conf.tasks import is_routed
from stages.data.routing import require_one_task_each


def shares_its_file(config: Config, task: str, phase: str) -> bool:
    """Return whether the task picks its rows of `phase` from a file of the run's, which may have none for it."""
    own = config.tasks[task]
    return is_routed(own) if phase == "train" else bool(own.data.where and not (phase == "eval" and own.eval_data_path))


def require_routes(config: Config, phase: str) -> None:
    """Refuse a row of the run's own files that not exactly one task takes."""
    runtime = config.runtime
    paths = {"train": runtime.data_path, "eval": runtime.eval_data_path}
    path = paths[phase] if phase in paths else runtime.eval_sets[phase.removeprefix("eval_")]
    wheres = {name: task.data.where for name, task in config.tasks.items() if shares_its_file(config, name, phase)}
    if path and wheres:
        require_one_task_each(path, config.data, wheres, held_out=phase != "train")
