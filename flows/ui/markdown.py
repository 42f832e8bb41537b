"""Markdown for Prefect's artifacts, in which users' and models' text stays text in both of its UIs."""

import base64
import re
from html import escape

from flows.report.sample_rows import Exchange


def as_code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_picture(title: str, svg: str) -> str:
    """Below an artifact of the type `image`, the UI would print the whole data URL."""
    return f"![{title}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def as_table(exchanges: list[Exchange]) -> str:
    """One line of HTML, inside which Markdown means nothing.

    An artifact of the type `table` would not do: one UI cuts its cells to a line, and the other reads them as Markdown.
    """
    rows = []
    for exchange in exchanges:
        data = "".join(f"<br><sub>{_html(field)}</sub>" for field in exchange.data)
        rows.append(f'<tr><td colspan="2"><b>{_html(exchange.prompt)}</b>{data}</td></tr>')
        for response in exchange.responses:
            notes = "<br>".join(map(_html, response.notes))
            turns = [
                _html(text) if trained else f"<sub><i>{_html(text)}</i></sub>" for text, trained in response.pieces
            ]
            text = "<br>".join(turns[1:]) or _html(response.text)  # the first piece is the prompt
            rows.append(f'<tr><td width="25%">{notes}</td><td>{text}</td></tr>')
    return f"<table>{''.join(rows)}</table>"


def _html(text: str) -> str:
    lines = escape(text.replace("\0", "\N{REPLACEMENT CHARACTER}")).expandtabs(4).splitlines()
    return "<br>".join(line.replace("  ", "\N{NO-BREAK SPACE} ") for line in lines)  # indentation stays
