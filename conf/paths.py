"""Makes local paths absolute, so that workers and a later resume find them from any folder."""

import glob
import os
from typing import Any

from conf.schema import Config


def anchor_paths(config: Config) -> None:
    runtime = config.runtime
    runtime.data_path = _anchored_data(runtime.data_path)
    runtime.eval_data_path = _anchored_data(runtime.eval_data_path)
    runtime.eval_sets = {name: _anchored_data(path) for name, path in runtime.eval_sets.items()}
    runtime.output_dir = runtime.output_dir and _absolute(runtime.output_dir)
    runtime.scratch_dir = runtime.scratch_dir and _absolute(runtime.scratch_dir)
    config.plan.calibrate_from = config.plan.calibrate_from and _absolute(config.plan.calibrate_from)
    config.data.chat_template = _anchored_file(config.data.chat_template)
    for model in config.models.values():
        model.path = _anchored(model.path)
        model.function = model.function and _anchored_code(model.function)
    for stage in (*config.workflow.stages.values(), *config.workflow.eval.values()):
        stage.op = _anchored_code(stage.op)
    config.algorithm.loss = _anchored_code(config.algorithm.loss)
    rollout = config.rollout
    rollout.tools = list(map(_anchored_code, rollout.tools))
    rollout.environment = rollout.environment and _anchored_code(rollout.environment)
    rollout.agent = rollout.agent and _anchored_code(rollout.agent)
    for server in rollout.mcp_servers.values():
        if isinstance(server, dict) and "command" in server:  # its `args` may name files
            server["cwd"] = _absolute(str(server.get("cwd") or "."))


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _anchored_data(value: Any) -> Any:
    """`a.jsonl,b.jsonl` is a list, unless a file has that name."""
    value = _anchored(value)
    if isinstance(value, str) and "," in value and not next(glob.iglob(value), None) and not os.path.exists(value):
        return _anchored([part.strip() for part in value.split(",")])
    return value


def _anchored(value: Any) -> Any:
    """What matches nothing here may be a hub name, and stays as it is."""
    if isinstance(value, list):
        return [_anchored(item) for item in value]
    if isinstance(value, str) and value:
        path = _absolute(value)
        return path if os.path.exists(path) or next(glob.iglob(path, recursive=True), None) else value
    return value


def _anchored_file(value: str | None) -> str | None:
    return _absolute(value) if value and os.path.isfile(_absolute(value)) else value


def _anchored_code(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    return f"{_absolute(file)}:{name}" if file.endswith(".py") else reference
