"""`viewer` is the ASGI app that shows a folder of runs. It only reads, and whoever serves it must guard it."""

import json
from dataclasses import asdict
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from xxhash import xxh3_64_hexdigest

from conf.errors import Refusal
from flows.health.samples import signs_of
from flows.report import charts, headlines, sample_rows, thumbnails
from flows.report.history import History
from flows.report.page import render_report
from flows.store import durable
from flows.store.samples import piece_text
from flows.view import excerpts
from flows.view.links import link
from flows.view.pages import BadQuery, Pages
from flows.view.reading import Deadline, stamp
from flows.view.runs import NotFound, RunFolder, readable
from stages.images.references import split_at_images

HERE = Path(__file__).parent
PAGES = {"/": "runs"} | {f"/{name}": name for name in ("compare", "run", "prompts", "prompt", "samples", "sample")}
# Plotly adds an empty <style>, whose hash this is, and fills it through the DOM. Its style for maps stays blocked.
EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {EMPTY_STYLE}; connect-src 'self'; img-src 'self' data:; "
    "form-action 'self'; base-uri 'none'"
)
# A stored report is whatever lies in the run directory, so it gets no scripts and no share in this origin.
REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
STATUS = {NotFound: 404, BadQuery: 400}
UNREADABLE = 409


def viewer(folder: Path) -> Starlette:
    """Return the app. Its addresses are all relative, so it may be mounted under any prefix."""
    runs = RunFolder(folder)
    routes = [
        *(Route(path, partial(_page, runs, name)) for path, name in PAGES.items()),
        Route("/report", partial(_report, runs)),
        Route("/image", partial(_image, runs)),
        Mount("/static", StaticFiles(directory=HERE / "static")),
        Mount("/plotly", StaticFiles(directory=_plotly_folder())),
    ]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=1)])


def _page(folder: RunFolder, name: str, request: Request) -> Response:
    """Answer with the page, or with 304 to a page that asks whether the runs have changed since it was made."""
    attempt = request.headers.get("rota-attempt", "")
    deadline = Deadline(int(attempt) if attempt.isdecimal() else 0)
    try:
        shown = folder.names() if name == "runs" else request.query_params.getlist("run") or ["."]
        version = f'"{xxh3_64_hexdigest(ascii([(run, folder.stamps(run)) for run in shown]).encode())}"'
        if request.headers.get("if-none-match") == version:
            return Response(status_code=304, headers=HEADERS)
        with readable(folder.path):
            context = getattr(Pages(folder, request.query_params, deadline), name)()
            is_partial = deadline.was_missed
            return _render(name, folder, version="" if is_partial else version, is_partial=is_partial, **context)
    except Refusal as refusal:
        return _problem(folder, refusal)


def _report(folder: RunFolder, request: Request) -> Response:
    """Answer with the stored report of a finished run, and with one made in memory for any other."""
    try:
        run = folder.open(request.query_params.get("run", "."), request.query_params.get("task", ""))
        file = run.path / "report.html"
        written, measured = stamp(file), stamp(run.history.directory.metrics.path)
        is_current = run.history.metadata.finished and written and measured and written[2] >= measured[2]
        is_stored = is_current and not file.is_symlink() and not run.history.task
        with readable(run.path):
            content = file.read_bytes() if is_stored else _made_report(run.history)
    except Refusal as refusal:
        return _problem(folder, refusal)
    return HTMLResponse(content, headers=HEADERS | {"Content-Security-Policy": REPORT_POLICY})


def _image(folder: RunFolder, request: Request) -> Response:
    """Answer with a JPEG that is made here, so that no file of the data reaches the browser."""
    query = request.query_params
    edge = thumbnails.EDGES.get(query.get("size", ""))
    try:
        store = folder.images(query.get("run", "."))
    except Refusal as refusal:
        return _problem(folder, refusal)
    content = edge and thumbnails.thumbnail(store, query.get("hash", ""), edge)
    if not content:
        return _problem(folder, NotFound("The run has no such image that can be shown. Is Pillow installed?"))
    # A page that follows a run asks again after each episode, and a hash never names another image.
    return Response(content, media_type="image/jpeg", headers=HEADERS | {"Cache-Control": "private, max-age=86400"})


@lru_cache(4)
def _made_report(history: History) -> bytes:
    return render_report(history).encode(errors="replace")


def _problem(folder: RunFolder, refusal: Refusal) -> Response:
    status = STATUS.get(type(refusal), UNREADABLE)
    return _render("problem", folder, status, version="", is_partial=False, problem=str(refusal))


def _render(name: str, folder: RunFolder, status: int = 200, **context: Any) -> Response:
    html = _templates().get_template(f"{name}.html.j2").render(page=name, folder=folder.path, **context)
    return HTMLResponse(html.encode(errors="replace"), status, HEADERS | {"Content-Security-Policy": POLICY})


@lru_cache(1)
def _templates() -> Environment:
    templates = Environment(loader=FileSystemLoader(HERE / "templates"), autoescape=True, undefined=StrictUndefined)
    templates.globals |= {
        "link": link,
        "zip": zip,
        "signs_of": signs_of,
        "notes_of": sample_rows.notes_of,
        "prompt_text": sample_rows.prompt_text,
        "excerpts_of": excerpts.excerpts_of,
        "turns_of": excerpts.turns_of,
        "as_text": sample_rows.as_text,
        "images_of": sample_rows.images_of,
        "split_at_images": split_at_images,
        "piece_text": piece_text,
        "size_of": lambda image, size: thumbnails.fitted(image.width, image.height, thumbnails.EDGES[size]),
        "headlines": headlines.headlines,
        "progress": headlines.progress,
        "collapse_in_words": headlines.collapse_in_words,
        "colours": charts.COLOURS,
    }
    templates.filters |= {"as_json": _as_json, "percent": "{:.0%}".format, "count": "{:,}".format}
    return templates


def _as_json(chart: charts.Chart) -> str:
    """Return a chart as `static/charts.js` reads it."""
    lines = [
        {"name": name, "colour": colour, "x": [x for x, _ in points], "y": durable.finite([y for _, y in points])}
        for name, colour, points in chart.lines()
    ]
    marks = [asdict(mark) for mark in chart.marks]
    return json.dumps({"lines": lines, "marks": marks, "isShare": chart.is_a_share}, separators=(",", ":"))


def _plotly_folder() -> Path:
    """Return the folder in which the plotly package ships plotly.js. The package itself is never imported."""
    found = find_spec("plotly")
    if found is None or found.origin is None:
        raise Refusal("The viewer needs the package plotly, for its charts: pip install plotly")
    return Path(found.origin).with_name("package_data")
