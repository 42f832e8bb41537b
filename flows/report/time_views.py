"""This module shows where the time went: as a table, as a timeline of the slots, and as a heat map of the ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape

import numpy as np

from flows.analysis.times import KINDS_OF_TIME, Record, StepTimes, episode_steps, step_name

COLOURS = {"run": "#2563eb", "offload": "#ea580c", "onload": "#f59e0b", "sync": "#16a34a", "save": "#9333ea"}
ROLLOUT, IDLE = "#0891b2", "#eef0f3"
WIDTH, LEFT, LANE_WIDTH, TOP = 1200, 130, 1058, 34
MOST_ROWS, MOST_COLUMNS, SHADES = 64, 80, 12
MAP_LEFT, GAP = 210, 22
# A row that stands for several ranks shows the one that looks most like a culprit.
PANELS = {"computing": ("#1d4ed8", np.fmax), "waiting": ("#4b5563", np.fmin), "transmitting": ("#c2410c", np.fmax)}


class TimeSpent:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._episodes: set[int] = set()

    def add(self, steps: list[Record]) -> "TimeSpent":
        for step in episode_steps(steps):
            self._seconds[step_name(step) if step["kind"] == "run" else step["kind"]] += step["end"] - step["start"]
            self._episodes.add(step["episode"])
        return self

    def rows(self) -> list[dict[str, str]]:
        """Return a row for each step. Shares are of all steps' time, which passes the wall time where they overlap."""
        total, episodes = sum(self._seconds.values()) or 1.0, len(self._episodes)
        return [
            {"step": name, "seconds an episode": f"{seconds / episodes:.3f}", "share": f"{seconds / total:.1%}"}
            for name, seconds in sorted(self._seconds.items(), key=lambda item: -item[1])
        ]


def last_episodes(steps: list[Record], count: int, ahead: int) -> list[Record]:
    """Return the last `count` episodes' steps, with the rounds that ran beside them for episodes `ahead` later."""
    beside = [step["episode"] - (ahead if step.get("round") else 0) for step in steps]
    first = max(beside, default=0) - count + 1
    return [step for step, episode in zip(steps, beside, strict=True) if episode >= first]


def timeline(steps: list[Record]) -> str:
    from leather import Linear

    lanes = sorted({(step["pool"], slot) for step in steps for slot in step["slots"]})
    if not lanes:
        return ""
    start, end = min(step["start"] for step in steps), max(step["end"] for step in steps)
    lane_height = max(3, min(34, 640 // len(lanes)))
    top = {lane: TOP + index * (lane_height + (2 if lane_height > 6 else 0)) for index, lane in enumerate(lanes)}
    bottom = top[lanes[-1]] + lane_height

    def across(moment: float) -> float:
        return round(LEFT + (moment - start) / (end - start or 1) * LANE_WIDTH, 1)

    parts = []
    in_rounds = any(step.get("round") for step in steps)
    legend = ({"rollout": ROLLOUT} if in_rounds else {}) | COLOURS | {"idle": IDLE}
    for index, (kind, colour) in enumerate(legend.items()):
        left = LEFT + 90 * index
        parts += [f'<rect x="{left}" y="10" width="12" height="12" fill="{colour}"/>', text(left + 17, 20, kind)]
    for index, lane in enumerate(lanes):
        parts.append(f'<rect x="{LEFT}" y="{top[lane]}" width="{LANE_WIDTH}" height="{lane_height}" fill="{IDLE}"/>')
        if lane_height >= 12 or index % 8 == 0:
            parts.append(text(LEFT - 8, top[lane] + lane_height / 2 + 4, f"{lane[0]} / {lane[1]}", 'text-anchor="end"'))
    for step in sorted(steps, key=lambda step: step["kind"] in ("onload", "offload")):
        x, width = across(step["start"]), max(across(step["end"]) - across(step["start"]) - 0.6, 0.8)
        height = lane_height * (0.35 if step["kind"] in ("onload", "offload") else 1)  # a transfer may overlap a run
        name = step_name(step)
        when = f"episode {step['episode']}" + (f" round {step['round']}" if step.get("round") else "")
        hint = escape(f"{when}: {name}, {step['end'] - step['start']:.3f} s")
        colour = ROLLOUT if step.get("round") and step["kind"] == "run" else COLOURS[step["kind"]]
        label = f"{name}, episode {step['episode']}" if in_rounds and width > 6.2 * (len(name) + 16) else name
        for slot in step["slots"]:
            y = top[step["pool"], slot] + lane_height - height
            box = f'x="{x}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
            parts.append(f'<rect {box} fill="{colour}"><title>{hint}</title></rect>')
            if height >= 14 and width > 6.2 * len(name) + 6:
                parts.append(text(x + 4, y + height / 2 + 4, label, 'fill="#fff" pointer-events="none"'))
    parts += [
        text(across(start + second), bottom + 16, f"{second:g} s", 'text-anchor="middle"')
        for second in map(float, Linear(0, end - start).ticks())
        if second < (end - start) * 0.98
    ]
    return svg(WIDTH, bottom + 26, "Timeline", parts)


def heat_map(steps: Sequence[StepTimes]) -> str:
    """Draw a row for each rank and a column for each step, shaded by the rank's time. Return "" for single ranks."""
    steps = [step for step in steps if len(step.ranks) > 1]
    if not steps:
        return ""
    layouts = dict.fromkeys(step.places for step in steps)
    hosts = {(pool, slot): host for places in layouts for pool, slot, host in places}
    row_of = {lane: row for row, lane in enumerate(sorted(hosts))}
    rows_of = {places: np.array([row_of[place[:2]] for place in places]) for places in layouts}
    depth, span = math.ceil(len(hosts) / MOST_ROWS), math.ceil(len(steps) / MOST_COLUMNS)
    seconds = np.zeros((len(KINDS_OF_TIME), len(hosts), math.ceil(len(steps) / span)))
    for number, step in enumerate(steps):
        seconds[:, rows_of[step.places], number // span] += [getattr(step, kind) for kind in KINDS_OF_TIME]
    with np.errstate(invalid="ignore"):
        shares = seconds / seconds.sum(0)

    lanes, starts = list(row_of), range(0, len(hosts), depth)
    height, width = max(7, min(30, 420 // len(starts))), (WIDTH - MAP_LEFT) // len(PANELS) - GAP
    bottom, parts = TOP + height * len(starts), []
    for row, start in list(enumerate(starts))[:: math.ceil(12 / height)]:
        (pool, slot), last = lanes[start], lanes[min(start + depth, len(lanes)) - 1][1]
        label = f"{pool} / {slot}{f'-{last}' if depth > 1 else ''} on {hosts[pool, slot]}"
        parts.append(text(MAP_LEFT - 8, TOP + (row + 0.5) * height + 4, label, 'text-anchor="end"'))
    for index, (kind, (colour, worst)) in enumerate(PANELS.items()):
        left, cells = MAP_LEFT + index * (width + GAP), worst.reduceat(shares[index], starts)
        darkest = max(float(np.nanmax(cells, initial=0)), 0.1)
        parts += [
            text(left, 24, kind, 'font-size="14" font-weight="600" fill="#111827"'),
            text(left + width, 24, f"darkest: {darkest:.0%} of the rank's time", 'text-anchor="end"'),
            f'<g transform="translate({left} {TOP}) scale({width / cells.shape[1]:.4f} {height})" fill="{colour}" '
            f'shape-rendering="crispEdges">{_shaded(cells / darkest)}</g>',
            f'<rect x="{left}" y="{TOP}" width="{width}" height="{bottom - TOP}" fill="none" stroke="#d1d5db"/>',
            text(left, bottom + 15, f"episode {steps[0].episode}"),
            text(left + width / 2, bottom + 15, f"{len(steps):,} steps, in order", 'text-anchor="middle"'),
            text(left + width, bottom + 15, f"episode {steps[-1].episode}", 'text-anchor="end"'),
        ]
    return svg(WIDTH, bottom + 26, "Ranks by steps", parts)


def _shaded(cells: np.ndarray) -> str:
    """Draw the cells with one path for each shade, which keeps thousands of them small."""
    shades = np.rint(np.nan_to_num(cells) * SHADES)
    paths = {
        shade: "".join(f"M{column} {row}h1v1h-1z" for row, column in np.argwhere(shades == shade).tolist())
        for shade in range(1, SHADES + 1)
    }
    return "".join(f'<path d="{path}" opacity="{shade / SHADES:.2f}"/>' for shade, path in paths.items() if path)


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'


def svg(width: float, height: float, title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="11" fill="#6b7280">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )
