"""This module writes a rehearsal in words and as JSON."""

from dataclasses import asdict
from typing import Any

from flows.plan.estimates.estimate import gib
from flows.plan.estimates.rehearsal import RehearsedStep
from flows.plan.render import table


def rehearsal_json(steps: list[RehearsedStep]) -> list[dict[str, Any]]:
    return [
        {"phase": one.phase, "id": one.step.id, "worker_group": one.worker_group, "planned_bytes": one.planned_bytes}
        | asdict(one.measured)
        for one in steps
    ]


def rehearsal_text(steps: list[RehearsedStep]) -> str:
    shown = [one for one in steps if one.step.kind not in ("offload", "onload")]
    peaks = [
        [one.step.label, gib(one.planned_bytes), gib(one.measured.peak_bytes), one.measured.where, one.measured.work]
        for one in shown
    ]
    lines = ["Rehearsal: one rank's tensors, on the meta device"]
    lines += table([["step", "planned", "rehearsed", "the peak is in", "work"], *peaks])
    collectives = [
        [one.step.label, sent.name, str(sent.ranks), f"{sent.calls:,}", gib(sent.total_bytes), gib(sent.largest_bytes)]
        for one in shown
        for sent in one.measured.collectives
    ]
    if collectives:
        lines += ["", *table([["step", "collective", "ranks", "calls", "in all", "the largest"], *collectives])]
    return "\n".join(lines)
