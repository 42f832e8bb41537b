"""This module asks an autoscaler for a run's nodes. Ray has no public call to find one, so it does as `ray status`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from conf.errors import Refusal
from conf.schema import ClusterConfig, Config
from flows.cluster.connect import survey, with_sglang
from flows.cluster.link import ask
from flows.plan.estimates.nodes import slots_in_words
from flows.plan.hardware import plan_for
from flows.plan.types import Hardware

FIRST_REPORT_S = 10  # an autoscaler reports every 5 s
log = logging.getLogger("rota")


def can_grow(cluster: ClusterConfig, patience_s: float = 0) -> bool:
    """Return whether the cluster autoscales. A new autoscaler gets `patience_s` to send its first report."""
    if not cluster.address:
        return False
    if cluster.autoscaling is not None:
        return cluster.autoscaling
    until_reported = Retrying(
        retry=retry_if_result(lambda types: not types),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(patience_s),
        retry_error_callback=lambda _: [],
    )
    return any(not _is_made_up(name) for name in until_reported(ask, _node_types))


def slot_timeout_s(cluster: ClusterConfig) -> float:
    """Return how long to wait for slots. New machines take longer than slots that another job is about to free."""
    return max(cluster.placement_timeout_s, cluster.scale_timeout_s if can_grow(cluster) else 0)


def _node_types() -> list[str]:
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report", {})
    return list(report.get("active_nodes", ()))


def _is_made_up(node_type: str) -> bool:
    """Return whether Ray has named the type after a node's id of 56 digits, as for a node started by hand."""
    return node_type.startswith("node_") and len(node_type) == len("node_") + 56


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
