"""`trace` writes a run's steps in Perfetto's Trace Event format. A host is a process there, and a slot a thread."""

from collections import Counter, defaultdict
from typing import Any

from flows.analysis.times import Record, step_name

MOST_SLICES = 30_000  # of ranks' steps. A longer run keeps its last episodes
DRIVER = "driver"


def trace(steps: list[Record]) -> dict[str, Any]:
    steps = sorted(_last_episodes(steps), key=lambda step: step["start"])
    origin = steps[0]["start"] if steps else 0.0
    events: list[Record] = []
    processes: dict[str, int] = {}
    threads: dict[tuple[str, str, int, int], int] = {}
    busy_until: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    for step in steps:
        start, end = (round((step[moment] - origin) * 1e6) for moment in ("start", "end"))
        for rank in step["ranks"] or [{}]:
            slot = step["slots"][rank["rank"]] if rank and step["slots"] else -1
            lane = rank.get("host", DRIVER), step["pool"] if rank else "stages", slot
            ends = busy_until[lane]  # slices of a thread must nest, so a step that overlaps another gets the next
            level = next((level for level, until in enumerate(ends) if until <= start), len(ends))
            ends[level : level + 1] = [end]
            pid = processes.setdefault(lane[0], len(processes) + 1)
            tid = threads.setdefault((*lane, level), len(threads) + 1000)
            where = {"ph": "X", "pid": pid, "tid": tid}
            args = {"episode": step["episode"], "model": step["model"], "source": step["source"], **rank}
            span = {"name": step_name(step), "cat": step["kind"], "ts": start, "dur": end - start}
            events.append({**where, **span, "args": args})
            if rank and step["kind"] == "run":
                events += [{**where, **part} for part in _parts(rank, start, end)]
    return {"traceEvents": _names(processes, threads) + events, "displayTimeUnit": "ms"}


def _last_episodes(steps: list[Record]) -> list[Record]:
    sizes: Counter[int] = Counter()
    for step in steps:
        sizes[step["episode"]] += len(step["ranks"]) or 1
    kept, room = set[int](), MOST_SLICES
    for episode in sorted(sizes, reverse=True):
        room -= sizes[episode]
        if kept and room < 0:
            break
        kept.add(episode)
    return [step for step in steps if step["episode"] in kept]


def _parts(rank: Record, start: int, end: int) -> list[Record]:
    """Return a slice for each kind of time. A step records only totals, so they lie end to end, not in real order."""
    computing = rank["seconds"] - rank["wait_s"] - rank["transmit_s"]
    parts = []
    for name, seconds in (("computing", computing), ("waiting", rank["wait_s"]), ("transmitting", rank["transmit_s"])):
        if (length := min(round(seconds * 1e6), end - start)) > 0:
            parts.append({"name": f"{name} (total)", "cat": name, "ts": start, "dur": length})
            start += length
    return parts


def _names(processes: dict[str, int], threads: dict[tuple[str, str, int, int], int]) -> list[Record]:
    hosts = processes.items()
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": host}} for host, pid in hosts]
    for index, ((host, pool, slot, level), tid) in enumerate(sorted(threads.items())):
        name = pool + (f" / {slot}" if slot >= 0 else "") + (" (alongside)" if level else "")
        where = {"ph": "M", "pid": processes[host], "tid": tid}
        events.append({**where, "name": "thread_name", "args": {"name": name}})
        events.append({**where, "name": "thread_sort_index", "args": {"sort_index": index}})
    return events
