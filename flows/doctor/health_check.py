"""This module reserves a cluster's slots and checks their health, for the doctor's command or before a run."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for
from flows.cluster.autoscaler import grown
from flows.cluster.connect import adopt_ray_address, embedded_cluster, joined_cluster
from flows.cluster.link import live_nodes
from flows.doctor.diagnosis import as_json, diagnose
from flows.doctor.measurement import ClusterCheck, Findings
from flows.plan.estimates.nodes import assign_nodes, cpus_needed, slots_in_words
from flows.plan.hardware import embedded_hardware, plan_for
from flows.plan.types import Hardware, Placement, Plan, Pool
from flows.store import durable

if TYPE_CHECKING:
    from flows.cluster.pools import SlotLocation

CPU_SLOTS_A_NODE = 2
log = logging.getLogger("rota")


def check_cluster(config: Config) -> Findings:
    """Measure the slots that a run with these settings would take, or all slots if the settings name no model."""
    folder = Path(config.runtime.output_dir or "outputs")
    with ExitStack() as stack:
        marker = stack.enter_context(_marker(durable.nearest_folder(folder)))
        cluster = config.cluster
        adopt_ray_address(cluster)
        if cluster.address:
            with grown(config, stack.enter_context(joined_cluster(cluster))) as hardware:
                pass  # the slots are taken again below
        else:
            hardware = embedded_hardware(config)
        plan = plan_for(config, hardware)
        whole = plan.placement.total_gpus <= 1 and not any(model.spec.settings.path for model in plan.models.values())
        if whole:
            plan = replace(plan, placement=Placement({"cluster": Pool(_all_slots(config, hardware), 1)}, {}, {}))
        assign_nodes(plan.placement.pools, hardware.nodes or (plan.placement.total_gpus,), hardware.device)
        if not cluster.address:
            gpus = sum(hardware.nodes or ()) if hardware.device == "cuda" else 0
            stack.enter_context(embedded_cluster(cpus_needed(plan), gpus, cluster.answer_timeout_s))
        if whole and hardware.device == "cpu" and cluster.address:
            return _measure(config, hardware.device, _some_on_each_node(), marker)
        from flows.cluster.pools import reserved, slot_locations

        with reserved(plan, cluster.placement_timeout_s) as pools:
            return _measure(config, hardware.device, slot_locations(plan, pools), marker)


def check_before_run(config: Config, plan: Plan, locations: Sequence[SlotLocation], run_path: Path) -> None:
    log.info("The doctor is checking %s.", slots_in_words(len(locations), plan.hardware.device))
    with _marker(run_path) as marker:
        findings = _measure(config, plan.hardware.device, locations, marker)
    diagnoses = diagnose(findings)
    durable.write_json(run_path / "doctor.json", redactor_for(config).scrub(as_json(findings, diagnoses)))
    if any(diagnosis.fault for diagnosis in diagnoses):
        more = f"The figures are in {run_path / 'doctor.json'}. To run all the same: doctor.before_run=false"
        raise Refusal("\n".join([*map(str, diagnoses), more]))
    for diagnosis in diagnoses:
        log.warning("%s", diagnosis)


def _measure(config: Config, device: str, locations: Sequence[SlotLocation], marker: Path) -> Findings:
    from flows.doctor.actors import RayProbes

    with closing(RayProbes(config, device, locations)) as probes:
        return ClusterCheck(probes, config.doctor, device, marker).run()


def _all_slots(config: Config, hardware: Hardware) -> int:
    cluster, found = config.cluster, sum(hardware.nodes or (CPU_SLOTS_A_NODE,))
    described = max((cluster.gpus_per_node or 1) * (cluster.num_nodes or 1), 1)
    if hardware.nodes and found < described:
        fix = "Add nodes" if cluster.address else "Join a cluster with cluster.address=HOST:PORT"
        raise Refusal(
            f"The settings describe {slots_in_words(described, hardware.device)}; available: {found}.\n"
            f"{fix}, or choose another `cluster`."
        )
    return found


def _some_on_each_node() -> list[SlotLocation]:
    from flows.cluster.pools import SlotLocation

    nodes = sorted(live_nodes(), key=lambda node: node["NodeManagerAddress"])
    counts = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes}
    most = CPU_SLOTS_A_NODE if sum(map(bool, counts.values())) == 1 else 1
    return [SlotLocation(0, node, "") for node, count in counts.items() for _ in range(min(count, most))]


@contextmanager
def _marker(folder: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".doctor-", dir=folder))
        except OSError as error:
            raise Refusal(f"'{folder}' cannot be written: {error.strerror}. Set runtime.output_dir.") from error
        yield Path(file.name)
