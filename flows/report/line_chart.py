"""`line_chart` draws an SVG with leather. Import it late: leather imports IPython wherever that is installed."""

import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any
from xml.etree import ElementTree

import leather

from flows.report.time_views import svg

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#111827")
GREY = "#6b7280"
WIDTH, HEIGHT = 460, 270
MOST_POINTS, MOST_DOTS = 1000, 40
LARGEST = 1e20  # leather's decimals overflow not far above it
LONG_COORDINATE = re.compile(r'(?<=\.\d)\d{9,}(?=[ "])')

theme = leather.theme
theme.background_color, theme.label_color, theme.axis_title_gap = "none", GREY, 2
theme.title_font_family = theme.legend_font_family = theme.tick_font_family = theme.axis_title_font_family = "inherit"
theme.legend_font_size = theme.tick_font_size = theme.axis_title_font_size = 12


class UnlabelledDots(leather.Dots):
    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []


class Mark(leather.Line):
    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []

    def to_svg(self, *args: Any) -> ElementTree.Element:
        group: ElementTree.Element = super().to_svg(*args)
        group.set("class", "change")
        return group


def line_chart(title: str, series: dict[str, list[tuple[int, float]]], marks: Sequence[tuple[int, str]] = ()) -> str:
    """Draw a line for each label's (episode, value) points in `series`, and a dashed one at each of `marks`."""
    chart = leather.Chart(title)
    episodes, values = [episode for episode, _ in marks], []
    for (label, points), colour in zip(series.items(), cycle(COLOURS)):
        if not points:  # it keeps its colour, so that a run has the same one in every chart
            continue
        points = [(x, max(-LARGEST, min(y, LARGEST))) for x, y in points[:: math.ceil(len(points) / MOST_POINTS)]]
        chart.add_line(points, name=label, stroke_color=colour)
        dotted = points if len(points) <= MOST_DOTS else points[-1:]
        chart.add_series(leather.Series(dotted), UnlabelledDots(colour, radius=2.5))
        episodes += [x for x, _ in points]
        values += [y for _, y in points]
    low, high = min(values), max(values)
    padding = (abs(low) / 10 or 1) if math.isclose(low, high, rel_tol=1e-5) else 0
    for episode, colour in marks:
        ends = leather.Series([(episode, low - padding), (episode, high + padding)])
        chart.add_series(ends, Mark(colour, width=1, stroke_dasharray="4 3"))
    chart.add_y_scale(low - padding, high + padding)
    chart.add_x_scale(0, max(*episodes, 4))  # a shorter axis would have few whole ticks
    chart.add_x_axis(tick_formatter=lambda x, *_: "" if x % 1 else f"{x:.0f}", name="episode")
    chart.add_y_axis(tick_formatter=lambda y, *_: f"{float(y):.6g}")
    drawing = ElementTree.tostring(chart.to_svg_group(WIDTH, HEIGHT), encoding="unicode")
    return svg(WIDTH, HEIGHT, title, [LONG_COORDINATE.sub("", drawing)])
