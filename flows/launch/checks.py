"""The one judge of what can run. `flows.plan` and a launch both ask it, with whatever files are at hand."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from conf.chatlearn.importer import left_to_carry_over
from conf.errors import Refusal
from conf.given import given_settings, own_settings
from conf.schema import Config
from conf.schema.setting import values_of
from flows.cluster.devices import profile_script
from flows.launch.best_metric import check_best_metric
from flows.launch.disk import disk_shortfalls
from flows.launch.run_data import check_set_names, evaluated_paths, held_out_paths, setting_of
from flows.plan.compiler.unused import idle_settings
from flows.plan.estimates.shapes import find_shape, find_shapes
from flows.plan.types import Hardware, Plan
from flows.report.trackers import check_trackers
from stages.backends.sglang import check_compilers, check_sglang
from stages.backends.sglang.interpreter import named_python
from stages.chat.loading import template_options
from stages.data.sources import check_source
from stages.engines.base import ModelSpec
from stages.metrics.profiler import check_profile
from stages.models.checks import (
    check_architectures,
    check_lengths,
    check_model,
    check_sequence_parallelism,
    check_vocabularies,
    replays_routing,
)
from stages.rewards.engine import check_callable


def check_run(config: Config, plan: Plan, weights: Literal["skip", "as_stored", "converted"]) -> None:
    """Refuses what could run nowhere. Nothing is downloaded.

    Holding the models against their `weights` takes seconds, and converting an adapter or quantised weights longer.
    """
    specs = [placed.spec for name, placed in plan.models.items() if not left_to_carry_over(name, placed.spec.settings)]
    check_profile(config, _stages_on_torch(plan))
    template_options(replace(config.data, chat_template=None))  # a resumed run has its own copy of the file
    runtime = config.runtime
    check_set_names(config)
    if runtime.export_best and plan.trains and not (evaluated_paths(config, plan) and runtime.keep_best):
        raise Refusal("runtime.export_best needs runtime.keep_best, and evaluations on runtime.eval_data_path.")
    if runtime.eval_sets and not plan.graphs["eval"]:
        raise Refusal(f"runtime.eval_sets would do nothing: the workflow '{plan.workflow}' has no evaluation.")
    if runtime.num_data_epochs and not plan.trains:
        raise Refusal(f"runtime.num_data_epochs would do nothing: the workflow '{plan.workflow}' does not train.")
    if runtime.fork_episode and not runtime.fork_from:
        raise Refusal("runtime.fork_episode needs runtime.fork_from. Use `python -m flows.fork`, which sets both.")
    for spec in specs:
        with naming(spec):
            check_model(spec)
            check_lengths(spec, config)
            check_sequence_parallelism(spec, config)
            if spec.settings.function:
                check_callable(spec.settings)
    check_vocabularies(specs, teachers={str(stage.model) for stage in plan.stages if stage.role == "teacher"})
    for spec in (spec for spec in specs if replays_routing(spec, config)):
        _check_has_experts(spec)
    for spec in (spec for spec in specs if spec.source):
        _check_same_shape(spec, plan.models[str(spec.source)].spec)
    if weights != "skip":
        check_architectures(specs, convert=weights == "converted")


def check_effects(config: Config, plan: Plan, stored: Config | None = None) -> list[str]:
    """Refuse what the user asked for in vain, and return a sentence on each other idle setting.

    A run that goes on from `stored` settings is not refused for what it began with.
    """
    settled, values = set(), values_of(config)
    if stored:
        settled = set(own_settings(stored)) & {key for key, old in values_of(stored).items() if values.get(key) == old}
    idle = idle_settings(config, plan, settled)
    if idle.refused:
        raise Refusal("\n".join([*idle.refused, "Leave out what has no effect."]))
    if "workflow.best" in given_settings(config) - settled and plan.trains:
        check_best_metric(config, plan)
    return idle.spared


def lacking(config: Config, plan: Plan) -> Iterator[str]:
    """What a launch on this machine needs beyond a plan. It may be there where the run will start."""
    yield from config.workflow.blockers
    if plan.hardware.device == "cuda" and plan.hardware.gpu_obstacle:
        yield needs_a_usable_gpu(plan.hardware)
    runtime, specs = config.runtime, [placed.spec for placed in plan.models.values()]
    for spec in specs:
        if not config.workflow.blockers and (work := left_to_carry_over(spec.name, spec.settings)):
            yield work
        if not spec.is_callable and not spec.settings.path:
            also = "" if spec.gets_tokens else ", or its `function` or `url`"
            yield f"Set models.{spec.name}.path to a hub name or a folder{also}, or pick a +experiment=NAME."
    if not runtime.data_path and (plan.graphs["train"] or not held_out_paths(config)):
        yield "Set runtime.data_path to a file, a folder or a hub data set."
    script = profile_script(config.network, single_node=True)
    if script and not config.cluster.address and not Path(script).is_file():  # on a cluster, each worker looks
        yield f"network.profile_script is '{script}', which is not a file here. Is the profile meant for this cluster?"
    held_out = evaluated_paths(config, plan)
    training = runtime.data_path if plan.graphs["train"] or not held_out else None
    checks: list[Callable[[], None]] = [partial(check_trackers, config)]
    checks += [partial(check_source, training), *(partial(_check_held_out, *entry) for entry in held_out.items())]
    checks += [partial(_check_environment, spec, config, plan) for spec in specs]
    for check in checks:
        try:
            check()
        except Refusal as refusal:
            yield str(refusal)
    if config.plan.require_fit:
        yield from disk_shortfalls(config, plan)


def needs_a_usable_gpu(hardware: Hardware) -> str:
    return f"This run is made for GPUs (cluster.device=cuda), and torch can use none here.\n{hardware.gpu_obstacle}"


@contextmanager
def naming(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        named = f"models.{spec.name}" in str(refusal)
        raise Refusal(str(refusal) if named else f"models.{spec.name}: {refusal}") from refusal


def _check_held_out(phase: str, source: Any) -> None:
    try:
        check_source(source)
    except Refusal as refusal:
        raise Refusal(f"runtime.{setting_of(phase)}: {refusal}") from refusal


def _check_environment(spec: ModelSpec, config: Config, plan: Plan) -> None:
    with naming(spec):
        if spec.settings.url:
            check_callable(spec.settings)
        # `engine=auto` takes SGLang only where it is installed, unless an interpreter is named for it.
        if spec.in_server and (spec.settings.engine == "sglang" or named_python(spec.settings)):
            check_sglang(spec.settings)
            if plan.hardware.device == "cuda" and not config.cluster.address:
                check_compilers(os.environ | {name: str(value) for name, value in config.network.env.items()})


def _stages_on_torch(plan: Plan) -> dict[str, int]:
    placed = {one.name: plan.models[one.model] for one in plan.stages if one.model and one.role != "conversation"}
    return {name: model.ranks for name, model in placed.items() if model.spec.on_torch}


def _check_has_experts(spec: ModelSpec) -> None:
    if (shape := find_shape(spec)) and not shape.experts:
        raise Refusal(f"algorithm.replay_routing would do nothing: '{spec.settings.path}' has no experts.")


def _check_same_shape(spec: ModelSpec, source: ModelSpec) -> None:
    shapes = find_shapes([spec, source]).values()
    if len({(shape.family, shape.vocab, shape.hidden, shape.heads, shape.layers) for shape in shapes}) > 1:
        raise Refusal(
            f"models.{spec.name} takes its weights from models.{source.name}, but '{spec.settings.path}' and "
            f"'{source.settings.path}' differ in shape. Give both the same path."
        )
