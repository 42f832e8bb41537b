"""An SVG with a row for each rank and a column for each step, shaded by how the rank spent that step."""

import math
from collections.abc import Sequence

import numpy as np

from flows.analysis.times import KINDS_OF_TIME, StepTimes
from flows.report.svg import svg, text

MOST_ROWS, MOST_COLUMNS, SHADES = 64, 80, 12
WIDTH, LEFT, GAP, TOP = 1200, 210, 22, 34
# A row that stands for several ranks shows the one that looks most like a culprit.
PANELS = {"computing": ("#1d4ed8", np.fmax), "waiting": ("#4b5563", np.fmin), "transmitting": ("#c2410c", np.fmax)}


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
    height, width = max(7, min(30, 420 // len(starts))), (WIDTH - LEFT) // len(PANELS) - GAP
    bottom, parts = TOP + height * len(starts), []
    for row, start in list(enumerate(starts))[:: math.ceil(12 / height)]:
        (pool, slot), last = lanes[start], lanes[min(start + depth, len(lanes)) - 1][1]
        label = f"{pool} / {slot}{f'-{last}' if depth > 1 else ''} on {hosts[pool, slot]}"
        parts.append(text(LEFT - 8, TOP + (row + 0.5) * height + 4, label, 'text-anchor="end"'))
    for index, (kind, (colour, worst)) in enumerate(PANELS.items()):
        left, cells = LEFT + index * (width + GAP), worst.reduceat(shares[index], starts)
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
