"""Time each page of the viewer in Chromium, on a run of 1,000 episodes and 100,000 kept samples.

The run is a real one of `tiny`, whose episodes are repeated, with made-up samples written by the run's own code.
"""

import argparse
import base64
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from conf.redaction import Redactor
from flows.health.samples import signs_of
from flows.report.history import History
from flows.report.page import write_report
from flows.store import samples
from flows.store.copies import as_lines
from flows.store.directory import RunDirectory
from flows.store.prompt_scores import draws_file, read_draws
from flows.view.links import link
from stages.batch import Batch, Ragged

EPISODES, KEPT, GROUP, PROMPTS_AN_EPISODE, PROMPTS = 1000, 100, 4, 32, 4000
PROMPT_WORDS, RESPONSE_WORDS, RESPONSE_TOKENS = 40, 100, 128
TARGET_S, REPEATS, PASSWORD = 2.0, 3, "rota:benchmark"
RANDOM = np.random.default_rng(0)
WORDS = np.array(["".join(RANDOM.choice(list("abcdefghijklmnop"), RANDOM.integers(2, 8))) for _ in range(5000)])
QUESTIONS = [" ".join(RANDOM.choice(WORDS, PROMPT_WORDS)) for _ in range(PROMPTS)]
IS_DRAWN = """() => [...document.querySelectorAll("[data-chart]")]
    .filter((chart) => chart.checkVisibility() && chart.getBoundingClientRect().top < innerHeight)
    .every((chart) => chart.querySelector(".scatterlayer .trace"))"""


def episode_batch(prompts: int, group: int, tokens: int, ending: str = "") -> Batch:
    drawn = np.repeat(RANDOM.choice(PROMPTS, prompts, replace=False), group)
    size = len(drawn)
    ids = Ragged(RANDOM.integers(50_000, size=size * tokens, dtype=np.int32), np.full(size, tokens))
    columns = {
        "sample_id": np.arange(size),
        "group_id": np.arange(size) // group,
        "prompt": [[{"role": "user", "content": QUESTIONS[number]}] for number in drawn],
        "row": [{"ground_truth": str(number)} for number in drawn],
        "response": [" ".join(words) + ending for words in RANDOM.choice(WORDS, (size, RESPONSE_WORDS)).tolist()],
        "finish_reason": RANDOM.choice(["stop", "length"], size, p=[0.95, 0.05]),
        "score": (RANDOM.random(size) < drawn / PROMPTS).astype(np.float32),
        "advantages": RANDOM.normal(size=size),
        "response_ids": ids,
        "loss_mask": ids.like(np.ones(size * tokens, bool)),
    }
    logprobs = {name: ids.like(-RANDOM.random(size * tokens)) for name in ("sampler_logprobs", "ref_logprobs")}
    return Batch(columns | logprobs)


def make_runs(folder: Path) -> None:
    """Make the finished run `long`, and `live`, which is the same but for its noise and is not finished."""
    from tests.support.in_process import run

    tiny = run(folder / "long", "workflow=grpo", "runtime.num_episode=2")
    for name in ("copies", "checkpoints", "journal"):
        shutil.rmtree(tiny.path / name)
    row, steps = tiny.metrics.read()[-1], [step for step in tiny.steps.read() if step["episode"] == 2]
    episodes = range(1, EPISODES + 1)
    for episode in episodes:
        batch = episode_batch(PROMPTS_AN_EPISODE, GROUP, RESPONSE_TOKENS, " Zanzibar" if episode == 1 else "")
        samples.write_samples(tiny.path, "train", episode, batch, KEPT, Redactor({}), 0.0, signs_of)
    shutil.copy(tiny.path / "scores" / "eval-000002.json", tiny.path / "scores" / f"eval-{EPISODES:06d}.json")
    tiny.steps.path.write_bytes(as_lines([step | {"episode": episode} for episode in episodes for step in steps]))
    live = RunDirectory(shutil.copytree(tiny.path, folder / "live", copy_function=os.link))
    live.record_metadata(finished=None)
    for directory in (tiny, live):
        rows = [_with_noise(row) | {"episode": episode} for episode in episodes[:-1]] + [row | {"episode": EPISODES}]
        directory.metrics.path.unlink()
        directory.metrics.path.write_bytes(as_lines(rows))
    write_report(History(tiny, verify=False))


def _with_noise(row: dict[str, Any]) -> dict[str, Any]:
    return row | {name: value * RANDOM.uniform(0.9, 1.1) for name, value in row.items() if isinstance(value, float)}


def pages(folder: Path) -> dict[str, str]:
    (first, *_) = read_draws(draws_file(folder / "long", "train", 1))
    return {
        "runs": "",
        "curves": link("run", run="long"),
        "two runs compared": link("compare", run=["long", "live"]),
        "prompts": link("prompts", run="long"),
        "one prompt": link("prompt", run="long", key=first.key),
        "samples": link("samples", run="long"),
        "one sample": link("sample", run="long", phase="train", episode=500, row=7),
        "search, a common word": link("samples", run="long", text=WORDS[0]),
        "search, a word of episode 1 alone": link("samples", run="long", text="zanzibar"),
        "by score and finish reason": link("samples", run="long", max_score=0, finish_reason="length"),
        "ordered by score": link("samples", run="long", order="highest"),
        "by a sign that no sample shows": link("samples", run="long", sign="repetition"),
        "report, finished": link("report", run="long"),
        "report, live": link("report", run="live"),
    }


@contextmanager
def new_server(folder: Path) -> Iterator[str]:
    """Start a viewer that has read nothing, on files that the kernel has dropped from its cache."""
    os.sync()
    for file in (file for file in folder.rglob("*") if file.is_file() and hasattr(os, "posix_fadvise")):
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [sys.executable, "-m", "flows.view", str(folder), "--port", "0"]
    variables = os.environ | {"PREFECT_SERVER_API_AUTH_STRING": PASSWORD}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            yield next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            server.terminate()


def seconds_to_open(page: Page, url: str) -> tuple[float, float]:
    """Return the seconds until the page shows with its visible charts, and until it has read all that it needs."""
    start = time.perf_counter()
    assert page.goto(url).status == 200, page.inner_text("body")
    if "/report?" in url:  # it has no scripts, and allows none
        return (time.perf_counter() - start,) * 2
    _wait(page, IS_DRAWN)
    opened = time.perf_counter() - start
    _wait(page, "() => !('partial' in document.body.dataset)")
    return opened, time.perf_counter() - start


def _wait(page: Page, condition: str) -> None:
    while not page.evaluate(condition):  # `wait_for_function` needs `eval`, which the viewer's policy forbids
        time.sleep(0.02)


def measure(browser: Browser, folder: Path, address: str) -> tuple[float, float, float]:
    """Return the seconds to open cold, to be complete cold, and to be complete warm."""
    login = {"Authorization": f"Basic {base64.b64encode(PASSWORD.encode()).decode()}"}
    with new_server(folder) as url, browser.new_context(extra_http_headers=login) as context:
        page = context.new_page()
        return *seconds_to_open(page, url + address), seconds_to_open(page, url + address)[1]


def cost_of_storing(folder: Path) -> float:
    """Return the seconds that the viewer's files add to an episode of the size of `bench_grpo`."""
    batch = episode_batch(prompts=4, group=8, tokens=48)

    def seconds(*finding_signs: Any) -> float:
        start = time.perf_counter()
        samples.write_samples(folder, "train", 1, batch, 64, Redactor({}), 0.0, *finding_signs)
        return time.perf_counter() - start

    with_them = median(seconds(signs_of) for _ in range(50))
    writers = ("write_draws", "write_index", "write_token_values", "_draws", "_have_secrets")
    with patch.multiple(samples, **dict.fromkeys(writers, lambda *_, **__: 0)):
        return with_them - median(seconds() for _ in range(50))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the runs here, and use them again")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = arguments.folder or Path(scratch, "runs")
        if not folder.exists():
            make_runs(folder)
        playwright = stack.enter_context(sync_playwright())
        size = sum(file.stat().st_size for file in (folder / "long" / "samples").iterdir())
        print(f"{EPISODES:,} episodes, {EPISODES * KEPT:,} kept samples in {size / 1e6:.0f} MB. Medians, in seconds:")
        print(f"{'page':<36}{'cold, opens':>12}{'cold, whole':>13}{'warm':>7}")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
        for name, address in pages(folder).items():
            opens, whole, warm = np.median([measure(browser, folder, address) for _ in range(arguments.repeats)], 0)
            miss = f"  over {TARGET_S:g} s" if max(opens, whole, warm) > TARGET_S else ""
            print(f"{name:<36}{opens:>12.2f}{whole:>13.2f}{warm:>7.2f}{miss}", flush=True)
        print(f"Storing for the viewer: {cost_of_storing(Path(scratch)) * 1000:.1f} ms an episode of bench_grpo's size")


if __name__ == "__main__":
    main()
