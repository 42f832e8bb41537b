"""From the doctor's measurements to verdicts."""

import statistics
from collections.abc import Iterable, Iterator

from flows.analysis.packet_loss import packet_loss
from flows.analysis.verdict import Verdict, listed
from flows.doctor.measurement import Findings, Link

MOST_SKEW_S = 1.0
LEAST_SHARED_MEMORY = 2**30
# Shares of what the others reach. Processes on shared cores differ far more than GPUs do.
SLOW_DEVICE = {"cuda": 0.75, "cpu": 0.25}
SLOW_LINK = {"cuda": 0.6, "cpu": 0.15}
REACH = (
    "Nodes must reach each other on every port. Check firewalls and the MTU, and that NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME name the interface between them. network.env.NCCL_DEBUG=INFO shows what NCCL chose."
)


def diagnose(findings: Findings) -> list[Verdict]:
    checks = (_plugin, _breakdowns, _run_directory, _versions, _devices, _node_notes, _links, _results)
    return sorted((verdict for check in checks for verdict in check(findings)), key=lambda verdict: not verdict.fault)


def _verdict(findings: Findings, kind: str, ranks: Iterable[int], what: str, step: str, fault: bool = True) -> Verdict:
    """`what` follows the name of the ranks, which is that of their hosts where they are all that those have."""
    ranks = sorted(ranks)
    hosts = tuple(dict.fromkeys(findings.hosts[rank] for rank in ranks))
    names = {findings.hosts[rank]: slot["hostname"] for rank, slot in findings.slots.items()}
    who = listed([f"{host} ({names[host]})" if host in names else host for host in hosts])
    if len(ranks) < sum(host in hosts for host in findings.hosts):
        who = f"Rank{'s' * (len(ranks) > 1)} {listed(ranks)} on {who}"
    return Verdict(kind, f"{who}: {what}", step, fault, hosts, ranks[0] if len(ranks) == 1 else None)


def _plugin(findings: Findings) -> Iterator[Verdict]:
    variables = {rank: slot["variables"] for rank, slot in findings.slots.items()}
    ranks = [
        rank for rank, env in variables.items() if "NCCL_FASTRAK_IFNAME" in env and env.get("NCCL_NET_PLUGIN") != "none"
    ]
    if ranks and len(findings.nodes) == 1:
        what = "the TCPXO plugin is on in a job of one node, for which Slurm does not start its receive service."
        step = "Use network=tcpxo, which turns it off for such a job, or set network.env.NCCL_NET_PLUGIN=none."
        yield _verdict(findings, "network_plugin", ranks, what, step, fault=findings.device == "cuda")


def _breakdowns(findings: Findings) -> Iterator[Verdict]:
    for breakdown in findings.breakdowns:
        errors = breakdown.errors
        error = min(
            (errors[rank] for rank in breakdown.silent or errors), key=lambda text: text.startswith("no answer")
        )
        if breakdown.during == "start":
            step = "Check that Rota, the device's driver and the network profile's files are installed there."
            yield _verdict(findings, "no_start", errors, f"the probe did not start: {error}", step)
        elif breakdown.silent:
            step = "Look there for a stopped or killed process or a hung device (`dmesg`, the node's Ray logs)."
            yield _verdict(
                findings, "lost_rank", breakdown.silent, f"fell silent during {breakdown.during}: {error}", step
            )
        else:
            yield _verdict(findings, "hung", errors, f"alive, but {breakdown.during} did not finish: {error}", REACH)


def _run_directory(findings: Findings) -> Iterator[Verdict]:
    if ranks := [rank for node in findings.nodes if node.sees_run_directory is False for rank in node.ranks]:
        what = f"a file that was written to '{findings.run_directory}' is not visible there."
        yield _verdict(
            findings, "run_directory", ranks, what, "Put runtime.output_dir on a file system that all nodes share."
        )


def _versions(findings: Findings) -> Iterator[Verdict]:
    versions = {rank: slot["versions"] for rank, slot in findings.slots.items()}
    for package in dict.fromkeys(name for own in versions.values() for name in own):
        found = {rank: own.get(package, "missing") for rank, own in versions.items()}
        usual = statistics.mode(found.values())
        if odd := {rank: version for rank, version in found.items() if version != usual}:
            what = f"{package} is {listed(sorted(set(odd.values())))}, and {usual} elsewhere."
            step = "Install the same versions on every node, or start all from one image."
            yield _verdict(
                findings, "versions", odd, what, step, fault=package not in ("driver", "rota-rlhf", "sglang")
            )


def _devices(findings: Findings) -> Iterator[Verdict]:
    gpus = [slot["uuid"] for slot in findings.slots.values()]
    if twice := [rank for rank, slot in findings.slots.items() if slot["uuid"] and gpus.count(slot["uuid"]) > 1]:
        step = "Start one Ray node on each machine, with no more --num-gpus than it has."
        yield _verdict(findings, "shared_device", twice, "several slots are one GPU.", step)
    for model in dict.fromkeys(slot["device"] for slot in findings.slots.values()):
        speeds = {
            rank: slot["tflops"]
            for rank, slot in findings.slots.items()
            if slot["device"] == model and "tflops" in slot
        }
        usual = statistics.median_high(speeds.values()) if speeds else 0
        if slow := [rank for rank, speed in speeds.items() if speed < SLOW_DEVICE[findings.device] * usual]:
            what = f"a matrix product runs at {min(speeds.values()):.3g} TFLOP/s, and at {usual:.3g} elsewhere."
            step = "Look for throttling, errors and other processes there (`nvidia-smi -q -d PERFORMANCE,ECC`, `top`)."
            yield _verdict(findings, "slow_device", slow, what, step, fault=findings.device == "cuda")


def _node_notes(findings: Findings) -> Iterator[Verdict]:
    if skewed := [node for node in findings.nodes if abs(node.clock_skew_s or 0) > MOST_SKEW_S]:
        what = f"the clock is up to {max(abs(node.clock_skew_s or 0) for node in skewed):.1f} s from the driver's."
        ranks = [rank for node in skewed for rank in node.ranks]
        yield _verdict(findings, "clock", ranks, what, "Run chrony or another NTP client there.", fault=False)
    free = {rank: slot["shared_memory"] for rank, slot in findings.slots.items() if slot["shared_memory"] is not None}
    if short := [rank for rank in free if free[rank] < LEAST_SHARED_MEMORY]:
        what = f"/dev/shm has {min(free.values()) / 2**20:.0f} MiB free. NCCL and Ray's object store both use it."
        step = "Give the container more (docker run --shm-size=16g), or clear what dead jobs left there."
        yield _verdict(findings, "shared_memory", short, what, step, fault=findings.device == "cuda")


def _links(findings: Findings) -> Iterator[Verdict]:
    if broken := [link for link in findings.links if link.error]:
        what = f"the transfer to another node failed in {len(broken)} of {len(findings.links)} pairs: {broken[0].error}"
        yield _verdict(findings, "no_link", _to_blame(broken, findings.links) or _ends(broken), what, REACH)
    if lossy := packet_loss(findings.counters):
        yield lossy
    speeds = sorted(link.gb_per_s for link in findings.links if link.gb_per_s)
    usual = speeds[len(speeds) * 3 // 4] if speeds else 0  # among three nodes, a bad one is in two pairs of three
    slow = [link for link in findings.links if link.gb_per_s and link.gb_per_s < SLOW_LINK[findings.device] * usual]
    ranks = [rank for rank in _to_blame(slow, findings.links) if not (lossy and findings.hosts[rank] in lossy.hosts)]
    if ranks:
        best = max(link.gb_per_s or 0 for link in slow if set(link.ranks) & set(ranks))
        what = f"at most {best:.3g} GB/s with each node that it met, where other pairs reach {usual:.3g}."
        step = "Check that link's speed (`ibstat`, `ethtool`), its PCIe width (`lspci -vv`) and other traffic on it."
        yield _verdict(findings, "slow_link", ranks, what, step)


def _to_blame(bad: list[Link], links: list[Link]) -> set[int]:
    """The ranks that did badly with every partner. One that met only a proven culprit is not among them."""
    suspects = _ends(bad) - _ends([link for link in links if link not in bad])
    proven = {rank for rank in suspects if sum(rank in link.ranks for link in bad) > 1}
    return proven | (suspects - _ends([link for link in bad if proven & set(link.ranks)]))


def _ends(links: list[Link]) -> set[int]:
    return {rank for link in links for rank in link.ranks}


def _results(findings: Findings) -> Iterator[Verdict]:
    if ranks := [rank for rank, slot in findings.slots.items() if slot.get("wrong")]:
        names = listed(list(dict.fromkeys(line.collective for line in findings.collectives if line.wrong)))
        step = "Do not train here. Look for memory errors (`nvidia-smi -q -d ECC`), and leave out each node in turn."
        yield _verdict(findings, "wrong_results", ranks, f"{names} gave wrong numbers.", step)
