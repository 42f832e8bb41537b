"""Everything that can refuse a run, cheapest first: settings, slots, models, data. Then the run directory is taken."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from flows.cluster.scratch import Scratch
from flows.launch.calibration import calibrate
from flows.launch.checks import check_effects, check_run, lacking, naming, needs_a_usable_gpu
from flows.launch.disk import disk_shortfalls
from flows.launch.finished import require_nothing_new
from flows.launch.layout import choose_layout, restore_layout
from flows.launch.pinning import chat_digests, pin_revisions, with_pinned_template
from flows.launch.row_lengths import without_assumed_lengths
from flows.launch.run_data import RunData, episodes_for, load_run_data
from flows.launch.steering import Steering
from flows.launch.user_code import multi_turn, with_tools
from flows.plan.estimates.lengths import lengths_are_assumed
from flows.plan.estimates.nodes import assign_nodes
from flows.plan.estimates.rehearsal import overflows, rehearse
from flows.plan.estimates.timing import with_timing
from flows.plan.hardware import plan_for
from flows.plan.render import as_json, engines_in_words, why_on_cpus
from flows.plan.render_rehearsal import rehearsal_text
from flows.plan.render_time import deadline_warnings
from flows.plan.search.advice import idle_gpus
from flows.plan.search.changes import Change, as_overrides
from flows.plan.search.fixes import why_it_does_not_fit
from flows.plan.types import Hardware, Plan
from flows.runtime.inputs import Prepared, last_episode
from flows.store import durable
from flows.store.changes import read_changes
from flows.store.code import Shipment
from flows.store.continuity import Past, export_settings, model_identities
from flows.store.directory import RunDirectory
from flows.store.exported import export_damage
from flows.store.upgrade import first_settings_version, keep_first_defaults, seed_names
from stages.model_files.folders import model_folder

log = logging.getLogger("rota")


def choose_directory(config: Config, parent: str = "outputs", suffix: str | None = None) -> RunDirectory:
    if not config.runtime.output_dir:
        name = "".join(char if char.isalnum() or char in "-_." else "-" for char in config.runtime.exp_name)
        suffix = suffix or f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 1000 % 10000:04d}"
        config.runtime.output_dir = str(Path(parent, f"{name}-{suffix}").absolute())
    return RunDirectory(config.runtime.output_dir)


def is_finished(config: Config) -> bool:
    """Also refuses, with no cluster at hand, what the settings alone show to be wrong."""
    directory = choose_directory(config)
    directory.require_free()
    if past := Past.find(config, directory):
        keep_first_defaults(config, past.config, past.metadata)
    restore_layout(config, directory)
    if config.plan.search and not directory.has_work:  # it has no plan until the cluster is known
        return False
    plan = plan_for(config)
    if not (steering := _steering(config, plan, directory)):
        return False
    metadata, wanted = steering.past.metadata, export_settings(plan)
    if config.runtime.num_data_epochs:
        if steering.past.fork or "rows" not in metadata:
            return False  # only the data can tell
        config.runtime.num_episode = episodes_for(config, metadata["rows"], metadata.get("first_position", 0))
    steering.require_an_effect(last := last_episode(config, plan))
    is_complete = directory.has_work and metadata.get("finished") == last == steering.past.finished
    is_complete = is_complete and directory.has_plan()
    if not is_complete or (wanted and metadata.get("export") != wanted):
        return False
    if wanted and (damage := export_damage(directory)):
        log.warning("The model is exported again: %s.", damage)
        return False
    if directory.needs_repair():
        with directory.locked(), directory.writing():
            directory.repair()
    require_nothing_new(config, plan, steering)
    return True


@contextmanager
def prepare(config: Config, hardware: Hardware, layout: Change | None = None) -> Iterator[Prepared]:
    """`Prepared.config` is a copy in which what could change under the run is pinned.

    `layout` is what `choose_layout` gave, if the caller had to search earlier.
    """
    with ExitStack() as stack:
        yield _prepared(config, hardware, layout, stack)


def _prepared(config: Config, hardware: Hardware, layout: Change | None, stack: ExitStack) -> Prepared:
    if config.workflow.blockers:
        raise Refusal("\n".join(config.workflow.blockers))
    directory, given = choose_directory(config), copy.deepcopy(config)
    _require_the_gpus(config, hardware, directory)
    layout = choose_layout(config, hardware, directory) if config.plan.search else layout
    plan = plan_that_fits(config, hardware)
    directory.require_free()
    check_run(without_assumed_lengths(config), plan, weights="skip")
    if lack := next(lacking(config, plan), None):
        raise Refusal(lack)
    if not config.cluster.address:  # on a cluster, each worker checks for its own node
        Scratch(config.runtime.scratch_dir).close()

    steering = _steering(config, plan, directory)
    stored_config = steering.past.config if steering else None
    for sentence in check_effects(given, plan, stored_config):
        log.warning("%s", sentence)

    before = steering.pins() if steering else {}
    pinned, pins = with_pinned_template(config, before, may_change=bool(steering and steering.past.fork))
    pins |= pin_revisions(pinned, plan, before)
    pins["first_paths"] = seed_names(stored_config, before)
    plan = plan_that_fits(pinned, hardware)  # the models' configurations are at hand now
    check_run(without_assumed_lengths(pinned), plan, weights="skip")
    if config.plan.require_fit and (shortfall := next(disk_shortfalls(pinned, plan), None)):
        raise Refusal(shortfall)
    data = load_run_data(pinned, plan)
    turns = stack.enter_context(multi_turn(pinned, plan, data))
    pinned.row_lengths = with_tools(pinned, data, turns.code) if turns else data.lengths()
    plan = plan_that_fits(pinned, hardware)
    check_run(pinned, plan, weights="skip")
    _say_what_was_chosen(plan)
    stored = steering.past.metadata if steering else directory.metadata()  # a start may have ended before any work
    calibration = calibrate(config, plan.hardware, stored.get("calibration"))
    plan = with_timing(plan, pinned, calibration)
    _warn_of_time(plan, searched=layout is not None)
    if config.plan.rehearse and not directory.has_work:
        _rehearse(plan, pinned)
    planning = {"calibration": calibration and asdict(calibration)} | ({} if layout is None else {"layout": layout})
    if steering and steering.past.fork and not config.runtime.num_data_epochs:  # before its folder is made
        steering.compare_data(data.fingerprints())
        steering.require_an_effect(last_episode(config, plan))
    if not config.cluster.address:  # on a cluster, each node fetches for itself
        for placed in (placed for placed in plan.models.values() if placed.slots):
            with naming(placed.spec):
                model_folder(placed.spec.settings)
    check_run(pinned, plan, weights="as_stored" if config.cluster.address else "converted")

    stack.enter_context(directory.locked())
    with directory.writing():
        directory.require_free()  # again, since the models may have taken an hour to fetch
        shipment = _take_directory(config, plan, directory, data, pins, planning)
    pinned.runtime.num_episode = config.runtime.num_episode
    pinned.runtime.fork_episode = config.runtime.fork_episode
    changes = read_changes(directory)
    return Prepared(
        pinned, plan, directory, data.training, data.held_out, shipment.references, changes, turns, pins["first_paths"]
    )


def _require_the_gpus(config: Config, hardware: Hardware, directory: RunDirectory) -> None:
    """Refuses a run that is made for GPUs, or began on them, where torch can use none."""
    if hardware.device == "cuda" and hardware.gpu_obstacle:
        raise Refusal(needs_a_usable_gpu(hardware))
    would_drop_to_cpus = hardware.device == "cpu" and config.cluster.device == "auto"
    if not (would_drop_to_cpus and directory.has_work and directory.has_plan()):
        return
    if directory.plan()["hardware"]["device"] == "cuda":
        cause = hardware.gpu_obstacle or "There is none, or CUDA_VISIBLE_DEVICES hides it."
        raise Refusal(
            f"The run in '{directory.path}' is on GPUs, and can use none here.\n{cause}\n"
            "To go on without one: cluster.device=cpu"
        )


def _say_what_was_chosen(plan: Plan) -> None:
    if why_cpus := why_on_cpus(plan):
        log.warning("%s", why_cpus)
    if plan.hardware.device == "cuda":
        for sentence in engines_in_words(plan):
            log.info("%s", sentence)


def _warn_of_time(plan: Plan, searched: bool) -> None:
    for warning in deadline_warnings(plan, only_expected=True):
        log.warning("%s", warning)
    if not searched and (idle := idle_gpus(plan)):
        log.warning("%s `python -m flows.plan` with these settings and plan.search=true shows other layouts.", idle)


def _rehearse(plan: Plan, config: Config) -> None:
    steps = rehearse(plan, config)
    log.info("%s", rehearsal_text(steps))
    if config.plan.require_fit and (too_large := list(overflows(plan, steps))):
        raise Refusal("\n".join([*too_large, "To run it all the same: plan.require_fit=false"]))


def _steering(config: Config, plan: Plan, directory: RunDirectory) -> Steering | None:
    """None for a run that starts from nothing."""
    past = Past.find(config, directory)
    if past and past.fork:
        config.runtime.fork_episode = past.finished  # its parent may go on and take newer checkpoints
    elif past and config.runtime.fork_from:
        config.runtime.fork_episode = config.runtime.fork_episode or past.config.runtime.fork_episode
    return Steering(past, config, plan) if past else None


def _take_directory(
    config: Config, plan: Plan, directory: RunDirectory, data: RunData, pins: dict[str, Any], planning: dict[str, Any]
) -> Shipment:
    """The last refusals, and then the first writes. One write stores the settings and their changes together."""
    shipment = Shipment(config, directory)
    metadata: dict[str, Any] = {"models": model_identities(plan), "export": export_settings(plan), "finished": None}
    metadata |= {"rows": len(data.training or ()), "data": data.fingerprints()}
    metadata |= {name: value for name, value in planning.items() if value is not None}
    steering = _steering(config, plan, directory)
    if steering:
        metadata |= _go_on(steering, config, plan, data, pins, shipment)
    else:
        metadata["pinned"] = pins | chat_digests(data.by_setting(), {}, set())
        _end_after_the_epochs(config, data, first_position=0)
    fork = steering.past.fork if steering else None
    directory.record_settings(config, **metadata, forking=bool(fork))
    chosen = directory.metadata().get("layout")
    overrides = {} if chosen is None else {"overrides": as_overrides(chosen)}
    durable.write_json(directory.path / "plan.json", as_json(plan) | overrides)
    if steering and fork:
        with_best = config.runtime.keep_best and not steering.rescales
        fork.copy_to(directory, metadata["first_position"], with_best, steering.keeps_pending)
    shipment.ship()
    return shipment


def _go_on(
    steering: Steering, config: Config, plan: Plan, data: RunData, pins: dict[str, Any], shipment: Shipment
) -> dict[str, Any]:
    """Holds the data and the code against the stored work. Gives what to store."""
    past, before = steering.past, steering.pins()
    other_rows = steering.compare_data(data.fingerprints())
    chats = chat_digests(data.by_setting(), {} if past.fork else before, other_rows)
    if before.get("chat_template", pins["chat_template"]) != pins["chat_template"]:
        steering.note("data.chat_template is another template")
    steering.compare_code(Shipment(config, past.directory) if past.fork else shipment)
    _end_after_the_epochs(config, data, steering.first_position())
    steering.require_an_effect(last_episode(config, plan))
    if not past.fork:
        past.directory.repair()
    elif past.finished == last_episode(config, plan):
        log.warning("The fork trains nothing: runtime.num_episode counts its parent's %d episodes too.", past.finished)
    return steering.apply() | {
        "pinned": pins | chats,
        "data": past.metadata.get("data", {}) | data.fingerprints(),  # a held-out set may come back
        "first_position": steering.first_position(),
        "first_settings_version": first_settings_version(past.metadata),
    }


def _end_after_the_epochs(config: Config, data: RunData, first_position: int) -> None:
    runtime = config.runtime
    if runtime.num_data_epochs and data.training:
        runtime.num_episode = episodes_for(config, len(data.training), first_position)
        log.info("runtime.num_data_epochs=%g ends with episode %d.", runtime.num_data_epochs, runtime.num_episode)


def plan_that_fits(config: Config, hardware: Hardware) -> Plan:
    plan = plan_for(config, hardware)
    try:
        assign_nodes(plan.placement.pools, hardware.nodes or (plan.placement.total_gpus,), hardware.device)
    except Refusal as refusal:
        fix = "Add nodes to the cluster" if config.cluster.address else "Join a cluster with cluster.address=HOST:PORT"
        raise Refusal(f"{refusal}\n{fix}, or lower models.NAME.num_gpu. `python -m flows.plan` needs no GPU.") from None
    if plan.fits is False and config.plan.require_fit:
        if lengths_are_assumed(config) and plan_for(without_assumed_lengths(config), hardware).fits is not False:
            return plan  # the data decides, once it has been read
        lines = [
            "The plan does not fit.",
            *why_it_does_not_fit(plan, config),
            "To have a layout chosen: plan.search=true",
            "To run it all the same: plan.require_fit=false",
        ]
        raise Refusal("\n".join(lines))
    return plan
