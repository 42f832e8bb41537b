"""This module finds out whether a run has work left, and takes the run directory for one that has."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from conf.tasks import held_out_paths
from flows.health.findings import standing_collapse
from flows.launch.head_start import HeadStart
from flows.launch.pinning import pin_template, with_pins
from flows.launch.resolve import inherit, resolve
from flows.launch.run_data import evaluated_paths, read_run_data, setting_of, tokenizer_owner, with_benchmarks
from flows.launch.steering import Steering
from flows.plan.hardware import plan_for
from flows.plan.render import as_json
from flows.plan.search.changes import Change, as_overrides
from flows.plan.types import Hardware, Plan
from flows.runtime.inputs import ResolvedRun, last_episode
from flows.store import durable
from flows.store.code import Shipment, keep_earlier_code
from flows.store.continuity import StoredRun, export_settings
from flows.store.directory import export_damage
from flows.store.token_values import keep_tokenizer

log = logging.getLogger("rota")


def with_directory(config: Config, parent: str = "outputs", suffix: str | None = None) -> Config:
    """Return a copy of `config` with a `runtime.output_dir`, which is a new folder in `parent` if it had none."""
    config = copy.deepcopy(config)
    if not config.runtime.output_dir:
        name = "".join(char if char.isalnum() or char in "-_." else "-" for char in config.runtime.exp_name)
        suffix = suffix or f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 1000 % 10000:04d}"
        config.runtime.output_dir = str(Path(parent, f"{name}-{suffix}").absolute())
    return config


def is_finished(settings: Config) -> bool:
    """Return whether the run has no work left. Also refuse, with no cluster at hand, what the settings show wrong."""
    stored = StoredRun.find(settings)
    config = inherit(settings, stored)
    if config.plan.search and (not stored or stored.fork):  # it has no plan until the cluster is known
        return False
    plan = plan_for(config)
    if not stored:
        return False
    steering, metadata, wanted = Steering(stored, config, plan), stored.metadata, export_settings(plan)
    if config.runtime.num_data_epochs and (stored.fork or metadata.rows is None):  # only the data can tell
        return False
    last = last_episode(config, plan)
    steering.require_an_effect(last)
    is_complete = not stored.fork and metadata.finished == last == stored.finished and stored.directory.has_plan()
    if not is_complete or (wanted and metadata.export != wanted):
        return False
    if config.health.on_collapse == "rollback" and standing_collapse(stored.directory):
        return False
    if wanted and (damage := export_damage(stored.directory)):
        log.warning("The model is exported again: %s.", damage)
        return False
    _require_nothing_new(config, plan, steering)
    return True


@contextmanager
def prepare(
    settings: Config,
    hardware: Hardware | None = None,
    layout: Change | None = None,
    head_start: HeadStart | None = None,
) -> Iterator[ResolvedRun]:
    """Resolve the run, lock its directory, and store there what the run is."""
    with ExitStack() as stack:
        stored = StoredRun.find(settings)
        run = resolve(settings, stored, hardware, layout, head_start)
        stack.enter_context(run.resources)
        stack.enter_context(run.directory.locked())
        run.directory.require_free()
        # Fetching the models may have taken an hour, in which another launch may have worked here.
        if run.directory.has_work and (newer := StoredRun.find(settings)) != stored:
            run.resources.close()
            run = resolve(settings, newer, hardware, layout, head_start)
            stack.enter_context(run.resources)
        with run.directory.writing():
            _store(run)
        yield run


def _store(run: ResolvedRun) -> None:
    """Make the first writes. Outdated records go first: if the launch dies then, the old settings redo them."""
    directory, layout = run.directory, run.metadata.layout
    if directory.has_work:
        directory.repair()
    for record in run.outdated_records:
        directory.supersede(record)
    for change in run.new_changes:
        log.warning("Changed from episode %d: %s", change.episode, change.describe())
        for reference in change.earlier_code.values():
            keep_earlier_code(directory, reference)
    directory.record_settings(run.settings, run.metadata)
    overrides = {} if layout is None else {"overrides": as_overrides(layout)}
    durable.write_json(directory.path / "plan.json", as_json(run.plan) | overrides)
    if run.fork:
        run.fork.copy_to(directory)
    run.code.ship()
    data = run.data or next(iter(run.held_out.values()), None)
    if data and data.tokenizer and run.config.report.samples_per_episode:
        keep_tokenizer(directory.path, data.tokenizer)


def _require_nothing_new(config: Config, plan: Plan, steering: Steering) -> None:
    """Refuse a launch that asks something new of a finished run, which would end with the stored results."""
    stored = steering.stored
    if plan.trains:
        for phase, path in held_out_paths(config).items():
            if held_out_paths(stored.config).get(phase) != path:
                raise Refusal(
                    f"runtime.{setting_of(phase)} would have no effect: the run in '{stored.directory.path}' is "
                    "finished. Raise runtime.num_episode too, or evaluate its export with `python -m flows.evaluate`."
                )
        return
    # An evaluation is nothing but its scores, so they must be those of the code and the rows as they are now.
    pinned = with_pins(config, pin_template(config, steering.pins()))
    data = read_run_data(pinned, tokenizer_owner(plan).settings, evaluated_paths(config, plan), trains=False)
    steering.compare(with_benchmarks(data, pinned, plan).fingerprints(), Shipment(config, stored.directory))
    if steering.notes:
        raise Refusal(
            f"The evaluation in '{stored.directory.path}' is finished, and its scores are out of date: "
            f"{steering.notes[0]}.\nTo evaluate again, choose a new runtime.output_dir."
        )
