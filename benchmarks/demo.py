"""Runs the demo and judges its export with transformers alone: `python -m benchmarks.demo [KEY=VALUE ...]`."""

import json
import sys
import tempfile
import time
from itertools import pairwise

import torch
from transformers import pipeline

from benchmarks.compare import GB, watch
from conf.load import CONF_DIR, load_config
from flows.store.directory import RunDirectory

SAMPLES_PER_OPENING = 4


def judge(path: str, classifier: str) -> str:
    openings = [
        json.loads(line)["prompt"] for line in (CONF_DIR / "data" / "reviews_eval.jsonl").read_text().splitlines()
    ]
    writer = pipeline("text-generation", path)
    writer.tokenizer.pad_token, writer.tokenizer.padding_side = writer.tokenizer.eos_token, "left"
    torch.manual_seed(0)
    written = writer(
        openings * SAMPLES_PER_OPENING, batch_size=32, max_new_tokens=24, do_sample=True, top_k=0, temperature=1.0
    )
    texts = [result[0]["generated_text"] for result in written]
    verdicts = pipeline("text-classification", classifier)(texts, batch_size=32)
    positive = [verdict["score"] if verdict["label"] == "POSITIVE" else 1 - verdict["score"] for verdict in verdicts]
    words = [
        text.removeprefix(opening).lower().split()
        for text, opening in zip(texts, openings * SAMPLES_PER_OPENING, strict=True)
    ]
    pairs = [pair for row in words for pair in pairwise(row)]
    return f"P(positive) {sum(positive) / len(positive):.3f}, distinct word pairs {len(set(pairs)) / len(pairs):.0%}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        settings = ["+experiment=sentiment", f"runtime.output_dir={folder}", *sys.argv[1:]]
        config, began = load_config(settings), time.monotonic()
        _, peak = watch([sys.executable, "-m", "flows.ppo", *settings])
        print(f"{time.monotonic() - began:.0f} s, peak {peak / GB:.2f} GB in all processes together")
        export = RunDirectory(str(config.runtime.output_dir)).export
        for name, path in (("before", config.models["policy"].path), ("after", export)):
            print(f"{name}: {judge(str(path), str(config.models['reward'].path))}")
