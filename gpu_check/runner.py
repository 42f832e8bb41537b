"""This module runs the checks within one time limit, in new processes after each failure, and renders their report."""

import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from gpu_check.checks import Check
from gpu_check.machine import Machine
from gpu_check.ranks import NoAnswer, RankFailure, Ranks

START_S = 180  # importing the packages from a cold or shared disk can take minutes
OUT_OF_TIME = "out of time: run it with --only, or give more --minutes"
LONGEST_NOTE = 160


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "FAILED", "skipped"]
    note: str
    seconds: float = 0.0
    details: str = ""  # of a failure


class CheckRunner:
    def __init__(self, machine: Machine, deadline: float) -> None:
        self._machine, self._deadline = machine, deadline
        self._ranks: Ranks | None = None
        self._layout = (0, 0)

    def run(self, check: Check) -> Result:
        obstacle = self._machine.obstacle(check)
        if obstacle:
            return Result(check.name, "skipped", obstacle)
        if self._time_left() <= 0:
            return Result(check.name, "skipped", OUT_OF_TIME)
        start = time.monotonic()
        limit_s: float = START_S
        try:
            ranks = self._ranks_for(check)
            limit_s = math.inf if check.is_heavy else check.limit_s
            note = ranks.call(check.function, check.arguments, min(limit_s, self._time_left()))[0]
        except RankFailure as failure:
            result = self._judged(check, failure, limit_s)
            self.close()  # the CUDA context or DeepSpeed's globals may be spoilt, and would fail the next checks
        else:
            result = Result(check.name, "ok", note or "")
        return replace(result, seconds=time.monotonic() - start)

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = None

    def _ranks_for(self, check: Check) -> Ranks:
        # DeepSpeed allows a process only one size of tensor parallelism.
        layout = (check.gpus, check.arguments.get("tensor_model_parallel_size", 1))
        if self._ranks is None or layout != self._layout:
            self.close()
            self._ranks, self._layout = Ranks(check.gpus), layout
            self._ranks.join(min(START_S, self._time_left()))
        return self._ranks

    def _judged(self, check: Check, failure: RankFailure, limit_s: float) -> Result:
        if isinstance(failure, NoAnswer):
            if self._time_left() <= 0:
                return Result(check.name, "skipped", OUT_OF_TIME)
            return Result(check.name, "FAILED", f"it hung: no answer in {limit_s:.0f} s", details=failure.details)
        if check.is_heavy and str(failure).startswith("OutOfMemoryError"):
            return Result(check.name, "skipped", "it does not fit in the GPU's free memory")
        return Result(check.name, "FAILED", str(failure), details=failure.details)

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()


def render(machine: Machine, results: list[Result], seconds: float) -> str:
    """Return the report, in Markdown that reads as text: the machine, a row for each check, and the tracebacks."""
    gpus = Counter((gpu.name, round(gpu.total_bytes / 2**30), *gpu.capability) for gpu in machine.gpus)
    lines = []
    for (name, gib, major, minor), count in gpus.items():
        lines.append(f"- GPU: {count} x {name}, {gib} GiB, compute capability {major}.{minor}")
    lines.append(f"- Free on the first GPU: {machine.free_bytes / 2**30:.1f} GiB")
    lines.append("- Versions: " + ", ".join(f"{name} {version}" for name, version in machine.versions.items()))
    counts = Counter(result.status for result in results)
    summary = f"{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped, in {seconds:.0f} s."
    lines += ["", *_table(results), "", summary]

    names_by_details: dict[str, list[str]] = {}
    for result in results:
        if result.details:
            names_by_details.setdefault(result.details, []).append(result.name)
    for details, names in names_by_details.items():
        lines += ["", f"Failed: {'; '.join(names)}", "```", details.rstrip(), "```"]
    return "\n".join(lines)


def _table(results: list[Result]) -> list[str]:
    rows = [("Check", "Result", "Seconds", "Note")]
    for result in results:
        seconds = f"{result.seconds:.0f}" if result.seconds else ""
        rows.append((result.name, result.status, seconds, result.note[:LONGEST_NOTE].replace("|", "/")))
    width = max(len(row[0]) for row in rows)
    rows.insert(1, ("-" * width, "-" * 7, "-" * 7, "-" * 4))
    return [f"| {name:{width}} | {status:7} | {seconds:>7} | {note} |" for name, status, seconds, note in rows]
