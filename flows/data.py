"""Show the data as it was read: its layout, its lengths, and the first rows as the model will see them."""

import sys
from contextlib import closing

from conf.schema import Config
from conf.tasks import check_tasks, naming_task, task_settings
from flows.launch.arguments import config_from_arguments, run_command
from stages.data.preview import print_preview
from stages.rollout.processes import UserCode


def main() -> None:
    config = config_from_arguments("flows.data", __doc__)
    check_tasks(config)
    for task, alone in (task_settings(config) or {"": config}).items():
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


if __name__ == "__main__":
    run_command(main)
