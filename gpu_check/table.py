"""The report: the machine, one row for each check, and each failure's traceback. It is Markdown that reads as text."""

from collections import Counter

from gpu_check.machine import Machine
from gpu_check.runner import Result

LONGEST_NOTE = 160


def render(machine: Machine, results: list[Result], seconds: float) -> str:
    lines = [f"- GPU: {count} x {gpu}" for gpu, count in _gpus(machine).items()]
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


def _gpus(machine: Machine) -> Counter[str]:
    return Counter(
        f"{gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB, compute capability {gpu.capability[0]}.{gpu.capability[1]}"
        for gpu in machine.gpus
    )


def _table(results: list[Result]) -> list[str]:
    rows = [("Check", "Result", "Seconds", "Note")]
    for result in results:
        seconds = f"{result.seconds:.0f}" if result.seconds else ""
        rows.append((result.name, result.status, seconds, result.note[:LONGEST_NOTE].replace("|", "/")))
    width = max(len(row[0]) for row in rows)
    rows.insert(1, ("-" * width, "-" * 7, "-" * 7, "-" * 4))
    return [f"| {name:{width}} | {status:7} | {seconds:>7} | {note} |" for name, status, seconds, note in rows]
