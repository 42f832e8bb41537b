"""Two measurements on images: `python -m benchmarks.images learning` and `python -m benchmarks.images memory`."""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.circles_data import QUESTION
from benchmarks.compare import ROOT, watch
from benchmarks.driver import most_resident
from conf.load import CONF_DIR
from flows.store.directory import RunDirectory

CIRCLES = [sys.executable, "-m", "flows.grpo", "+experiment=circles"]
PROMPTS, SIDE = 250, 256  # of an episode, and of a picture


def with_shuffled_pictures(folder: Path) -> Path:
    """Save the training rows, each with the picture of a random row."""
    rows = list(map(json.loads, (CONF_DIR / "data/circles_train.jsonl").read_text().splitlines()))
    pictures = random.Random(0).sample([row["image"] for row in rows], len(rows))
    lines = (json.dumps(row | {"image": picture}) + "\n" for row, picture in zip(rows, pictures, strict=True))
    (folder / "shuffled.jsonl").write_text("".join(lines))
    return folder / "shuffled.jsonl"


def learning(folder: Path) -> None:
    """Both runs are evaluated on the same held-out rows, which keep their own pictures."""
    held_out = "runtime.eval_data_path=builtin:circles_eval"
    ways = {"own pictures": [], "shuffled pictures": [f"runtime.data_path={with_shuffled_pictures(folder)}", held_out]}
    for name, settings in ways.items():
        directory, start = RunDirectory(folder / name), time.monotonic()
        watch([*CIRCLES, f"runtime.output_dir={directory.path}", *settings])
        evaluated = [directory.metadata().baseline or {}, *directory.metrics.read()]
        curve = ", ".join(f"{row['eval_reward_mean']:.0%}" for row in evaluated if "eval_reward_mean" in row)
        print(f"{name}: held-out accuracy {curve}, in {(time.monotonic() - start) / 60:.1f} minutes", flush=True)


def photographs(folder: Path, count: int) -> dict[str, Path]:
    """Save `count` different JPEGs of about 40 kB, as files beside JSON Lines and as bytes in Parquet."""
    folder.mkdir()
    draw, files = np.random.default_rng(0), []
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(draw.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(file, "JPEG")
        (folder / f"{number}.jpg").write_bytes(file.getvalue())
        files.append(file.getvalue())
    row = {"prompt": QUESTION, "answer": "1"}
    lines = (json.dumps(row | {"image": f"{number}.jpg"}) + "\n" for number in range(count))
    (folder / "rows.jsonl").write_text("".join(lines))
    table = pyarrow.Table.from_pylist([row | {"images": [{"bytes": file}]} for file in files])
    pyarrow.parquet.write_table(table, folder / "groups.parquet", row_group_size=100)  # as `datasets` saves images
    pyarrow.parquet.write_table(table, folder / "whole.parquet")  # as pandas does
    names = {"files": "rows.jsonl", "Parquet in groups": "groups.parquet", "Parquet in one group": "whole.parquet"}
    return {layout: folder / name for layout, name in names.items()}


def driver_peak(data: Path, count: int, run: Path) -> int:
    """Return the driver's peak in a run that takes every image once. Its stages on models compute nothing."""
    ops = {"generation": "generate", "reward": "score", "policy_update": "policy_update"}
    settings = [f"workflow.stages.{name}.op=benchmarks/trivial_stages.py:{op}" for name, op in ops.items()]
    settings += ["+workflow.stages.generation.args.tokens=4"]
    settings += [f"runtime.data_path={data}", "runtime.eval_data_path=null", f"runtime.output_dir={run}"]
    settings += ["workflow.samples_per_prompt=2", f"runtime.sample_per_episode={2 * PROMPTS}"]
    settings += [f"runtime.num_episode={count // PROMPTS}", "runtime.save_episode_interval=1000"]
    with tempfile.TemporaryFile("w+") as output:
        driver, peak = psutil.Popen([*CIRCLES, *settings], stdout=output, stderr=subprocess.STDOUT, cwd=ROOT), 0
        while driver.poll() is None:
            with suppress(OSError, ValueError):  # it has just ended
                peak = most_resident(driver)
            time.sleep(0.05)
        if driver.returncode:
            output.seek(0)
            sys.exit(output.read()[-4000:])
    assert len(list((run / "images").iterdir())) == count
    return peak


def memory(folder: Path) -> None:
    for count in (1000, 10_000):
        for name, data in photographs(folder / str(count), count).items():
            peak = driver_peak(data, count, folder / f"{data.stem}-{count}")
            print(f"{count:6,} images as {name + ':':21} the driver's peak is {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    parts = {"learning": learning, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch))
