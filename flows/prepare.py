"""Everything that can refuse a run, cheapest first: settings, slots, models, data. Then the run directory is taken."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from flows.cluster.scratch import Scratch
from flows.plan.hardware import plan_for
from flows.plan.mends import why_it_does_not_fit
from flows.plan.nodes import assign_nodes
from flows.plan.render import as_json
from flows.plan.shapes import find_shape
from flows.plan.types import Hardware, Plan
from flows.report.trackers import check_trackers
from flows.store import durable
from flows.store.continuity import check_data, check_settings, export_settings, model_identities
from flows.store.directory import RunDirectory
from stages.data.dataset import Dataset, load_dataset
from stages.engines.checks import check_model, check_vocabularies
from stages.engines.sglang import check_sglang
from stages.model_files import model_folder
from stages.profiler import ON_TORCH, check_profile
from stages.rewards.engine import check_callable

log = logging.getLogger("rota")


@dataclass(frozen=True)
class Prepared:
    config: Config
    plan: Plan
    directory: RunDirectory
    data: Dataset | None
    held_out: Dataset | None


def choose_directory(config: Config, parent: str = "outputs", suffix: str | None = None) -> RunDirectory:
    if not config.runtime.output_dir:
        name = "".join(char if char.isalnum() or char in "-_." else "-" for char in config.runtime.exp_name)
        suffix = suffix or f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 1000 % 10000:04d}"
        config.runtime.output_dir = str(Path(parent, f"{name}-{suffix}").absolute())
    return RunDirectory(config.runtime.output_dir)


def is_finished(config: Config) -> bool:
    """Also refuses, with no cluster at hand, what the settings alone show to be wrong."""
    plan, directory = plan_for(config), choose_directory(config)
    directory.require_free()
    if not (directory.exists and directory.has_work):
        return False
    check_settings(directory, config, plan)
    last_episode = config.runtime.num_episode if plan.graphs["train"] else 1
    facts, wanted = directory.facts(), export_settings(plan)
    exported = not wanted or (directory.export.is_dir() and facts.get("export") == wanted)
    return facts.get("finished") == last_episode and exported


@contextmanager
def prepare(config: Config, hardware: Hardware) -> Iterator[Prepared]:
    if config.workflow.blockers:
        raise Refusal("\n".join(config.workflow.blockers))
    plan = _plan_that_fits(config, hardware)
    _check_local_files(config)
    check_trackers(config)
    check_profile(config, _stages_on_torch(plan))
    _check_models(plan)
    if plan.estimate.unknown:  # the models' configurations are at hand now
        plan = _plan_that_fits(config, hardware)
    data, held_out = _load_data(config, plan)
    if not config.cluster.address:  # on a cluster, each node fetches for itself
        for path in dict.fromkeys(placed.spec.settings.path for placed in plan.models.values() if placed.slots):
            model_folder(str(path))
    directory = choose_directory(config)
    fingerprints = {
        name: rows.fingerprint for name, rows in (("data_path", data), ("eval_data_path", held_out)) if rows
    }
    with directory.locked():
        if directory.exists and directory.has_work:
            check_settings(directory, config, plan)
            check_data(directory, fingerprints)
        directory.record_facts(
            data=fingerprints, models=model_identities(plan), export=export_settings(plan), finished=None
        )
        directory.record_settings(config)
        durable.write_json(directory.path / "plan.json", as_json(plan))
        yield Prepared(config, plan, directory, data, held_out)


def _plan_that_fits(config: Config, hardware: Hardware) -> Plan:
    plan = plan_for(config, hardware)
    try:
        assign_nodes(plan.placement.pools, hardware.nodes or (plan.placement.total_gpus,), hardware.device)
    except Refusal as refusal:
        mend = "Add nodes to the cluster" if config.cluster.address else "Join a cluster with cluster.address=HOST:PORT"
        raise Refusal(
            f"{refusal}\n{mend}, or lower models.NAME.num_gpu. `python -m flows.plan` needs no GPU."
        ) from None
    if plan.fits is False and config.plan.require_fit:
        lines = [
            "The plan does not fit.",
            *why_it_does_not_fit(plan, config),
            "To run it all the same: plan.require_fit=false",
        ]
        raise Refusal("\n".join(lines))
    return plan


def _check_local_files(config: Config) -> None:
    """On a cluster, each worker checks for its own node."""
    if not config.cluster.address:
        Scratch(config.runtime.scratch_dir).close()
        if (script := config.network.profile_script) and not Path(script).is_file():
            raise Refusal(
                f"network.profile_script is '{script}', which is not a file here. Is the profile this site's?"
            )


def _stages_on_torch(plan: Plan) -> dict[str, int]:
    stages = [node.stage for graph in plan.graphs.values() for node in graph.values()]
    placed = {stage.name: plan.models[stage.model] for stage in stages if stage.model}
    return {name: model.ranks for name, model in placed.items() if model.spec.kind in ON_TORCH}


def _check_models(plan: Plan) -> None:
    specs = [placed.spec for placed in plan.models.values()]
    for spec in specs:
        if spec.kind != "callable" and not spec.settings.path:
            also = ", or its `function` or `url`" if spec.head == "score" and spec.kind == "frozen" else ""
            raise Refusal(f"Set models.{spec.name}.path to a hub name or a folder{also}, or pick a +experiment=NAME.")
    for spec in specs:
        try:
            if spec.kind == "callable":
                check_callable(spec.settings)
            else:
                check_model(spec)
            if spec.kind == "sglang":
                check_sglang(spec.settings)
        except Refusal as refusal:
            named = f"models.{spec.name}" in str(refusal)
            raise Refusal(str(refusal) if named else f"models.{spec.name}: {refusal}") from refusal
    check_vocabularies(specs)
    for spec, source in [(spec, plan.models[spec.source].spec) for spec in specs if spec.source]:
        shapes = [find_shape(model.settings.path) for model in (spec, source)]
        if len({replace(shape, labels=1) for shape in shapes if shape}) > 1:
            raise Refusal(
                f"models.{spec.name} takes its weights from models.{source.name}, but '{spec.settings.path}' and "
                f"'{source.settings.path}' differ in shape. Give both the same path."
            )


def _load_data(config: Config, plan: Plan) -> tuple[Dataset | None, Dataset | None]:
    runtime, trains = config.runtime, bool(plan.graphs["train"])
    if not runtime.data_path and (trains or not runtime.eval_data_path):
        raise Refusal("Set runtime.data_path to a file, a folder or a hub data set.")
    tokenizer = tokenizer_path(plan)
    evaluates = plan.graphs["eval"] and runtime.eval_data_path and (runtime.eval_episode_interval or not trains)
    if runtime.export_best and trains and not (evaluates and runtime.keep_best):
        raise Refusal("runtime.export_best needs runtime.keep_best, and evaluations on runtime.eval_data_path.")
    held_out = load_dataset(config, tokenizer, held_out=True) if evaluates else None
    data = load_dataset(config, tokenizer) if trains or held_out is None else None
    for note in (*(data.notes if data else ()), *(held_out.notes if held_out else ())):
        log.warning("%s", note)
    return (data, held_out) if trains else (None, held_out or data)


def tokenizer_path(plan: Plan) -> str:
    """Of the first model that is handed token ids. A frozen reward model gets text, so it comes last."""
    specs = [placed.spec for placed in plan.models.values() if placed.slots]
    if not specs:
        raise Refusal("The workflow has no model with a tokenizer, so its data cannot be read.")
    return str(min(specs, key=lambda spec: (spec.kind, spec.head) == ("frozen", "score")).settings.path)
