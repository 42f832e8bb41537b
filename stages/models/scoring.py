"""The text of an exchange as a reward model's own tokens, and a classifier's logits as a reward."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.redaction import REDACTED
from stages.batch import Batch
from stages.chat import as_response
from stages.chat.tokens import Chat
from stages.model_files.metadata import read_json
from stages.models.micro_batches import Row

NOTE = "scoring.json"  # beside a reward model that was trained here


@dataclass(frozen=True)
class Scoring:
    """How a reward model was trained, and so must be given its text. By default, as transformers gives it."""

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


def scored_rows(chat: Chat, batch: Batch, scoring: Scoring, context: int | None, pad: int | None) -> list[Row]:
    """Each row ends at the token where its score is read. transformers reads it before any trailing `pad`."""
    if not len(batch):
        return []
    prompts, tokenizer = batch["prompt"], chat.tokenizer
    responses = [as_response(text) if chat.template else text for text in batch["response"]]
    if scoring.at_eos:
        encoded = [[*start, *end] for start, end in chat.encode_scored(prompts, responses, scoring.whole_turn)]
    else:
        encoded = chat.encode_finished(prompts, responses)
        for ids in encoded:
            while len(ids) > 1 and ids[-1] == pad:
                ids.pop()
    # A tokenizer may state less than its model takes. transformers does not cut there, but `scoring.json` always did.
    limit = min(context or math.inf, tokenizer.model_max_length if scoring.at_eos or not context else math.inf)
    encoded = [
        _shortened(ids, int(limit), tokenizer) or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]
        for ids in encoded
    ]

    # What the rows of one prompt start with is computed once.
    families: dict[str, list[list[int]]] = {}
    for prompt, ids in zip(prompts, encoded, strict=True):
        families.setdefault(repr(prompt), []).append(ids)
    shared = {key: max(1, _common_start(family)) for key, family in families.items()}
    return [Row(*np.split(np.array(ids), [shared[repr(prompt)]])) for prompt, ids in zip(prompts, encoded, strict=True)]


def _common_start(rows: list[list[int]]) -> int:
    columns = enumerate(zip(*rows, strict=False))
    return next((place for place, tokens in columns if len(set(tokens)) > 1), min(map(len, rows)))


def _shortened(ids: list[int], limit: int, tokenizer: Any) -> list[int]:
    """The response is what is judged, so the start goes. A leading BOS or CLS token stays."""
    if len(ids) <= limit:
        return ids
    lead = 1 if ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else 0
    return ids[:lead] + ids[lead - limit :]


def label_score(logits: np.ndarray, label: int, problem_type: str | None) -> np.ndarray:
    """A class's log-odds. Where the outputs do not exclude each other, that is its logit."""
    if problem_type in ("multi_label_classification", "regression"):
        return logits[:, label]
    result: np.ndarray = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return result
