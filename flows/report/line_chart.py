"""`line_chart` draws an SVG with leather. Import it late: leather imports IPython wherever that is installed."""

import math
import re
from typing import Any
from xml.etree import ElementTree

import leather

from flows.report.charts import GREY, Chart, Mark
from flows.report.time_views import svg

STROKES = {"change": (1, "4 3"), "onset": (2, "2 3")}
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


class Rule(leather.Line):
    def __init__(self, mark: Mark) -> None:
        width, dashes = STROKES[mark.kind]
        super().__init__(mark.colour, width=width, stroke_dasharray=dashes)
        self._mark = mark

    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []

    def to_svg(self, *args: Any) -> ElementTree.Element:
        group: ElementTree.Element = super().to_svg(*args)
        group.set("class", self._mark.kind)
        return group


def line_chart(wanted: Chart) -> str:
    chart = leather.Chart(wanted.title)
    episodes, values = [mark.episode for mark in wanted.marks], []
    for label, colour, points in wanted.lines():
        points = [(x, max(-LARGEST, min(y, LARGEST))) for x, y in points[:: math.ceil(len(points) / MOST_POINTS)]]
        chart.add_line(points, name=label, stroke_color=colour)
        dotted = points if len(points) <= MOST_DOTS else points[-1:]
        chart.add_series(leather.Series(dotted), UnlabelledDots(colour, radius=2.5))
        episodes += [x for x, _ in points]
        values += [y for _, y in points]
    low, high = min(values), max(values)
    padding = (abs(low) / 10 or 1) if math.isclose(low, high, rel_tol=1e-5) else 0
    for mark in wanted.marks:
        chart.add_series(leather.Series([(mark.episode, low - padding), (mark.episode, high + padding)]), Rule(mark))
    chart.add_y_scale(low - padding, high + padding)
    chart.add_x_scale(0, max(*episodes, 4))  # a shorter axis would have few whole ticks
    chart.add_x_axis(tick_formatter=lambda x, *_: "" if x % 1 else f"{x:.0f}", name="episode")
    chart.add_y_axis(tick_formatter=lambda y, *_: f"{float(y):.6g}")
    drawing = ElementTree.tostring(chart.to_svg_group(WIDTH, HEIGHT), encoding="unicode")
    return svg(WIDTH, HEIGHT, wanted.title, [LONG_COORDINATE.sub("", drawing)])
