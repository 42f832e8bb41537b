"""This module lays a user's changes over a run's settings, and finds the stages that give its scores."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from conf.errors import Refusal
from conf.load import reload_config
from conf.redaction import REDACTED
from conf.schema import Config
from conf.schema.data import RowLengths
from conf.schema.rollout import RolloutConfig
from conf.schema.setting import values_of
from flows.launch.checks import naming
from flows.launch.pinning import with_pins
from flows.launch.run_data import require_sight
from flows.plan.compiler.compile import stage_graphs
from flows.plan.compiler.models import resolve_models
from flows.plan.compiler.rounds import part_of
from flows.plan.compiler.unused import idle_settings
from flows.plan.hardware import compile_on
from flows.plan.types import Graph, Hardware
from flows.report.sample_rows import images_of
from flows.rescore.columns import StoredSample
from flows.store.code import code_references, with_stored_objects
from flows.store.directory import RunDirectory
from stages.engines.base import ModelSpec
from stages.images.references import has_images
from stages.models.checks import check_model
from stages.rewards.checks import check_settings as check_call_settings
from stages.rewards.functions import load_reward

# The settings that scoring reads, beside those of the rewards' own entries in `models`.
OF_SCORING = re.compile(
    r"(tasks\.\w+\.|algorithm\.)rewards|workflow\.(stages|eval)\..+|cluster\.device|sandbox\..+"
    r"|runtime\.(seed|chunk_size|generation_batch_size|max_tokens_per_pass|start_timeout_s|step_timeout_s)"
    r"|(tasks\.\w+|runtime)\.(data_path|eval_data_path|eval_sets)"  # where the rows are that were stored cut
)


def rescoring_config(directory: RunDirectory, overrides: Sequence[str]) -> Config:
    directory.require_marker()
    config = reload_config(directory.settings(), overrides)
    # No rollout is made, so its code may be gone.
    restored = with_stored_objects(replace(config, rollout=RolloutConfig(), tasks={}), directory)
    config = replace(restored, rollout=config.rollout, tasks=config.tasks)
    if any(Path(reference).is_relative_to(directory.path) for reference in code_references(config).values()):
        _write_no_bytecode()
    if directory.metadata().images:
        config = replace(config, row_lengths=RowLengths(expects_images=True))
    return with_pins(config, directory.metadata().without_models(config.typed).pinned)


def scoring_stages(config: Config, phase: str) -> tuple[Graph, dict[str, ModelSpec]]:
    """Return the stages between the responses and `score`, and their models."""
    graphs = stage_graphs(config, Hardware("cpu"))
    graph = graphs["train" if phase == "train" else "eval"]
    wanted = {name for name, node in graph.items() if "score" in node.stage.writes.values()}
    if not (wanted and any(node.stage.needs == "sampling" for node in graph.values())):
        raise Refusal(f"The workflow '{config.workflow.name}' gives no reward to responses that it samples.")
    for name in reversed(graph):
        if name in wanted:
            wanted |= {producer for producer in graph[name].producers if graph[producer].stage.needs != "sampling"}
    stages = [node.stage for one in graphs.values() for node in one.values()]
    specs = resolve_models(stages, config, Hardware("cpu"))
    graph = part_of(graph, [name for name in graph if name in wanted])
    for name, node in graph.items():
        spec = specs.get(node.stage.model or "")
        if spec and (spec.trains or spec.source):
            raise Refusal(f"Stage '{name}' needs '{spec.name}' as it was in each episode, which is not stored.")
    return graph, {name: spec for name, spec in specs.items() if any(n.stage.model == name for n in graph.values())}


def check_settings(config: Config, asked: set[str], tasks: Collection[str]) -> None:
    """Refuse a typed setting that would change no score, and a secret that one of the `asked` models lacks."""
    if "algorithm.rewards" in config.typed and all(task and config.tasks[task].rewards for task in tasks):
        raise Refusal("algorithm.rewards has no effect: each task has its own. Set tasks.NAME.rewards.")
    for key, value in values_of(config).items():
        section, name, *_ = *key.split("."), ""
        is_of_a_reward = section == "models" and name in asked
        if key in config.typed and section == "tasks" and name not in tasks:
            raise Refusal(f"{key} has no effect: --task names another task.")
        if key in config.typed and not (is_of_a_reward or OF_SCORING.fullmatch(key)):
            reason = "the responses are stored, and only their rewards are computed again"
            if section == "models":
                weights = "tasks.NAME.rewards" if config.tasks else "algorithm.rewards"
                reason = f"'{name}' is not asked about these samples. To count it, add +{weights}.{name}=WEIGHT"
            raise Refusal(f"{key} has no effect: {reason}.")
        if is_of_a_reward and REDACTED in str(value):
            raise Refusal(f"{key} held a secret, which was not stored. Give it again: {key}=...")


def check_rewards(config: Config, specs: Iterable[ModelSpec], directory: RunDirectory) -> None:
    """Refuse what a launch would of these rewards, such as a `path` beside the `function` that takes its place."""
    for spec in specs:
        check_call_settings(spec.name, spec.settings, config.typed)
        with naming(spec):
            check_model(spec)
    if any(key.startswith("models.") for key in config.typed) and directory.has_plan():
        plan = compile_on(config, Hardware.from_json(directory.plan()["hardware"]))
        if refused := idle_settings(config, plan, settled=set()).refused:
            raise Refusal("\n".join(refused))


def check_images(config: Config, spec: ModelSpec, samples: list[StoredSample], directory: RunDirectory) -> None:
    """Refuse a reward that cannot take the samples' images, or that would get some which the run has lost."""
    key, given = f"models.{spec.name}.see_images", config.models[spec.name]
    if not config.has_images and key in config.typed and not given.see_images:
        raise Refusal(f"{key} has no effect: the run has no images.")
    if not (config.has_images and given.see_images):
        return
    of_the_data = ("row",) if config.rollout.gives_rewards else ("row", "prompt")
    if any(has_images(sample.get(name)) for sample in samples for name in of_the_data):
        require_sight(replace(config, row_lengths=RowLengths(image_tokens=1)), [replace(spec, settings=given)])
    if not (load_reward(given).takes_images if spec.is_callable else spec.sees_images):
        return
    for sample in samples:
        for image in images_of(sample.get("prompt"), sample.get("rollout_messages"), sample.get("row")):
            if image.digest not in directory.images:
                raise Refusal(
                    f"'{directory.images.folder / image.digest}' is missing, and '{spec.name}' would be given that "
                    f"image. To score the text alone, set {key}=false."
                )


def _write_no_bytecode() -> None:
    """Keep Python, here and in a reward's process, from writing beside the run's copies of the code."""
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
