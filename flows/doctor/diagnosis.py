"""This module turns the doctor's `Findings` into hardware diagnoses, and renders both as text or as JSON."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from flows.analysis.hardware import CHECK_THE_DEVICE, HardwareDiagnosis, listed, packet_loss
from flows.doctor.measurement import Findings, Link, Node
from flows.plan.estimates.nodes import slots_in_words

MOST_SKEW_S = 1.0
LEAST_SHARED_MEMORY = 2**30
# Shares of what the others reach. Processes on shared cores differ far more than GPUs do.
SLOW_DEVICE = {"cuda": 0.75, "cpu": 0.25}
SLOW_LINK = {"cuda": 0.6, "cpu": 0.15}
REACH = (
    "Nodes must reach each other on every port. Check firewalls and the MTU, and that NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME name the interface between them. network.env.NCCL_DEBUG=INFO shows what NCCL chose."
)
FORMAT_VERSION = 1
MOST_LINKS = 12
Row = dict[str, Any]


def diagnose(findings: Findings) -> list[HardwareDiagnosis]:
    checks = (_plugin, _breakdowns, _run_directory, _versions, _devices, _node_notes, _links, _results)
    return sorted((found for check in checks for found in check(findings)), key=lambda found: not found.fault)


def _blame(
    findings: Findings, kind: str, ranks: Iterable[int], what: str, step: str, fault: bool = True
) -> HardwareDiagnosis:
    """Return a diagnosis that says `what` of `ranks`, or of their hosts if those have no other ranks."""
    ranks = sorted(ranks)
    hosts = tuple(dict.fromkeys(findings.hosts[rank] for rank in ranks))
    names = {findings.hosts[rank]: slot["hostname"] for rank, slot in findings.slots.items()}
    who = listed([f"{host} ({names[host]})" if host in names else host for host in hosts])
    if len(ranks) < sum(host in hosts for host in findings.hosts):
        who = f"Rank{'s' * (len(ranks) > 1)} {listed(ranks)} on {who}"
    return HardwareDiagnosis(kind, f"{who}: {what}", step, fault, hosts, ranks[0] if len(ranks) == 1 else None)


def _plugin(findings: Findings) -> Iterator[HardwareDiagnosis]:
    variables = {rank: slot["variables"] for rank, slot in findings.slots.items()}
    on_tcpxo = {rank: env for rank, env in variables.items() if "NCCL_FASTRAK_IFNAME" in env}
    ranks = [rank for rank, env in on_tcpxo.items() if env.get("NCCL_NET_PLUGIN") != "none"]
    if ranks and len(findings.nodes) == 1:
        what = "the TCPXO plugin is on in a job of one node, for which Slurm does not start its receive service."
        step = "Use network=tcpxo, which turns it off for such a job, or set network.env.NCCL_NET_PLUGIN=none."
        yield _blame(findings, "network_plugin", ranks, what, step, fault=findings.device == "cuda")


def _breakdowns(findings: Findings) -> Iterator[HardwareDiagnosis]:
    for breakdown in findings.breakdowns:
        ranks = breakdown.silent or list(breakdown.errors)
        error = min((breakdown.errors[rank] for rank in ranks), key=lambda text: text.startswith("no answer"))
        if breakdown.during == "start":
            step = "Check that Rota, the device's driver and the network profile's files are installed there."
            yield _blame(findings, "no_start", ranks, f"the probe did not start: {error}", step)
        elif breakdown.silent:
            step = "Look there for a stopped or killed process or a hung device (`dmesg`, the node's Ray logs)."
            yield _blame(findings, "lost_rank", ranks, f"fell silent during {breakdown.during}: {error}", step)
        else:
            yield _blame(findings, "hung", ranks, f"alive, but {breakdown.during} did not finish: {error}", REACH)


def _run_directory(findings: Findings) -> Iterator[HardwareDiagnosis]:
    if ranks := [rank for node in findings.nodes if node.sees_run_directory is False for rank in node.ranks]:
        what = f"a file that was written to '{findings.run_directory}' is not visible there."
        step = "Put runtime.output_dir on a file system that all nodes share."
        yield _blame(findings, "run_directory", ranks, what, step)


def _versions(findings: Findings) -> Iterator[HardwareDiagnosis]:
    versions = {rank: slot["versions"] for rank, slot in findings.slots.items()}
    for package in dict.fromkeys(name for own in versions.values() for name in own):
        found = {rank: own.get(package, "missing") for rank, own in versions.items()}
        usual = statistics.mode(found.values())
        if odd := {rank: version for rank, version in found.items() if version != usual}:
            what = f"{package} is {listed(sorted(set(odd.values())))}, and {usual} elsewhere."
            step = "Install the same versions on every node, or start all from one image."
            may_differ = package in ("driver", "rota-rlhf", "sglang")
            yield _blame(findings, "versions", odd, what, step, fault=not may_differ)


def _devices(findings: Findings) -> Iterator[HardwareDiagnosis]:
    gpus = [slot["uuid"] for slot in findings.slots.values()]
    if twice := [rank for rank, slot in findings.slots.items() if slot["uuid"] and gpus.count(slot["uuid"]) > 1]:
        step = "Start one Ray node on each machine, with no more --num-gpus than it has."
        yield _blame(findings, "shared_device", twice, "several slots are one GPU.", step)
    timed = {rank: slot for rank, slot in findings.slots.items() if "tflops" in slot}
    for model in dict.fromkeys(slot["device"] for slot in timed.values()):
        speeds = {rank: slot["tflops"] for rank, slot in timed.items() if slot["device"] == model}
        usual = statistics.median_high(speeds.values())
        if slow := [rank for rank, speed in speeds.items() if speed < SLOW_DEVICE[findings.device] * usual]:
            what = f"a matrix product runs at {min(speeds.values()):.3g} TFLOP/s, and at {usual:.3g} elsewhere."
            yield _blame(findings, "slow_device", slow, what, CHECK_THE_DEVICE, fault=findings.device == "cuda")


def _node_notes(findings: Findings) -> Iterator[HardwareDiagnosis]:
    if skewed := [node for node in findings.nodes if abs(node.clock_skew_s or 0) > MOST_SKEW_S]:
        what = f"the clock is up to {max(abs(node.clock_skew_s or 0) for node in skewed):.1f} s from the driver's."
        ranks = [rank for node in skewed for rank in node.ranks]
        yield _blame(findings, "clock", ranks, what, "Run chrony or another NTP client there.", fault=False)
    free = {rank: slot["shared_memory"] for rank, slot in findings.slots.items() if slot["shared_memory"] is not None}
    if short := [rank for rank in free if free[rank] < LEAST_SHARED_MEMORY]:
        what = f"/dev/shm has {min(free.values()) / 2**20:.0f} MiB free. NCCL and Ray's object store both use it."
        step = "Give the container more (docker run --shm-size=16g), or clear what dead jobs left there."
        yield _blame(findings, "shared_memory", short, what, step, fault=findings.device == "cuda")


def _links(findings: Findings) -> Iterator[HardwareDiagnosis]:
    if broken := [link for link in findings.links if link.error]:
        what = f"the transfer to another node failed in {len(broken)} of {len(findings.links)} pairs: {broken[0].error}"
        yield _blame(findings, "no_link", _bad_ends(broken, findings.links) or _ends(broken), what, REACH)
    if lossy := packet_loss(findings.counters):
        yield lossy
    speeds = sorted(link.gb_per_s for link in findings.links if link.gb_per_s)
    usual = speeds[len(speeds) * 3 // 4] if speeds else 0  # among three nodes, a bad one is in two pairs of three
    slow = [link for link in findings.links if link.gb_per_s and link.gb_per_s < SLOW_LINK[findings.device] * usual]
    ranks = [rank for rank in _bad_ends(slow, findings.links) if not (lossy and findings.hosts[rank] in lossy.hosts)]
    if ranks:
        best = max(link.gb_per_s or 0 for link in slow if set(link.ranks) & set(ranks))
        what = f"at most {best:.3g} GB/s with each node that it met, where other pairs reach {usual:.3g}."
        step = "Check that link's speed (`ibstat`, `ethtool`), its PCIe width (`lspci -vv`) and other traffic on it."
        yield _blame(findings, "slow_link", ranks, what, step)


def _bad_ends(bad: list[Link], links: list[Link]) -> set[int]:
    """Return the ranks that did badly with every partner, except those that met only a proven culprit."""
    suspects = _ends(bad) - _ends([link for link in links if link not in bad])
    proven = {rank for rank in suspects if sum(rank in link.ranks for link in bad) > 1}
    return proven | (suspects - _ends([link for link in bad if proven & set(link.ranks)]))


def _ends(links: list[Link]) -> set[int]:
    return {rank for link in links for rank in link.ranks}


def _results(findings: Findings) -> Iterator[HardwareDiagnosis]:
    if ranks := [rank for rank, slot in findings.slots.items() if slot.get("wrong")]:
        names = listed(list(dict.fromkeys(line.collective for line in findings.collectives if line.wrong)))
        step = "Do not train here. Look for memory errors (`nvidia-smi -q -d ECC`), and leave out each node in turn."
        yield _blame(findings, "wrong_results", ranks, f"{names} gave wrong numbers.", step)


def as_json(findings: Findings, diagnoses: list[HardwareDiagnosis]) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "healthy": not any(diagnosis.fault for diagnosis in diagnoses),
        "verdicts": [asdict(diagnosis) for diagnosis in diagnoses],
        **asdict(findings),
    }


def as_text(findings: Findings, diagnoses: list[HardwareDiagnosis]) -> str:
    nodes = "1 node" if len(findings.nodes) == 1 else f"{len(findings.nodes)} nodes"
    lines = [f"{slots_in_words(len(findings.hosts), findings.device)} on {nodes}"]
    lines.append(_table([_node_row(findings, node) for node in findings.nodes], 1))
    for slot in list(findings.slots.values())[:1]:
        lines += ["", ", ".join(f"{name} {version}" for name, version in slot["versions"].items())]
        lines += [f"{name}={value}" for name, value in sorted(slot["variables"].items())]
    for name in dict.fromkeys(line.collective for line in findings.collectives):
        rows = [
            {"size (B)": line.size, "count": line.count, "type": line.type, "redop": line.redop, "root": line.root}
            | {"time (us)": f"{line.time_us:.1f}", "algbw (GB/s)": f"{line.algbw:.3f}"}
            | {"busbw (GB/s)": f"{line.busbw:.3f}", "#wrong": line.wrong}
            for line in findings.collectives
            if line.collective == name
        ]
        lines += ["", f"{name} ({'NCCL' if findings.device == 'cuda' else 'gloo'})", _table(rows, 0)]
    if links := sorted(findings.links, key=lambda link: link.gb_per_s or 0):
        shown = f", the slowest {MOST_LINKS} of {len(links)} pairs" if len(links) > MOST_LINKS else ""
        lines += ["", f"Between nodes{shown}", _table([_link_row(findings, link) for link in links[:MOST_LINKS]], 2)]
    lines += ["", *map(str, diagnoses)]
    return "\n".join(lines + ([] if any(diagnosis.fault for diagnosis in diagnoses) else ["No fault found."]))


def _table(rows: list[Row], left_aligned: int) -> str:
    return tabulate(rows, "keys", "plain", disable_numparse=True, stralign="right", colalign=["left"] * left_aligned)


def _node_row(findings: Findings, node: Node) -> Row:
    slots = [findings.slots[rank] for rank in node.ranks if rank in findings.slots]
    free = slots[0]["shared_memory"] if slots else None
    speeds = [slot["tflops"] for slot in slots if "tflops" in slot]
    numbers = [str(slot["local_device"]) for slot in slots if slot["local_device"] is not None]
    return {
        "node": f"{node.address} ({slots[0]['hostname']})" if slots else node.address,
        "ranks": ",".join(map(str, node.ranks)),
        "device": " / ".join(dict.fromkeys(slot["device"] for slot in slots)) or "-",
        "GPUs": ",".join(slot["gpu"] for slot in slots if slot["gpu"]) or "-",
        "local numbers": ",".join(numbers) or "-",
        "least TFLOP/s": f"{min(speeds):.3g}" if speeds else "-",
        "clock": "-" if node.clock_skew_s is None else f"{node.clock_skew_s:+.3f} s",
        "/dev/shm": "-" if free is None else f"{free / 2**30:.1f} GiB",
        "run directory": {True: "visible", False: "NOT visible", None: "-"}[node.sees_run_directory],
    }


def _link_row(findings: Findings, link: Link) -> Row:
    one, other = (f"rank {rank} on {findings.hosts[rank]}" for rank in link.ranks)
    return {
        "one end": one,
        "other end": other,
        "round": link.round,
        "GB/s": "failed" if link.gb_per_s is None else f"{link.gb_per_s:.3f}",
        "retransmissions": " / ".join(map(str, link.retransmissions)),
    }
