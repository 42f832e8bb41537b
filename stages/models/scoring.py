"""This module tokenizes a prompt and its response for a reward model, and turns a classifier's logits into a reward."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.redaction import REDACTED
from stages.batch import Batch
from stages.chat import Prompt, Response, Unrenderable, as_response
from stages.chat.tokens import Chat
from stages.chat.transcripts import readable_conversation
from stages.engines.inputs import ModelInput
from stages.images.references import images_in, without_images
from stages.images.spans import SpanStart
from stages.model_files.metadata import read_json

NOTE = "scoring.json"  # beside a reward model that was trained here


@dataclass(frozen=True)
class Scoring:
    """`Scoring` says how a reward model saw its text in training. The defaults are what transformers does."""

    at_eos: bool = False  # the score is read at the response's end token
    whole_turn: bool = False  # it saw even what its template hides
    template_args: dict[str, Any] = field(default_factory=dict)


def read_scoring_note(folder: Path) -> Scoring:
    note = read_json(folder / NOTE) if (folder / NOTE).is_file() else {}
    if REDACTED in str(note.get("template_args")):
        raise Refusal(f"'{folder / NOTE}' has {REDACTED} in the place of a secret. Write its value there.")
    return Scoring(bool(note.get("at_eos")), bool(note.get("whole_turn")), note.get("template_args") or {})


def write_scoring_note(folder: Path, template_args: dict[str, Any]) -> None:
    (folder / NOTE).write_text(json.dumps(vars(Scoring(True, True, template_args))))


def scored_inputs(
    chat: Chat, batch: Batch, scoring: Scoring, context: int | None, pad: int | None
) -> list[ModelInput | None]:
    """Tokenize each sample up to where its score is read. transformers reads it before any trailing `pad`.

    A sample that is longer than the model's context gives None, since a cut would lose a part of what is judged.
    So does one with an image that the model's processor refuses.
    """
    if not len(batch):
        return []
    tokenizer, exchanges = chat.tokenizer, _exchanges(chat, batch)
    readable = [row for row, (prompt, _) in enumerate(exchanges) if _takes_the_images(chat, prompt)]
    if len(readable) < len(batch):
        inputs = scored_inputs(chat, batch.select(np.array(readable, int)), scoring, context, pad)
        return list(map(dict(zip(readable, inputs, strict=True)).get, range(len(batch))))
    prompts, responses = [prompt for prompt, _ in exchanges], [response for _, response in exchanges]
    if scoring.at_eos:
        encoded = [[*start, *end] for start, end in chat.encode_scored(prompts, responses, scoring.whole_turn)]
    else:
        encoded = chat.encode_finished(prompts, responses)
        for ids in encoded:
            while len(ids) > 1 and ids[-1] == pad:
                ids.pop()
    encoded = [ids or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0] for ids in encoded]
    limit = context or tokenizer.model_max_length  # a tokenizer may state less than its model takes

    # What the rows of one prompt start with is computed once.
    keys = [repr(prompt) for prompt in batch["prompt"]]
    families: dict[str, list[list[int]]] = {}
    for key, ids in zip(keys, encoded, strict=True):
        if len(ids) <= limit:
            families.setdefault(key, []).append(ids)
    shared = {key: max(1, _common_start(family)) for key, family in families.items()}
    return [
        ModelInput.of(ids[: shared[key]], ids[shared[key] :]) if len(ids) <= limit else None
        for key, ids in zip(keys, encoded, strict=True)
    ]


def _exchanges(chat: Chat, batch: Batch) -> list[tuple[Prompt, Response]]:
    """Return each sample as all that precedes its last message, and that message."""
    if "rollout_messages" not in batch:
        responses = [as_response(text) if chat.template else text for text in map(without_images, batch["response"])]
        return list(zip(batch["prompt"], responses, strict=True))
    samples = zip(batch["prompt"], batch["rollout_messages"], batch["response"], strict=True)
    conversations = [readable_conversation(chat, *sample) for sample in samples]
    return [(messages[:-1], messages[-1]) for messages in conversations]


def _takes_the_images(chat: Chat, prompt: Prompt) -> bool:
    try:
        for image in images_in(prompt):
            if chat.images:
                chat.images.count(image)
    except Unrenderable:
        return False
    return True


def _common_start(rows: list[list[int]]) -> int:
    """Count the tokens that all rows begin with. Two images differ from their first token on, though not by its id."""
    for place, tokens in enumerate(zip(*rows, strict=False)):
        if len({token.span if type(token) is SpanStart else token for token in tokens}) > 1:
            return place
    return min(map(len, rows))


def label_score(logits: np.ndarray, label: int, problem_type: str | None) -> np.ndarray:
    """Return the log-odds of the class `label`. Where classes do not exclude each other, that is its logit."""
    if problem_type in ("multi_label_classification", "regression"):
        return logits[:, label]
    return logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
