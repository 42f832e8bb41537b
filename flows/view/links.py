"""These functions give the addresses of the viewer's pages, relative to where the viewer is mounted."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode


def link(page: str, /, **query: Any) -> str:
    """Return the address of `page`, without the parameters that are empty. A list repeats its parameter."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, doseq=True, errors='replace')}"


def run_name(folder: Path, run: Path) -> str:
    """Return what the viewer of `folder` calls `run`. The page of a run outside `folder` says how to open it."""
    name = os.path.relpath(run, folder)
    if name.startswith(os.pardir):  # one of the two may be spelled through a symbolic link
        return os.path.relpath(run.resolve(), folder.resolve())
    return name


def run_link(folder: Path, run: Path) -> str:
    return link("run", run=run_name(folder, run))


def report_link(folder: Path, run: Path) -> str:
    return link("report", run=run_name(folder, run))


def compare_link(folder: Path, runs: Iterable[Path]) -> str:
    return link("compare", run=[run_name(folder, run) for run in runs])
