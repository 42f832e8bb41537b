"""This module starts a run from a terminal or a program. What is slow to import is imported once it is needed."""

import logging
import re
import signal
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

from conf.errors import Refusal
from conf.from_python import as_setting, is_like_a_path, store_rows, with_converted_objects
from conf.given import typed_settings
from conf.load import Settings, load_config
from conf.loading.completion import HELD_OUT, anchor_paths, leave_the_experiments_data
from conf.schema import Config, ModelConfig
from conf.schema.reward import JudgeConfig
from flows.launch.arguments import run_command, settings_from_arguments
from flows.process.errors import printable
from flows.process.signals import Watchdog, stopped_by
from stages.ops.registry import find_op

log = logging.getLogger("rota")


def launch(
    config: Config | Settings,
    *,
    data: Any = None,
    eval_data: Any = None,
    reward: Any = None,
    progress: bool | None = None,
) -> Path:
    """Run or resume what `config` describes, and return the run directory, or raise `Refusal` or `RunFailed`.

    `config` may also be what `load_config` takes. `data` and `eval_data` are paths, lists of rows or `Dataset`s, and
    `reward` is a function, or a list or a dict of them. By default `progress` is shown unless the program has given
    the logger `rota` a handler.

    SIGTERM raises `Stopped`. If the run has not ended 24 s later, the process exits with status 1.
    """
    from flows.health.way_back import verdict
    from flows.report.terminal import in_a_notebook, showing_progress
    from flows.store.directory import RunDirectory
    from stages.user_code import forget_imported_files

    forget_imported_files()  # a notebook may have edited them since its last launch
    own = config_for(config, data, eval_data, reward)
    shows = not log.handlers if progress is None else progress
    with (
        showing_progress(not in_a_notebook()) if shows else nullcontext(),  # stdout is the program's
        stopped_by(signal.SIGTERM) as watchdog,
    ):
        path = _launch(own, watchdog)
        if ending := verdict(RunDirectory(path)):
            log.warning("%s", "\n".join(ending))
        return path


def launch_from_terminal(config: Config) -> None:
    from flows.report.terminal import showing_progress, summary
    from flows.store.directory import RunDirectory

    with showing_progress(), stopped_by(signal.SIGINT, signal.SIGTERM) as watchdog:
        path = _launch(config, watchdog)
    print(printable(summary(RunDirectory(path))))


def train_command(command: str, description: str | None, workflow: str | None = None) -> NoReturn:
    def main() -> None:
        settings = settings_from_arguments(command, description, workflow)
        if isinstance(settings, Config):
            launch_from_terminal(settings)
        else:
            from flows.launch.sweep import run_sweep

            run_sweep(settings, launch_from_terminal)

    run_command(main)


def _launch(config: Config, watchdog: Watchdog) -> Path:
    from flows.ui.api import prefect_api, spare_server

    with spare_server() as spare:  # it takes longest to start, and needs nothing of the run
        from flows.report.terminal import activity

        activity.update("checking the settings, and reading the data and the models")
        from flows.launch.head_start import HeadStart
        from flows.launch.session import start_or_resume, start_workers
        from flows.runtime.inputs import ResolvedRun

        def train(resolved: ResolvedRun, head_start: HeadStart) -> None:
            activity.update("starting the workers")
            log.info("Starting the workers.")
            with ExitStack() as server, ExitStack() as slots:
                workers = slots.enter_context(start_workers(resolved, head_start))
                api = server.enter_context(prefect_api(spare))  # this imports Prefect, while the workers import torch
                from flows.launch.flow_run import run_as_flow

                run_as_flow(resolved, workers, api, slots.close)

        return start_or_resume(config, watchdog, train)


def config_for(settings: Config | Settings, data: Any, eval_data: Any, reward: Any) -> Config:
    """Return the settings of a `launch`. The caller's own `Config` stays as it is."""
    config = settings if isinstance(settings, Config) else load_config(settings)
    config = deepcopy(with_converted_objects(config, as_setting))  # a data set or a function may not survive a copy
    runtime = config.runtime
    if data is not None:
        runtime.data_path = _as_source("runtime.data_path", data)
    if isinstance(eval_data, Mapping):
        runtime.eval_data_path = None
        runtime.eval_sets = {name: _as_source(f"runtime.eval_sets.{name}", rows) for name, rows in eval_data.items()}
    elif eval_data is not None:
        runtime.eval_data_path = _as_source("runtime.eval_data_path", eval_data)
    if eval_data is not None:
        config.typed |= {HELD_OUT}
    if reward is not None:
        _set_rewards(config, reward)
    if any(given is not None for given in (data, eval_data, reward)):
        anchor_paths(config)
    leave_the_experiments_data(config)
    return config


def _as_source(key: str, data: Any) -> Any:
    """Return `data` as a setting. Here a list of texts is a list of prompts, unless each is like a path."""
    is_texts = isinstance(data, list | tuple) and all(isinstance(row, str) for row in data)
    if is_texts and not (data and all(map(is_like_a_path, data))):
        return store_rows(key, data)
    return as_setting(key, data)


def _set_rewards(config: Config, reward: Any) -> None:
    """Set the rewards. Several are summed, with the weights that `algorithm.rewards` has for their names, or 1."""
    if isinstance(reward, list | tuple):
        reward = _by_name(reward)
    is_several = isinstance(reward, Mapping)
    functions = reward if is_several else {"reward": reward}
    if not functions:
        raise Refusal("`reward` is empty. Give a function, or a list or a dict of them.")
    stages = [stage for part in (config.workflow.stages, config.workflow.eval) for stage in part.values()]
    for name, function in functions.items():
        if not (callable(function) or isinstance(function, str)) or hasattr(function, "save_pretrained"):
            raise Refusal(f"A reward cannot be a {type(function).__name__}. For a model, set models.reward.path.")
        model = config.models.setdefault(name, ModelConfig())
        if any(stage.model == name and find_op(stage.op).role != "reward" for stage in stages):
            raise Refusal(f"A reward cannot be named '{name}', which is another model of the workflow.")
        if model.is_callable:  # what it replaces takes its arguments with it
            model.call.args = {}
        model.judge = JudgeConfig()
        model.function, model.path, model.url = as_setting(f"models.{name}.function", function), None, None
    if is_several:
        weights = config.algorithm.rewards
        written = {name: weights[name] for name in weights if name not in config.implied_rewards}
        config.algorithm.rewards = dict.fromkeys(functions, 1.0) | written
        if _has_typed_a_reward(config):
            config.algorithm.rewards.setdefault("reward", 1.0)
        elif "reward" not in config.algorithm.rewards and "reward" in config.models:
            config.models["reward"] = ModelConfig()  # an experiment's, which these replace
        for key, source in config.workflow.links.items():
            if source == "algorithm.rewards":
                _, part, stage, _ = key.split(".")
                getattr(config.workflow, part)[stage].sum_of = dict(config.algorithm.rewards)


def _has_typed_a_reward(config: Config) -> bool:
    typed, model = typed_settings(config), config.models.get("reward")
    return any(f"models.reward.{name}" in typed and getattr(model, name) for name in ("path", "function", "url"))


def _by_name(functions: Any) -> dict[str, Any]:
    """Name the functions as TRL does. A lambda, or a second function of one name, gets a number."""
    named: dict[str, Any] = {}
    for number, function in enumerate(functions, 1):
        inner = getattr(function, "func", function)
        name = function.rpartition(":")[2] if isinstance(function, str) else getattr(inner, "__name__", "")
        is_usable = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name not in named
        named[name if is_usable else f"reward_{number}"] = function
    return named
