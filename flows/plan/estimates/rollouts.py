"""This module counts what rollouts and sandboxes take of each node, beside the models."""

import math

from conf.schema import Config
from flows.plan.estimates.footprint import GIB, USABLE_HOST_SHARE
from flows.plan.types import Hardware, NodeRollouts, Placement, Reserve, TaskRollouts
from stages.processes.remote import Node
from stages.rollout.room import Cost, room_for, sandbox_bytes, takes_rollouts, why_on_the_driver

SANDBOXES_OF_A_REWARD = 2  # in each process of `code`: the response's, and that of tests which are code
OVERHEAD_BYTES = 1.0 * GIB  # the driver or a node's Ray worker, with the imported code that the forks share


def reward_sandboxes(placement: Placement) -> int:
    settings = [placed.spec.settings for placed in placement.models.values()]
    return sum(SANDBOXES_OF_A_REWARD * model.num_cpu for model in settings if model.runs_code)


def spare_bytes(reserve: Reserve, node: Node) -> float | None:
    """Return the memory that a node has for rollouts. Ray chooses where the slots are, so any may be the fullest."""
    memory = min(filter(None, (node.memory, reserve.most_bytes)), default=None)
    if memory is None:
        return None
    models = reserve.models if not reserve.slot_resource or reserve.slot_resource in node.resources else 0.0
    return max(USABLE_HOST_SHARE * memory - models - reserve.sandboxes - OVERHEAD_BYTES, 0.0)


def reserve_of(models_bytes: float, placement: Placement, config: Config, hardware: Hardware) -> Reserve:
    most = config.cluster.host_memory_gb
    return Reserve(
        models=models_bytes,
        sandboxes=reward_sandboxes(placement) * sandbox_bytes(config.sandbox),
        slot_resource="GPU" if hardware.device == "cuda" and len(hardware.machines) > 1 else "",
        most_bytes=most * GIB if most else None,
    )


def plan_rollouts(reserve: Reserve, config: Config, hardware: Hardware) -> dict[str, TaskRollouts]:
    """Return where the rollouts of each task with tools, an environment or an agent run, if it has them all."""
    if not config.is_multi_turn:
        return {}
    with_code = {task: alone for task, alone in config.by_task.items() if alone.rollout.is_multi_turn}
    return {task: _of_a_task(reserve, alone, _machines(alone, hardware)) for task, alone in with_code.items()}


def add_to_hosts(host: list[dict[str, float]], reserve: Reserve, rollouts: dict[str, TaskRollouts]) -> None:
    """Add the rewards' sandboxes to the fullest node, and to each node the rollouts of the costliest task."""
    if reserve.sandboxes:
        if not host:
            host.append({})
        max(host, key=lambda node: sum(node.values()))["reward_sandboxes"] = reserve.sandboxes
    for share in (share for task in rollouts.values() for share in task.nodes):
        host += [{} for _ in range(share.node + 1 - len(host))]
        host[share.node]["rollouts"] = max(host[share.node].get("rollouts", 0.0), share.bytes)


def _machines(config: Config, hardware: Hardware) -> list[Node]:
    """Return the nodes that were found, or else those that the settings describe, with the driver on the first."""
    count = len(hardware.nodes or ()) or config.cluster.num_nodes or 1
    if hardware.machines and (config.cluster.address or count == 1):
        return list(hardware.machines)
    resources = frozenset({config.rollout.nodes})
    return [Node(str(index or ""), "", None, hardware.host_bytes, resources) for index in range(count)]


def _of_a_task(reserve: Reserve, config: Config, machines: list[Node]) -> TaskRollouts:
    cost = Cost.of(config)
    is_chosen = [len(machines) == 1 or takes_rollouts(config, node) for node in machines]
    nodes = {index: node for index, node in enumerate(machines) if is_chosen[index]}
    rooms = {index: room_for(config, cost, node.cores, spare_bytes(reserve, node)) for index, node in nodes.items()}
    all_running, all_held = sum(room.running for room in rooms.values()), sum(room.held for room in rooms.values())
    at_once = min(all_running, config.rollout.concurrency)
    in_progress = config.runtime.sample_per_episode if config.sampling.tokens_per_round else 0
    shares = []
    for index, room in rooms.items():
        running = math.ceil(at_once * room.running / all_running)
        paused = max(math.ceil(in_progress * room.held / all_held) - running, 0)
        size = running * cost.running_bytes + paused * cost.paused_bytes
        bound = "rollout.concurrency" if running < room.running else room.bound
        shares.append(NodeRollouts(index, nodes[index].cores, running, paused, size, bound))
    reason = why_on_the_driver(config) if len(machines) > 1 else ""
    return TaskRollouts(at_once, cost.running_bytes, cost.per_core, reason, tuple(shares))
