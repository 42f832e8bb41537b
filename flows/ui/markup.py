"""These functions write the Markdown of artifacts. What a model or a user wrote stays text in it."""

import base64
import os
import re
import shlex
from html import escape
from pathlib import Path

from flows.health.findings import Finding
from flows.report.sample_rows import Exchange
from flows.ui.api import VIEWER
from flows.view.links import compare_link, report_link, run_link


def way_to_the_viewer(viewed: Path | None, run: Path, parent: str | None) -> tuple[str, str]:
    """Return the description and the text of the artifact `viewer`: links where `viewed` holds the runs, or commands.

    The links name no host or port, so that they open through any tunnel.
    """
    runs = [Path(parent), run] if parent else [run]
    shown = [one for one in runs if viewed and one.resolve().is_relative_to(viewed.resolve())]
    pages = {}
    if viewed and parent and shown == runs:
        pages["Compare with its parent"] = compare_link(viewed, runs)
    if viewed and run in shown:
        pages |= {"Curves and samples": run_link(viewed, run), "Report": report_link(viewed, run)}
    links = " · ".join(f"[{title}]({VIEWER}/{address})" for title, address in pages.items())
    paragraphs = [links] if links else []
    if shown != runs:
        command = f"python -m flows.view {shlex.quote(os.path.commonpath([one.parent for one in runs]))}"
        subject = "this run beside its parent" if parent else "this run"
        paragraphs += [f"This server does not show {subject}. For a page that does:", as_code_block(command)]
    if viewed is None:
        paragraphs.append("A run's page may not refresh its artifacts on this server. Reload it for the newest.")
    return links or "The command that shows the curves and all samples", "\n\n".join(paragraphs)


def as_findings(findings: list[Finding], collapse: Finding | None) -> tuple[str, str]:
    """Return the description and the text of the artifact `health`."""
    if not findings:
        return "No sign of trouble", "No sign of trouble in the learning has been seen so far."
    rows = []
    for finding in reversed(findings):
        rows.append(f'<tr><td colspan="2"><b>{_html(finding.describe())}</b></td></tr>')
        details = (finding.sample or {}) | ({"action": finding.action} if finding.action else {})
        rows += [f'<tr><td width="25%">{_html(name)}</td><td>{_html(text)}</td></tr>' for name, text in details.items()]
    summary = f"Collapsed since episode {collapse.onset}" if collapse else f"Not collapsed. Findings: {len(findings)}"
    return summary, f"<table>{''.join(rows)}</table>"


def as_code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_picture(title: str, svg: str) -> str:
    """Embed an SVG in Markdown. Below an artifact of the type `image`, the UI would print the whole data URL."""
    return f"![{title}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def as_table(exchanges: list[Exchange]) -> str:
    """Return the samples as one line of HTML, inside which Markdown means nothing, so that their text stays text.

    An artifact of the type `table` would not do: one UI cuts its cells to a line, and the other reads them as Markdown.
    """
    rows = []
    for exchange in exchanges:
        data = "".join(f"<br><sub>{_html(field)}</sub>" for field in exchange.data)
        rows.append(f'<tr><td colspan="2"><b>{_html(exchange.prompt)}</b>{data}</td></tr>')
        for response in exchange.responses:
            notes = "<br>".join(map(_html, response.notes))
            pieces = response.pieces[1:]  # the first is the prompt
            turns = [_html(text) if trained else f"<sub><i>{_html(text)}</i></sub>" for text, trained in pieces]
            text = "<br>".join(turns) or _html(response.text)
            rows.append(f'<tr><td width="25%">{notes}</td><td>{text}</td></tr>')
    return f"<table>{''.join(rows)}</table>"


def _html(text: str) -> str:
    lines = escape(text.replace("\0", "\N{REPLACEMENT CHARACTER}")).expandtabs(4).splitlines()
    return "<br>".join(line.replace("  ", "\N{NO-BREAK SPACE} ") for line in lines)  # indentation stays
