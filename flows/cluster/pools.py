"""This module reserves each pool as a placement group, and finds out where its slots are."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_exponential

from conf.errors import Refusal
from flows.cluster.link import ask, live_nodes, results, send, tidy
from flows.plan.estimates.nodes import assign_nodes, blocks, cpus_needed
from flows.plan.types import Plan, Pool
from flows.process.errors import RunFailed

PROBE_TIMEOUT_S = 600


@dataclass(frozen=True)
class SlotLocation:
    bundle: int
    node: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it on that node; empty on a CPU


class Reservation:
    """A Ray bundle reserves each block of a pool. Actors request no resources, so several can share a slot."""

    def __init__(self, name: str, pool: Pool, device: str, cpus: int) -> None:
        self.name, self._device = name, device
        self._sizes = [len(block) for block in blocks(pool)]
        slots = [{"CPU": size, **({"GPU": size} if device == "cuda" else {})} for size in self._sizes]
        self.bundles = slots or [{"CPU": cpus}]
        self.group = ask(placement_group, self.bundles, strategy="PACK")
        self.locations: list[SlotLocation] = []

    def locate(self, deadline: float) -> bool:
        """Return whether the pool is placed by the deadline. After a loss, the surviving slots keep their numbers."""
        until_placed = Retrying(
            retry=retry_if_result(lambda nodes: nodes is None),
            wait=wait_exponential(multiplier=0.02, max=1),
            stop=stop_after_delay(deadline - time.monotonic()),
            retry_error_callback=lambda _: None,
        )
        nodes = until_placed(self._nodes)
        if nodes is None:
            return False
        known = {location.bundle: location.node for location in self.locations}
        moved = [bundle for bundle, node in enumerate(nodes) if known.get(bundle) != node]
        found = {
            bundle: [SlotLocation(bundle, nodes[bundle], gpu) for gpu in gpus]
            for bundle, gpus in zip(moved, self._gpus_of(moved), strict=True)
        }
        kept = {bundle: [location for location in self.locations if location.bundle == bundle] for bundle in known}
        if known:
            self.locations = [location for locations in (kept | found).values() for location in locations]
        else:
            self.locations = in_rank_order(list(found.values()))
        return True

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, placement_group_bundle_index=bundle)

    def release(self) -> None:
        tidy(remove_placement_group, self.group)

    def _nodes(self) -> list[str] | None:
        table = ask(placement_group_table, self.group)
        if table["state"] != "CREATED":
            return None
        nodes = [table["bundles_to_node_id"][bundle] for bundle in range(len(self.bundles))]
        return nodes if {node["NodeID"] for node in live_nodes()}.issuperset(nodes) else None

    def _gpus_of(self, bundles: list[int]) -> list[list[str]]:
        if self._device != "cuda" or not self._sizes:
            return [[""] * (self._sizes[bundle] if self._sizes else 1) for bundle in bundles]
        probe = ray.remote(lambda: [str(gpu) for gpu in ray.get_gpu_ids()])
        placed = [
            probe.options(num_cpus=0, num_gpus=self._sizes[bundle], scheduling_strategy=self.strategy(bundle))
            for bundle in bundles
        ]
        try:
            found = results([send(task) for task in placed], PROBE_TIMEOUT_S)
        except (ray.exceptions.RayError, TimeoutError) as error:
            raise RunFailed(f"The nodes of pool '{self.name}' did not say which GPUs it has. {error}") from error
        return [sorted(gpus, key=_gpu_order) for gpus in found]


def in_rank_order(bundles: list[list[SlotLocation]]) -> list[SlotLocation]:
    """Order the slots by node and device, which Ray's bundles are not. A short last block stays last."""
    ordered = sorted(bundles, key=lambda locations: (-len(locations), locations[0].node, _gpu_order(locations[0].gpu)))
    return [location for locations in ordered for location in locations]


def slot_locations(plan: Plan, pools: dict[str, Reservation]) -> list[SlotLocation]:
    """Return every slot of the plan, pool by pool. A function or service has none."""
    return [location for name, pool in plan.placement.pools.items() if pool.size for location in pools[name].locations]


def reserve(plan: Plan, timeout_s: float, can_grow: bool = False) -> dict[str, Reservation]:
    """Reserve the pools. Refuse at once what the cluster could never give, and after `timeout_s` what others hold."""
    if not can_grow:
        require_room(plan)
    pools, reservations = plan.placement.pools, dict[str, Reservation]()
    cpus = {name: 0 if pool.size else plan.models[name].spec.settings.num_cpu for name, pool in pools.items()}
    try:
        for name in sorted(pools, key=lambda name: -max(pools[name].block, cpus[name])):  # large bundles choose first
            reservations[name] = Reservation(name, pools[name], plan.hardware.device, cpus[name])
        deadline = time.monotonic() + timeout_s
        for reservation in reservations.values():
            if not reservation.locate(deadline):
                raise Refusal(unplaced(reservation, timeout_s, can_grow))
    except BaseException:
        for reservation in reservations.values():
            reservation.release()
        raise
    return reservations


@contextmanager
def reserved(plan: Plan, timeout_s: float, can_grow: bool = False) -> Iterator[dict[str, Reservation]]:
    pools = reserve(plan, timeout_s, can_grow)
    try:
        yield pools
    finally:
        for pool in pools.values():
            pool.release()


def unplaced(reservation: Reservation, timeout_s: float, can_grow: bool) -> str:
    def listed(amounts: dict[str, Any]) -> str:
        return " and ".join(f"{amounts.get(kind, 0):g} {kind}s" for kind in reservation.bundles[0])

    needed = {kind: sum(bundle[kind] for bundle in reservation.bundles) for kind in reservation.bundles[0]}
    advice = (
        "The autoscaler has not added enough: see `ray status` and its limits, or raise cluster.scale_timeout_s."
        if can_grow
        else "Free some, add a node, or raise cluster.placement_timeout_s."
    )
    return (
        f"Pool '{reservation.name}' needs {listed(needed)}; available after {timeout_s:g} s: "
        f"{listed(ask(ray.available_resources))}. {advice}"
    )


def require_room(plan: Plan) -> None:
    nodes = [node["Resources"] for node in live_nodes()]
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    needed = cpus_needed(plan)
    if needed > sum(cpus):
        raise Refusal(f"The plan needs {needed} CPUs, one for each slot and reward process; available: {sum(cpus)}.")
    for name, placed in plan.models.items():
        num_cpu = placed.spec.settings.num_cpu
        if not placed.slots and num_cpu > max(cpus):
            raise Refusal(f"models.{name}.num_cpu needs {num_cpu} CPUs on one node; available: {max(cpus)}.")
    if plan.hardware.device == "cuda":
        usable = [min(count, int(node.get("GPU", 0))) for count, node in zip(cpus, nodes, strict=True)]
        try:
            assign_nodes(plan.placement.pools, usable, "cuda")
        except Refusal as refusal:
            raise Refusal(f"{refusal} A GPU counts only with a CPU beside it.") from refusal


def _gpu_order(gpu: str) -> tuple[int, str]:
    return len(gpu), gpu
