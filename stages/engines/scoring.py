"""The text of an exchange as a reward model's own tokens, and a classifier's logits as a reward."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from stages.batch import Batch
from stages.chat import encode, encode_exchanges
from stages.engines.passes import Row
from stages.model_files import read_json

NOTE = "scoring.json"  # beside a reward model that was trained here


def scores_at_eos(folder: Path) -> bool:
    """Whether it was trained on a prompt's ids, a response's ids and EOS, and so must be given just those."""
    return (folder / NOTE).is_file() and bool(read_json(folder / NOTE).get("at_eos"))


def note_scores_at_eos(folder: Path) -> None:
    (folder / NOTE).write_text(json.dumps({"at_eos": True}))


def scored_rows(tokenizer: Any, batch: Batch, at_eos: bool, context: int | None) -> list[Row]:
    if not len(batch):
        return []
    prompts, responses = batch["prompt"], list(batch["response"])
    if at_eos:
        encoded = [[*start, *end] for start, end in encode_exchanges(tokenizer, prompts, responses)]
    else:
        encoded = encode(tokenizer, prompts, responses)
    limit = min(context or tokenizer.model_max_length, tokenizer.model_max_length)
    encoded = [
        _shortened(ids, limit, tokenizer) or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0] for ids in encoded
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
    lead = int(ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
    return ids[:lead] + ids[lead - limit :]


def log_odds(logits: np.ndarray, label: int) -> np.ndarray:
    result: np.ndarray = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    return result
