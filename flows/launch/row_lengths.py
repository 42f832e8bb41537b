"""This module measures the rows for a plan that comes before a launch has read them: `flows.plan`, or a search."""

from contextlib import ExitStack, closing
from dataclasses import replace

from conf.schema import Config, ModelConfig
from conf.schema.data import RowLengths
from conf.schema.lm_eval import benchmark_task
from conf.tasks import held_out_paths, training_paths
from flows.launch.benchmarks import load_benchmarks, with_room_for
from flows.launch.run_data import read_run_data
from flows.launch.user_code import with_tools
from flows.plan.estimates.lengths import lengths_are_assumed
from stages.data.files import is_at_hand
from stages.data.lengths import token_models
from stages.model_files.folders import folder_at_hand, is_on_hub
from stages.rollout.processes import UserCode


def measured_rows(config: Config, may_download: bool) -> RowLengths | None:
    """Return the lengths of the run's rows, or None if they or their tokenizer are not at hand."""
    runtime, trains = config.runtime, bool(config.workflow.stages)
    evaluated = held_out_paths(config) if runtime.eval_episode_interval or not trains else {}
    paths = [path for path in evaluated.values() if benchmark_task(path) is None]
    paths += [training_paths(config)] if trains or not evaluated else []
    owner = next(iter(token_models(config)), None)
    if not owner or not all(is_at_hand(path, may_download) for path in paths):
        return None
    if not (may_download or _has_tokenizer_at_hand(owner)):
        return None
    data = read_run_data(config, owner, evaluated, trains)
    with ExitStack() as stack:
        with_code = {task: alone for task, alone in config.by_task.items() if alone.rollout.is_multi_turn}
        codes = {task: stack.enter_context(closing(UserCode(alone))) for task, alone in with_code.items()}
        lengths = with_tools(config, data, codes)
    return with_room_for(load_benchmarks(config, owner, evaluated, may_download), lengths)


def without_assumed_lengths(config: Config) -> Config:
    """Return settings for the checks that come before the data, which a guess at its lengths must not fail."""
    return replace(config, row_lengths=RowLengths()) if lengths_are_assumed(config) else config


def _has_tokenizer_at_hand(model: ModelConfig) -> bool:
    folder = folder_at_hand(model)
    return any(folder.glob("tokenizer*")) if folder else not is_on_hub(model)
