"""`show_data` prints a run's training data for `flows.data`, task by task and with each task's tools."""

import sys
from contextlib import closing

from conf.schema import Config
from conf.tasks import check_tasks, each_task, naming_task
from stages.data.preview import print_preview
from stages.rollout.processes import UserCode


def show_data(config: Config) -> None:
    check_tasks(config)
    for task, alone in each_task(config).items():
        if task:  # JSON lines stay alone on standard output
            print(f"Task {task}", file=sys.stderr if config.data.preview == "jsonl" else sys.stdout, flush=True)
        with naming_task(config, task):
            _show(alone)


def _show(config: Config) -> None:
    if not config.rollout.is_multi_turn:
        print_preview(config)
        return
    with closing(UserCode(config)) as code:
        described = code.described
    print_preview(config, lambda row: described.tools_of.get(described.environment_of(row), []))
