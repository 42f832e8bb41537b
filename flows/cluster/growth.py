"""This module asks an autoscaling cluster for the nodes that a run needs, and waits for them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from conf.errors import Refusal
from conf.schema import Config
from flows.cluster.autoscaler import FIRST_REPORT_S, can_grow, slot_timeout_s
from flows.cluster.connect import survey, with_sglang
from flows.plan.estimates.nodes import slots_in_words
from flows.plan.hardware import plan_for
from flows.plan.types import Hardware

log = logging.getLogger("rota")


@contextmanager
def grown(config: Config, found: Hardware) -> Iterator[Hardware]:
    """Yield the hardware to plan for, and hold its slots meanwhile, since an autoscaler takes idle nodes away.

    The request is the run's placement groups, which end with the driver. `request_resources` would outlive a killed
    one, and replace other jobs' requests.
    """
    from flows.cluster.pools import require_room, reserved

    cluster, plan = config.cluster, plan_for(config, replace(found, nodes=None))
    try:
        require_room(plan)
        too_small = False
    except Refusal:
        too_small = True
    if not can_grow(cluster, FIRST_REPORT_S if too_small else 0):
        yield found
        return
    if cluster.device == "auto" and found.device == "cpu":
        log.warning("The cluster has no GPU now, so the slots are CPUs. To ask it for GPUs, set cluster.device=cuda.")
    if too_small:
        needed = slots_in_words(plan.placement.total_gpus, found.device)
        log.info("Asking the autoscaler for %s, for up to %g s.", needed, slot_timeout_s(cluster))
    with reserved(plan, slot_timeout_s(cluster), can_grow=True):
        yield with_sglang(survey(found.device), config)
