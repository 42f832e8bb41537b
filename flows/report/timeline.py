"""This module shows where the time went: as a table, and as an SVG with a lane for each slot."""

from collections import defaultdict
from html import escape

from flows.analysis.times import Record, episode_steps, step_name
from flows.report.svg import svg, text

COLOURS = {"run": "#2563eb", "offload": "#ea580c", "onload": "#f59e0b", "sync": "#16a34a", "save": "#9333ea"}
ROLLOUT, IDLE = "#0891b2", "#eef0f3"
WIDTH, LEFT, LANE_WIDTH, TOP = 1200, 130, 1058, 34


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
