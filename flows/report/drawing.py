"""This module draws charts as SVGs, for the report and for Prefect's artifacts."""

from collections.abc import Iterable

from flows.report.charts import Chart


def drawn(charts: Iterable[Chart]) -> dict[str, str]:
    """Return each chart's SVG by its title."""
    from flows.report.line_chart import line_chart

    return {chart.title: line_chart(chart) for chart in charts}
