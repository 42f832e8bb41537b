"""Under `plan.search` a launch chooses the best layout once, and makes it the run's own settings."""

import logging
from dataclasses import replace

from conf.errors import Refusal
from conf.keys import with_settings
from conf.schema import Config
from conf.schema.setting import values_of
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
from flows.store.continuity import StoredRun
from flows.store.metadata import Metadata

log = logging.getLogger("rota")


def chooser_for(
    config: Config, hardware: Hardware, calibration: Calibration | None, chosen: Change | None = None
) -> Chooser:
    kept = kept_settings(config, chosen)
    return Chooser(config, hardware, kept, calibration, lambda layout, plan: check_run(layout, plan, weights="skip"))


def with_layout(config: Config, layout: Change | None) -> Config:
    """Return `config` in `layout`, with `plan.search` off so that it is off in the stored settings."""
    return config if layout is None else with_settings(config, layout | {"plan.search": False})


def stored_layout(config: Config, stored: StoredRun) -> Change | None:
    """Return the layout that the same command found before. Only `flows.resume` may ask for a new search."""
    if not config.plan.search or config.runtime.allow_changes or stored.fork or stored.metadata.layout is None:
        return None
    searched = values_of(config).keys() - kept_settings(config)
    return {key: value for key, value in stored.metadata.layout.items() if key in searched}


def choose_layout(config: Config, found: Hardware, stored: StoredRun | None) -> Change | None:
    if not config.plan.search:
        return None
    if reasons := fetch_configs(config):
        raise Refusal(reasons[0])
    config, cluster = replace(config, row_lengths=measured_rows(config, may_download=True)), config.cluster
    if cluster.address and cluster.num_nodes and cluster.gpus_per_node:  # an autoscaler may have yet to add them
        found = replace(found, nodes=(cluster.gpus_per_node,) * cluster.num_nodes)
    hardware, before = hardware_for(config, found), stored.metadata if stored else Metadata()
    chooser = chooser_for(config, hardware, calibrate(config, hardware, before.calibration), before.layout)
    candidates = chooser.search().candidates
    if not candidates:
        raise Refusal("\n".join(chooser.why_none()))
    best = candidates[0]
    overrides = as_line(chooser.overrides(best)) or "the layout as it is set"
    log.info("The search chose, for about %s an episode: %s", duration(best.seconds), overrides)
    return best.change
