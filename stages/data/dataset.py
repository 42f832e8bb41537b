"""A source of rows, tokenised and checked."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import conf
from conf.errors import Refusal
from conf.schema import Config
from stages.batch import Batch, Ragged
from stages.chat import encode
from stages.model_files import load_tokenizer


class Dataset:
    def __init__(self, rows: list[dict[str, Any]], kind: str, tokenizer: Any) -> None:
        self.rows, self.kind, self.tokenizer = rows, kind, tokenizer
        self.fingerprint = hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()
        self.notes: list[str] = []  # what the user should know, such as rows that were dropped

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int] | np.ndarray, repeats: int = 1) -> Batch:
        """The rows as a batch, each prompt `repeats` times. Sample and group ids count from 0."""
        sides = {"prompts": [""] * repeats, "completions": ["completion"], "pairs": ["chosen", "rejected"]}[self.kind]
        rows = [self.rows[index] for index in indices for _ in sides]
        groups = np.repeat(np.arange(len(indices)), len(sides))
        batch = Batch(
            {
                "sample_id": np.arange(len(rows)) if self.kind == "prompts" else groups,
                "group_id": groups,
                "prompt": tuple(row["prompt"] for row in rows),
                "prompt_ids": Ragged.from_rows(encode(self.tokenizer, [row["prompt"] for row in rows]), np.int32),
                "row": tuple({key: value for key, value in row.items() if key != "prompt"} for row in rows),
            }
        )
        if self.kind == "prompts":
            return batch
        texts = tuple(row[side] for row, side in zip(rows, sides * len(indices), strict=True))
        encoded = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        ids = Ragged.from_rows([[*row, self.tokenizer.eos_token_id] for row in encoded], np.int32)
        batch = batch.with_columns(response=texts, response_ids=ids, loss_mask=ids.like(np.ones(len(ids.values), bool)))
        return batch.with_columns(chosen=np.tile([True, False], len(indices))) if self.kind == "pairs" else batch


def load_dataset(config: Config, tokenizer_path: str, held_out: bool = False) -> Dataset:
    source = config.runtime.eval_data_path if held_out else config.runtime.data_path
    name = source.removeprefix("builtin:")
    file = Path(source) if name == source else Path(conf.__file__).parent / "data" / f"{name}.jsonl"
    if not file.is_file():
        raise Refusal(f"There is no data file '{source}'.")
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line.strip()]
    limit = config.data.eval_limit if held_out else config.data.limit
    return Dataset(rows[:limit], config.workflow.data, load_tokenizer(tokenizer_path))
