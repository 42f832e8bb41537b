"""`python -m flows.data` prints a summary of the data, or every row as JSON."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch
from stages.chat import Unrenderable
from stages.chat.tokens import Chat
from stages.data.dataset import Dataset, load_dataset
from stages.data.layouts import Example
from stages.data.lengths import token_models
from stages.data.messages import as_messages
from stages.images.messages import as_text_alone
from stages.images.placeholders import counted, is_a_run
from stages.images.references import REFERENCE, images_in
from stages.images.spans import IMAGE_SPANS, each_span

RESPONSES = {"prompts": (), "completions": ("completion",), "pairs": ("chosen", "rejected")}
ID_COLUMNS = {"prompts": (), "completions": ("response_ids",), "pairs": ("chosen_ids", "rejected_ids")}
SEQUENCE = ("prompt_ids", "response_ids", "loss_mask")
TOKENS_SHOWN = 200
ROWS_SHOWN, FILES_SHOWN, ROWS_MEASURED, CHARACTERS_SHOWN, BLOCK = 3, 10, 10_000, 1000, 1024


ToolsOf = Callable[[dict[str, Any]], list[dict[str, Any]]]  # the schemas of the tools in the rollout of a row


@dataclass(frozen=True, eq=False)
class WithTools(Dataset):
    """`WithTools` gives the prompts as a multi-turn rollout begins them: as messages, with the rollout's tools."""

    tools_of: ToolsOf

    def examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        examples = []
        for example in super().examples(indices):
            first, *rest = as_messages(example.prompt)
            first = {name: value for name, value in first.items() if name != "tools"}
            if tools := self.tools_of(example.row):
                first["tools"] = tools
            examples.append(example._replace(prompt=[first, *rest]))
        return examples


def print_preview(config: Config, tools_of: ToolsOf | None = None) -> None:
    runtime, model = config.runtime, next(iter(token_models(config)), None)
    tokenizer = model.path if model else None
    held_out = runtime.eval_data_path or next(iter(runtime.sets_of_rows.values()), None)
    if runtime.benchmarks and not (held_out or runtime.data_path):
        raise Refusal("There are no rows to show. For the prompts of a task of lm-eval, use `lm-eval run --write_out`.")
    config = replace(config, runtime=replace(runtime, eval_data_path=held_out))
    data = load_dataset(config, model, held_out=bool(held_out and not runtime.data_path))
    data = replace(data, run_images=None)  # a preview writes nothing
    if tools_of:
        data = WithTools(**vars(data), tools_of=tools_of)
        try:
            if data.tokenizer:
                data.tokenizer.apply(Chat.check, data.examples([0])[0].prompt, [])
        except Unrenderable as error:
            raise Refusal(f"The settings under `rollout` cannot work with this model: {error}.") from None
    for note in data.notes:
        print(note, file=sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for line in as_json_lines(data) if config.data.preview == "jsonl" else summary(data, tokenizer):
        print(line)


def as_json_lines(data: Dataset) -> Iterator[str]:
    for start in range(0, len(data), BLOCK):
        indices = range(start, min(start + BLOCK, len(data)))
        for example, ids in zip(data.examples(indices), _ids(data, indices), strict=True):
            read = {"prompt": example.prompt, **dict(zip(RESPONSES[data.kind], example.responses, strict=True))}
            row = {**read, **dict(sorted(example.row.items())), **read, **ids}
            yield json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))  # NaN is not JSON


def _ids(data: Dataset, indices: range) -> Iterator[dict[str, Any]]:
    if not data.tokenizer:
        yield from [{}] * len(indices)
        return
    batch = data.batch(indices)
    for rows in batch.groups():
        if data.all_turns:
            *earlier, last = ({name: batch[name][row].astype(int).tolist() for name in SEQUENCE} for row in rows)
            yield last | {"earlier_sequences": earlier}
        else:
            sides = zip(ID_COLUMNS[data.kind], rows, strict=False)
            responses = {name: batch["response_ids"][row].tolist() for name, row in sides}
            yield {"prompt_ids": batch["prompt_ids"][rows[0]].tolist(), **responses}


def summary(data: Dataset, tokenizer: str | None) -> Iterator[str]:
    yield f"{len(data):,} {data.kind} from {len(data.origins)} source(s)"
    for origin, count in data.origins[:FILES_SHOWN]:
        yield f"  {origin.name}: {origin.format}, {count:,} rows, {origin.layout or 'no layout'}"
    indices = np.unique(np.linspace(0, len(data) - 1, ROWS_MEASURED).astype(int))
    examples = data.examples(indices)
    others = dict.fromkeys(name for example in examples for name in example.row)
    yield f"Columns for the reward: {_shown(list(others)) if others else 'none'}"
    measured = f", in {len(indices):,} evenly spaced rows" if len(indices) < len(data) else ""
    if data.images:
        yield f"Images of a prompt{measured}: {_spread([len(list(images_in(one.prompt))) for one in examples])}"
    if data.tokenizer:
        batch = data.batch(indices)
        for name, lengths in _lengths(batch, data.all_turns).items():
            yield f"Tokens of a {name} for {tokenizer}{measured}: {_spread(lengths)}"
        if IMAGE_SPANS in batch:
            tokens = [sum(span.length for span in each_span(spans)) for spans in batch[IMAGE_SPANS]]
            yield f"Of those, tokens of images: {_spread(tokens)}"
        yield f"Generation stops at: {_pieces_shown(data.tokenizer.apply(Chat.stop_texts))}"
    else:
        yield f"Characters of a prompt{measured}: {_spread([_characters(example) for example in examples])}"
        yield "Name a model (models.policy.path=NAME) for its chat template and for lengths in tokens."
    for number, example in enumerate(data.examples(range(min(ROWS_SHOWN, len(data)))), 1):
        yield f"\nRow {number}"
        prompt = data.tokenizer.apply(Chat.prompt_text, example.prompt) if data.tokenizer else example.prompt
        yield f"  prompt: {_shown(prompt)}"
        yield from (f"  {n}: {_shown(text)}" for n, text in zip(RESPONSES[data.kind], example.responses, strict=True))
        if data.tokenizer:
            for label, ids in _stretches(data, number - 1):
                yield f"  {label}: {_pieces_shown(data.tokenizer.apply(Chat.token_texts, ids))}"


def _lengths(batch: Batch, all_turns: bool) -> dict[str, np.ndarray]:
    if all_turns:
        mask = batch["loss_mask"]
        trained = np.bincount(batch["sample_id"][mask.row_index], mask.values)
        return {"sequence": batch["prompt_ids"].lengths + mask.lengths, "dialogue that are trained on": trained}
    return {name: batch[f"{name}_ids"].lengths for name in ("prompt", "response") if f"{name}_ids" in batch}


def _stretches(data: Dataset, index: int) -> Iterator[tuple[str, list[int]]]:
    ids = next(_ids(data, range(index, index + 1)))
    if not data.all_turns:
        labels = ["prompt tokens", *(f"{name} tokens, trained on" for name in RESPONSES[data.kind])]
        yield from zip(labels, ids.values(), strict=True)
        return
    sequences = [*ids["earlier_sequences"], ids]
    for number, sequence in enumerate(sequences, 1):
        place = f"sequence {number} of {len(sequences)}, " if len(sequences) > 1 else ""
        yield f"{place}prompt tokens", sequence["prompt_ids"]
        tokens = zip(sequence["loss_mask"], sequence["response_ids"], strict=True)
        for counts, run in groupby(tokens, key=lambda token: token[0]):
            yield f"{place}tokens, {'trained on' if counts else 'not trained on'}", [token for _, token in run]


def _pieces_shown(pieces: list[str]) -> str:
    shown, half = [], TOKENS_SHOWN // 2
    for piece, alike in groupby(pieces):
        count = len(list(alike))
        shown += [counted(repr(piece), count)] if is_a_run(piece, count) else [repr(piece)] * count
    return " ".join(shown if len(shown) <= TOKENS_SHOWN else [*shown[:half], "[...]", *shown[-half:]])


def _characters(example: Example) -> int:
    prompt = as_text_alone(example.prompt)
    return len(prompt) if isinstance(prompt, str) else sum(len(message["content"]) for message in prompt)


def _spread(lengths: Any) -> str:
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100])
    return f"least {least:.0f}, median {median:.0f}, 95th percentile {high:.0f}, most {most:.0f}"


def _shown(value: Any) -> str:
    """Return the value as a literal, so that spaces show and control characters stay text."""
    text, half = REFERENCE.sub(r"[image \2x\3]", repr(value)), CHARACTERS_SHOWN // 2
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}"
