"""The doctor's findings and diagnoses, for a terminal and as JSON."""

from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from flows.analysis.hardware import HardwareDiagnosis
from flows.doctor.measurement import Findings, Link, Node
from flows.plan.estimates.nodes import slots_in_words

FORMAT_VERSION = 1
MOST_LINKS = 12
Row = dict[str, Any]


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
