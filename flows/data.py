"""Shows the data as it was read: its layout, its lengths, and the first rows as the model will see them."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from flows.command import config_from_arguments, run_command
from stages.chat import render
from stages.data.dataset import Dataset, load_dataset
from stages.data.layouts import Example
from stages.data.lengths import token_models

RESPONSES = {"prompts": (), "completions": ("completion",), "pairs": ("chosen", "rejected")}
ROWS_SHOWN, FILES_SHOWN, ROWS_MEASURED, CHARACTERS_SHOWN, BLOCK = 3, 10, 10_000, 1000, 1024


def main() -> None:
    config = config_from_arguments("flows.data", __doc__)
    runtime, tokenizer = config.runtime, next(iter(token_models(config)), None)
    data = load_dataset(config, tokenizer, held_out=bool(runtime.eval_data_path and not runtime.data_path))
    for note in data.notes:
        print(note, file=sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for line in as_json_lines(data) if config.data.preview == "jsonl" else summary(data, tokenizer):
        print(line)


def as_json_lines(data: Dataset) -> Iterator[str]:
    for start in range(0, len(data), BLOCK):
        indices = range(start, min(start + BLOCK, len(data)))
        ids = data.batch(indices)["prompt_ids"].tolist()[:: 1 + (data.kind == "pairs")] if data.tokenizer else None
        for at, example in enumerate(data.examples(indices)):
            read = {"prompt": example.prompt, **dict(zip(RESPONSES[data.kind], example.responses, strict=True))}
            row = {**read, **dict(sorted(example.row.items())), **read, **({"prompt_ids": ids[at]} if ids else {})}
            yield json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))  # NaN is not JSON


def summary(data: Dataset, tokenizer: str | None) -> Iterator[str]:
    yield f"{len(data):,} {data.kind} from {len(data.origins)} source(s)"
    for origin, count in data.origins[:FILES_SHOWN]:
        yield f"  {origin.name}: {origin.format}, {count:,} rows, {origin.layout or 'no layout'}"
    indices = np.unique(np.linspace(0, len(data) - 1, ROWS_MEASURED).astype(int))
    examples = data.examples(indices)
    others = dict.fromkeys(name for example in examples for name in example.row)
    yield f"Columns for the reward: {_shown(list(others)) if others else 'none'}"
    measured = f", in {len(indices):,} evenly spaced rows" * (len(indices) < len(data))
    if data.tokenizer:
        batch = data.batch(indices)
        for name in ("prompt", "response"):
            if f"{name}_ids" in batch:
                yield f"Tokens of a {name} for {tokenizer}{measured}: {_spread(batch[f'{name}_ids'].lengths)}"
    else:
        yield f"Characters of a prompt{measured}: {_spread([_characters(example) for example in examples])}"
        yield "Name a model (models.policy.path=NAME) for its chat template and for lengths in tokens."
    for number, example in enumerate(data.examples(range(min(ROWS_SHOWN, len(data)))), 1):
        yield f"\nRow {number}"
        yield f"  prompt: {_shown(data.tokenizer.apply(render, example.prompt) if data.tokenizer else example.prompt)}"
        yield from (f"  {n}: {_shown(text)}" for n, text in zip(RESPONSES[data.kind], example.responses, strict=True))


def _characters(example: Example) -> int:
    prompt = example.prompt
    return len(prompt) if isinstance(prompt, str) else sum(len(message["content"]) for message in prompt)


def _spread(lengths: Any) -> str:
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100])
    return f"least {least:.0f}, median {median:.0f}, 95th percentile {high:.0f}, most {most:.0f}"


def _shown(value: Any) -> str:
    """As a literal, so that spaces show and control characters stay text."""
    text, half = repr(value), CHARACTERS_SHOWN // 2
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}"


if __name__ == "__main__":
    run_command(main)
