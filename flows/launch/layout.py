"""`plan.search` in a launch: the best layout becomes the run's own settings, and is chosen only once."""

import logging
from dataclasses import replace
from typing import Any

from conf.errors import Refusal
from conf.schema import Config
from conf.steering import assign
from flows.launch.calibration import calibrate
from flows.launch.checks import check_run
from flows.launch.row_lengths import measured_rows
from flows.plan.estimates.fetching import fetch_configs
from flows.plan.estimates.timing import Calibration
from flows.plan.hardware import hardware_for
from flows.plan.render_time import duration
from flows.plan.search.changes import Change, as_line
from flows.plan.search.choosing import Chooser, kept_settings
from flows.plan.types import Hardware
from flows.store.continuity import Past
from flows.store.directory import RunDirectory

log = logging.getLogger("rota")


def chooser_for(
    config: Config, hardware: Hardware, calibration: Calibration | None, chosen: Change | None = None
) -> Chooser:
    kept = kept_settings(config, chosen)
    return Chooser(config, hardware, kept, calibration, lambda layout, plan: check_run(layout, plan, weights="skip"))


def restore_layout(config: Config, directory: RunDirectory) -> None:
    """The same command again goes on with the layout that it found. `flows.resume` may ask for a new search."""
    if config.plan.search and directory.has_work and not config.runtime.allow_changes:
        stored, kept = directory.metadata().get("layout"), kept_settings(config)
        if stored is not None:
            _take(config, {key: value for key, value in stored.items() if key not in kept and _has(config, key)})


def choose_layout(config: Config, found: Hardware, directory: RunDirectory) -> Change | None:
    """Sets the best layout in `config`, and gives it. None without `plan.search`."""
    if not config.plan.search:
        return None
    if reasons := fetch_configs(config):
        raise Refusal(reasons[0])
    config.row_lengths = measured_rows(config, may_download=True)
    cluster, past = config.cluster, Past.find(config, directory)
    if cluster.address and cluster.num_nodes and cluster.gpus_per_node:  # an autoscaler may have yet to add them
        found = replace(found, nodes=(cluster.gpus_per_node,) * cluster.num_nodes)
    hardware, before = hardware_for(config, found), past.metadata if past else {}
    chooser = chooser_for(
        config, hardware, calibrate(config, hardware, before.get("calibration")), before.get("layout")
    )
    candidates = chooser.search().candidates
    if not candidates:
        raise Refusal("\n".join(chooser.why_none()))
    best = candidates[0]
    overrides = as_line(chooser.overrides(best)) or "the layout as it is set"
    log.info("The search chose, for about %s an episode: %s", duration(best.seconds), overrides)
    _take(config, best.change)
    return best.change


def _take(config: Config, layout: dict[str, Any]) -> None:
    for key, value in layout.items():
        assign(config, key, value)
    config.plan.search = False  # so that it is off in the stored settings


def _has(config: Config, key: str) -> bool:
    section, name, *_ = key.split(".")
    return section != "models" or name in config.models
