"""Everything that can refuse a run, cheapest first: settings, slots, models, data. Then the run directory is taken."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from flows.cluster.scratch import Scratch
from flows.launch.checks import check_run, evaluates, lacking, naming
from flows.launch.pinning import chat_digests, pin_revisions, with_pinned_template
from flows.plan.fixes import why_it_does_not_fit
from flows.plan.hardware import plan_for
from flows.plan.nodes import assign_nodes
from flows.plan.render import as_json
from flows.plan.types import Hardware, Plan
from flows.plan.unused import unused_models
from flows.runtime.inputs import Prepared
from flows.store import durable
from flows.store.code import Shipment
from flows.store.continuity import check_data, check_settings, export_settings, model_identities
from flows.store.directory import RunDirectory
from flows.store.exported import export_damage
from stages.chat.template import TemplateOptions
from stages.data.dataset import Dataset, load_dataset
from stages.data.messages import Content
from stages.data.templating import refused_form
from stages.data.tokenizer import Tokenizer
from stages.model_files.folders import model_folder
from stages.models.heads import reads_classes

log = logging.getLogger("rota")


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
    if not directory.has_work:
        return False
    check_settings(directory, config, plan)
    last_episode = config.runtime.num_episode if plan.trains else 1
    metadata, wanted = directory.metadata(), export_settings(plan)
    is_complete = metadata.get("finished") == last_episode == directory.finished_episodes() and directory.has_plan()
    if not is_complete or (wanted and metadata.get("export") != wanted):
        return False
    if wanted and (damage := export_damage(directory)):
        log.warning("The model is exported again: %s.", damage)
        return False
    if directory.needs_repair():
        with directory.locked(), directory.writing():
            directory.repair()
    return True


@contextmanager
def prepare(config: Config, hardware: Hardware) -> Iterator[Prepared]:
    """`Prepared.config` is a copy in which what could change under the run is pinned."""
    if config.workflow.blockers:
        raise Refusal("\n".join(config.workflow.blockers))
    plan, directory = _plan_that_fits(config, hardware), choose_directory(config)
    directory.require_free()
    check_run(config, plan, weights="skip")
    if lack := next(lacking(config, plan), None):
        raise Refusal(lack)
    if not config.cluster.address:  # on a cluster, each worker checks for its own node
        Scratch(config.runtime.scratch_dir).close()

    for sentence in unused_models(config, plan):
        log.warning("%s", sentence)

    before = directory.metadata().get("pinned", {}) if directory.has_work else {}
    pinned, pins = with_pinned_template(config, before)
    pins |= pin_revisions(pinned, plan, before)
    plan = _plan_that_fits(pinned, hardware)  # the models' configurations are at hand now
    check_run(pinned, plan, weights="skip")
    data, held_out = _load_data(pinned, plan)
    if not config.cluster.address:  # on a cluster, each node fetches for itself
        for placed in (placed for placed in plan.models.values() if placed.slots):
            with naming(placed.spec):
                model_folder(placed.spec.settings)
    check_run(pinned, plan, weights="as_stored" if config.cluster.address else "converted")

    datasets = {name: rows for name, rows in (("data_path", data), ("eval_data_path", held_out)) if rows}
    fingerprints = {name: rows.fingerprint for name, rows in datasets.items()}
    with directory.locked():
        with directory.writing():
            directory.require_free()  # again, since the models may have taken an hour to fetch
            if directory.has_work:
                check_settings(directory, config, plan)
                check_data(directory, fingerprints)
                # What was stored of held-out data still counts after a time without it.
                fingerprints = directory.metadata().get("data", {}) | fingerprints
            pins |= chat_digests(datasets, before)
            shipment = Shipment(config, directory)
            if directory.has_work:
                directory.repair()
            metadata = {"data": fingerprints, "models": model_identities(plan), "export": export_settings(plan)}
            directory.record_settings(config, **metadata, pinned=pins, finished=None)
            durable.write_json(directory.path / "plan.json", as_json(plan))
            shipment.ship()
        yield Prepared(pinned, plan, directory, data, held_out, shipment.references)


def _plan_that_fits(config: Config, hardware: Hardware) -> Plan:
    plan = plan_for(config, hardware)
    try:
        assign_nodes(plan.placement.pools, hardware.nodes or (plan.placement.total_gpus,), hardware.device)
    except Refusal as refusal:
        fix = "Add nodes to the cluster" if config.cluster.address else "Join a cluster with cluster.address=HOST:PORT"
        raise Refusal(f"{refusal}\n{fix}, or lower models.NAME.num_gpu. `python -m flows.plan` needs no GPU.") from None
    if plan.fits is False and config.plan.require_fit:
        lines = [
            "The plan does not fit.",
            *why_it_does_not_fit(plan, config),
            "To run it all the same: plan.require_fit=false",
        ]
        raise Refusal("\n".join(lines))
    return plan


def _load_data(config: Config, plan: Plan) -> tuple[Dataset | None, Dataset | None]:
    trains, owner = plan.trains, tokenizer_owner(plan)
    held_out = load_dataset(config, owner, held_out=True) if evaluates(config, plan) else None
    tokenizer = held_out.tokenizer if held_out else None
    data = load_dataset(config, owner, tokenizer=tokenizer) if trains or held_out is None else None
    datasets = [rows for rows in (data, held_out) if rows]
    for note in dict.fromkeys(note for rows in datasets for note in rows.notes):
        log.warning("%s", note)
    if held_out:
        _say_what_is_held_out(config, data, held_out)
    _check_reward_templates(plan, [form for rows in datasets for form in rows.forms])
    return (data, held_out) if trains else (None, held_out or data)


def _say_what_is_held_out(config: Config, data: Dataset | None, held_out: Dataset) -> None:
    """An experiment's held-out data stays when the user names other training data."""
    runtime = config.runtime
    notice = f"The held-out data is {runtime.eval_data_path} ({len(held_out):,} rows), from runtime.eval_data_path."
    lacks = sorted(set(data.examples([0])[0].row) - set(held_out.examples([0])[0].row)) if data else []
    is_shipped = [str(path).startswith("builtin:") for path in (runtime.data_path, runtime.eval_data_path)]
    if runtime.data_path and is_shipped == [False, True]:
        log.warning("%s It is the experiment's, not yours. Name your own, or set it to null.", notice)
    elif data and data.fingerprint == held_out.fingerprint:
        log.warning("%s It holds the same rows as the training data.", notice)
    elif lacks:
        log.warning("%s It lacks the column %r, which the training data has.", notice, lacks[0])
    else:
        log.info("%s", notice)


def _check_reward_templates(plan: Plan, forms: list[Content]) -> None:
    dialogues = [form for form in forms if not isinstance(form, str)]
    for spec in (placed.spec for placed in plan.models.values() if placed.slots and reads_classes(placed.spec)):
        if dialogues and (cause := Tokenizer(spec.settings, TemplateOptions()).apply(refused_form, dialogues)):
            raise Refusal(f"models.{spec.name} ('{spec.settings.path}') cannot read a prompt of the data: {cause}.")


def tokenizer_owner(plan: Plan) -> ModelConfig:
    """The first model that is handed token ids. A frozen reward model gets text, so it comes last."""
    specs = [placed.spec for placed in plan.models.values() if placed.slots]
    if not specs:
        raise Refusal("The workflow has no model with a tokenizer, so its data cannot be read.")
    return min(specs, key=lambda spec: not spec.gets_tokens).settings
