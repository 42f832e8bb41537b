"""This module writes a trial's conversations and scores as text. All that a model wrote is indented."""

from collections.abc import Iterator
from textwrap import indent

import numpy as np
from tabulate import tabulate

from flows.launch.one_process import shown_score
from flows.report.sample_rows import as_text, flattened
from flows.store.prompt_scores import excerpt
from flows.store.samples import piece_text
from flows.trial.trial import Result
from stages.batch import Batch
from stages.chat import Message, Prompt
from stages.chat.reasoning import reasoning_field
from stages.chat.template import called_function
from stages.images.references import without_images

ENDINGS = {"length": "cut at a limit", "error": "failed"}


def conversations(result: Result) -> Iterator[str]:
    batch = result.batch
    for number, rows in enumerate(batch.groups(), 1):
        prompt = batch["prompt"][rows[0]]
        yield f"=== Prompt {number}" + (f" ({result.title})" if result.title else "")
        yield from _prompt(prompt)
        for name, value in flattened(batch["row"][rows[0]]):
            yield f"  [data] {name}: {excerpt(as_text(value))!r}"
        for place, row in enumerate(rows, 1):
            yield f"\n--- Response {number}.{place}"
            if batch["prompt"][row] != prompt:  # an environment may open each rollout in its own way
                yield from _prompt(batch["prompt"][row])
            yield from _response(result, row)
            yield from _score(result, row)
        yield ""


def score_table(result: Result) -> Iterator[str]:
    batch = result.batch
    if "score" not in batch:
        return
    columns = ["score", *_parts(batch)]
    headers = ["", "score", *(_part_name(column, result) for column in columns[1:]), "response"]
    lines = []
    for number, rows in enumerate(batch.groups(), 1):
        for place, row in enumerate(rows, 1):
            text = repr(excerpt(batch["response"][row], 50))
            lines.append([f"{number}.{place}", *(shown_score(batch[column][row]) for column in columns), text])
    yield "=== Scores" + (f" ({result.title})" if result.title else "")
    yield tabulate(lines, headers, tablefmt="plain", disable_numparse=True)
    scored = batch["score"][np.isfinite(batch["score"])]
    mean = f", with a mean of {scored.mean(dtype=np.float64):.4g}" if len(scored) else ""
    yield f"Scored: {len(scored)} of {len(batch)} samples{mean}."
    groups = [batch["score"][rows] for rows in batch.groups() if len(rows) > 1]
    if tied := sum(bool((scores == scores[0]).all()) for scores in groups):
        yield f"Groups in which all tie: {tied} of {len(groups)}."


def _prompt(prompt: Prompt) -> Iterator[str]:
    if isinstance(prompt, str):
        yield _block("text", prompt)
    else:
        yield from (line for message in prompt for line in _message(message))


def _response(result: Result, row: int) -> Iterator[str]:
    batch = result.batch
    if result.shows_tokens:
        for piece in batch["transcript"][row]:
            yield _block("sampled" if piece["trained"] else "given", piece_text(piece))
    elif "rollout_messages" in batch:
        yield from (line for message in batch["rollout_messages"][row] for line in _message(message))
    else:
        yield _block("assistant", batch["open_reasoning"][row] + batch["response"][row])
    if "finish_reason" in batch and batch["finish_reason"][row] in ENDINGS:
        yield f"  [{ENDINGS[batch['finish_reason'][row]]}]"


def _message(message: Message) -> Iterator[str]:
    role, reasoning = " ".join(filter(None, [message["role"], message.get("name")])), reasoning_field(message)
    if reasoning:
        yield _block(f"{role} reasons", message[reasoning])
    if message.get("content") or not message.get("tool_calls"):
        yield _block(role, as_text(message.get("content") or ""))
    for call in map(called_function, message.get("tool_calls") or ()):
        yield _block(f"{role} calls", f"{call['name']}({as_text(call['arguments'])})")


def _score(result: Result, row: int) -> Iterator[str]:
    batch = result.batch
    for model, extras in (batch["extras"][row] if "extras" in batch else {}).items():
        yield from (_block(f"{model}.{name}", as_text(value)) for name, value in extras.items())
    if "score" in batch:
        parts = [f"{_part_name(column, result)}: {shown_score(batch[column][row])}" for column in _parts(batch)]
        yield f"  Score: {shown_score(batch['score'][row])}" + (f" ({', '.join(parts)})" if parts else "")


def _parts(batch: Batch) -> list[str]:
    numbers = [name for name, column in batch.columns.items() if isinstance(column, np.ndarray) and column.ndim == 1]
    return [name for name in numbers if name.startswith("score_")]


def _part_name(column: str, result: Result) -> str:
    weight = result.weights.get(column, 1)
    return column.removeprefix("score_") + ("" if weight == 1 else f" x {weight:g}")


def _block(label: str, text: str) -> str:
    label = " ".join(label.split())  # a tool's name is the policy's text
    text = without_images(text)
    if "\n" not in text:
        return f"  [{label}] {text}"
    return f"  [{label}]\n{indent(text, '    | ', lambda _: True)}"
