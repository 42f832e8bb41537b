"""This module completes loaded settings: their paths, their judges, and what an experiment says of its own data."""

import glob
import json
import os
import shutil
import unicodedata
from pathlib import Path
from typing import Any

from omegaconf import Container, OmegaConf

from conf.errors import Refusal, suggest
from conf.keys import is_url, look_up
from conf.schema import Config, ModelConfig
from conf.schema.lm_eval import PREFIX, TASK_FILES, benchmark_task
from conf.schema.reward import OPENAI_KEY, JudgeConfig
from conf.schema.rollout import RolloutConfig
from conf.schema.sandbox import SandboxConfig
from conf.schema.setting import values_of
from conf.text_files import decoded

MAX_RUBRIC_BYTES = 2**20
MOST_VERDICTS = 101  # for a model of the run, which weighs each of them
TEXT_SUFFIXES = (".txt", ".md")
TRAINING, HELD_OUT = "runtime.data_path", "runtime.eval_data_path"
ROW_LIMITS, HELD_OUT_LIMIT = ("data.max_prompt_tokens", "data.max_tokens"), "data.eval_limit"
KEYS = (TRAINING, HELD_OUT, *ROW_LIMITS, HELD_OUT_LIMIT)
# Hydra does not say which file a value came from. A marked one that survives composition is the experiment's.
MARK = "shipped with Rota: "


def anchor_paths(config: Config) -> None:
    """Make local paths absolute, so that workers and a later resume find them from any folder."""
    runtime = config.runtime
    runtime.data_path = _anchored_data(runtime.data_path)
    runtime.eval_data_path = _anchored_data(runtime.eval_data_path)
    runtime.eval_sets = {name: _anchored_set(path) for name, path in runtime.eval_sets.items()}
    config.lm_eval.include_path = config.lm_eval.include_path and _absolute(config.lm_eval.include_path)
    runtime.output_dir = runtime.output_dir and _absolute(runtime.output_dir)
    runtime.scratch_dir = runtime.scratch_dir and _absolute(runtime.scratch_dir)
    config.plan.calibrate_from = config.plan.calibrate_from and _absolute(config.plan.calibrate_from)
    if config.data.chat_template and os.path.isfile(_absolute(config.data.chat_template)):
        config.data.chat_template = _absolute(config.data.chat_template)
    for model in config.models.values():
        model.path = _anchored(model.path)
        model.function = model.function and _anchored_code(model.function)
    for stage in (*config.workflow.stages.values(), *config.workflow.eval.values()):
        stage.op = _anchored_code(stage.op)
    config.algorithm.loss = _anchored_code(config.algorithm.loss)
    _anchor_rollout(config.rollout)
    _anchor_sandbox(config.sandbox)
    for task in config.tasks.values():
        task.data_path, task.eval_data_path = _anchored_data(task.data_path), _anchored_data(task.eval_data_path)
        _anchor_rollout(task.rollout)


def _anchor_rollout(rollout: RolloutConfig) -> None:
    rollout.tools = rollout.tools and list(map(_anchored_code, rollout.tools))
    rollout.environment = rollout.environment and _anchored_code(rollout.environment)
    rollout.agent = rollout.agent and _anchored_code(rollout.agent)
    rollout.harbor = rollout.harbor and _absolute(rollout.harbor)
    for server in (rollout.mcp_servers or {}).values():
        if isinstance(server, dict) and "command" in server:  # its `args` may name files
            server["cwd"] = _absolute(str(server.get("cwd") or "."))


def _anchor_sandbox(sandbox: SandboxConfig) -> None:
    sandbox.backend, sandbox.read_only = _anchored_code(sandbox.backend), list(map(_absolute, sandbox.read_only))
    sandbox.image = _anchored(sandbox.image) if sandbox.backend == "apptainer" else sandbox.image
    if sandbox.python and sandbox.backend == "bubblewrap":  # any other finds it in its image
        sandbox.python = _absolute(shutil.which(sandbox.python) or sandbox.python)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _anchored_set(source: Any) -> Any:
    task = benchmark_task(source)
    if task is None:
        return _anchored_data(source)
    return PREFIX + _absolute(task) if task.endswith(TASK_FILES) else source


def _anchored_data(value: Any) -> Any:
    """Anchor each source. `a.jsonl,b.jsonl` is a list, unless a file has that name."""
    value = _anchored(value)
    if isinstance(value, str) and "," in value and not next(glob.iglob(value), None) and not os.path.exists(value):
        return _anchored([part.strip() for part in value.split(",")])
    return value


def _anchored(value: Any) -> Any:
    """Make a path absolute if it exists here. Anything else may be a hub name, and stays as it is."""
    if isinstance(value, list):
        return [_anchored(item) for item in value]
    if isinstance(value, str) and value:
        path = _absolute(value)
        return path if os.path.exists(path) or next(glob.iglob(path, recursive=True), None) else value
    return value


def _anchored_code(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    return f"{_absolute(file)}:{name}" if file.endswith(".py") and not is_url(reference) else reference


def settle_judges(config: Config) -> None:
    for name, model in config.models.items():
        # A file that an earlier release's `--cfg job` printed has that key for every model, judge or not.
        if model.judge not in (JudgeConfig(), JudgeConfig(api_key_env=OPENAI_KEY)):
            _settle(f"models.{name}", model, config)


def _settle(key: str, model: ModelConfig, config: Config) -> None:
    judge = model.judge
    judge.rubric = _rubric_text(judge.rubric or "", f"{key}.judge.rubric")
    if not judge.rubric.strip():
        raise Refusal(f"{key} is set up as a judge. Set {key}.judge.rubric to what it judges by, as text or a file.")
    if model.function:
        raise Refusal(f"{key} has both a judge and a function. Remove one, as with {key}.function=null.")
    if judge.min_score >= judge.max_score:
        raise Refusal(f"{key}.judge.min_score is {judge.min_score}; it must be below max_score, {judge.max_score}.")
    if judge.group and config.workflow.stages and config.workflow.samples_per_prompt == 1:
        raise Refusal(f"{key}.judge.group compares the responses to one prompt, and workflow.samples_per_prompt is 1.")
    if model.url:
        return
    if judge.max_score - judge.min_score >= MOST_VERDICTS:
        raise Refusal(f"{key}.judge: a model of the run weighs every score of its scale, and takes {MOST_VERDICTS}.")
    if judge.model:
        if judge.model not in config.models:
            raise Refusal(
                f"{key}.judge.model is '{judge.model}', which is no model of the run. "
                f"{suggest(judge.model, config.models)} For an endpoint's model, set {key}.url too."
            )
        model.path = config.models[judge.model].path


def _rubric_text(given: str, key: str) -> str:
    """Return a rubric as text, which the run stores so that it needs the file no more."""
    file = Path(os.path.expanduser(given))
    looks_like_a_file = len(given.split()) == 1 and ("/" in given or given.lower().endswith(TEXT_SUFFIXES))
    if not (looks_like_a_file or os.path.isfile(file)):
        return given
    try:
        if file.stat().st_size > MAX_RUBRIC_BYTES:
            raise Refusal(f"{key}: '{file}' has over {MAX_RUBRIC_BYTES:,} bytes, which is the limit.")
        content = file.read_bytes()
    except OSError as error:
        raise Refusal(f"{key}: '{file}' cannot be read: {error.strerror}.") from None
    text = decoded(content, f"{key}: '{file}'")
    return "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).splitlines()).strip()


def share_sources(config: Config) -> None:
    """Give the models with one `path` the same `revision` and `trust_remote_code`."""
    for model in config.models.values():
        alike = [other for other in config.models.values() if other.path == model.path]
        model.revision = model.revision or next((other.revision for other in alike if other.revision), None)
        model.trust_remote_code = any(other.trust_remote_code for other in alike)


def marked(experiment: Container) -> Container:
    tree: Any = OmegaConf.to_container(experiment)
    for section, name in (key.split(".") for key in KEYS):
        if name in tree.get(section, {}):
            tree[section][name] = MARK + json.dumps(tree[section][name])
    return OmegaConf.create(dict(tree))


def remove_marks(tree: dict[Any, Any]) -> dict[str, Any]:
    """Restore the marked values in composed settings, and return them by key."""
    shipped = {}
    for key in KEYS:
        (section, name), value = key.split("."), look_up(tree, key)
        if isinstance(value, str) and value.startswith(MARK):
            tree[section][name] = shipped[key] = json.loads(value.removeprefix(MARK))
    return shipped


def leave_the_experiments_data(config: Config) -> None:
    """Unset the experiment's held-out rows and its limits on rows, where the user has named other data."""
    runtime, values = config.runtime, values_of(config)
    shipped = {key: value for key, value in config.of_the_experiment.items() if key not in config.typed}
    follows = shipped.get(HELD_OUT) == f"${{{TRAINING}}}" and runtime.eval_data_path == config.as_loaded.get(TRAINING)
    shipped = {key: value for key, value in shipped.items() if values[key] == value}
    if config.rollout.harbor and runtime.data_path == shipped.get(TRAINING):
        runtime.data_path = config.rollout.harbor
    own_training = runtime.data_path != config.of_the_experiment.get(TRAINING) and is_the_users(runtime.data_path)
    own_training |= any(is_the_users(task.data_path) for task in config.tasks.values())
    own_held_out = bool(runtime.eval_sets) or not (HELD_OUT in shipped or follows)

    unset: list[str] = []
    if own_training or (own_held_out and not config.workflow.stages):
        unset += ROW_LIMITS
    if own_training or own_held_out:
        unset.append(HELD_OUT_LIMIT)
    if own_training:
        unset.append(HELD_OUT)
    for section, name in (key.split(".") for key in unset if key in shipped):
        setattr(getattr(config, section), name, None)
    if own_training and follows:
        runtime.eval_data_path = runtime.data_path if _may_have_splits(runtime.data_path) else None


def is_the_users(source: Any) -> bool:
    return bool(source) and not str(source).startswith("builtin:")


def _may_have_splits(source: Any) -> bool:
    """Return whether `source` is a folder or a hub data set. A file or a glob would give the training rows again."""
    return isinstance(source, str) and (os.path.isdir(source) or not (os.path.isabs(source) or "@" in source))
