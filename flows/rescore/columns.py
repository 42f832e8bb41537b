"""`StoredColumns` turns stored samples back into the columns that their rewards were given."""

import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from conf.errors import Refusal
from conf.keys import leaves
from conf.redaction import REDACTED
from conf.schema import Config
from conf.secrets import redactor_for
from conf.tasks import held_out_paths
from flows.launch.run_data import each_example
from flows.store import durable
from flows.store.samples import LONGEST_VALUE, shortened_row
from stages.batch import Batch, Ragged
from stages.chat import Prompt
from stages.chat.loading import template_options
from stages.chat.reasoning import left_open
from stages.chat.tokens import Chat
from stages.data.dataset import load_dataset
from stages.data.tokenizer import Tokenizer
from stages.ops.failures import NOT_APPLICABLE
from stages.rollout.encoding import as_in_the_data

StoredSample = dict[str, Any]
AS_STORED = ("prompt", "response", "open_reasoning", "finish_reason", "rollout_messages", "rollout_error", "transcript")
log = logging.getLogger("rota")


class StoredColumns:
    """What `samples/` leaves out comes from the run's data or its tokenizer, and only if it is `wanted`."""

    def __init__(self, config: Config, phase: str, wanted: Collection[str]) -> None:
        self._config, self._phase, self._wanted = config, phase, wanted

    def batch(self, samples: list[StoredSample]) -> Batch:
        first = samples[0]
        columns: dict[str, Any] = {name: tuple(one[name] for one in samples) for name in AS_STORED if name in first}
        columns |= {name: np.array([one[name] for one in samples]) for name in ("sample_id", "group_id")}
        columns["row"] = tuple(map(self._row, samples))
        if "response_ids" in first:
            columns["response_ids"] = Ragged.from_rows([one["response_ids"] for one in samples], np.int32)
        if "score_rollout" in first:
            columns["score_rollout"] = stored_scores(samples, "score_rollout")
        if {"prompt_ids", "open_reasoning"} & set(self._wanted) - set(columns):
            ids, tags = zip(*self._tokenizer.apply(_encoded_prompts, samples), strict=True)
            columns = {"prompt_ids": Ragged.from_rows(ids, np.int32), "open_reasoning": tags} | columns
        return Batch(columns)

    def _row(self, sample: StoredSample) -> dict[str, Any]:
        row: dict[str, Any] = sample.get("row", {})
        lost = next((path for path, value in leaves(row) if _is_lost(value)), None)
        if lost is None:
            return row
        problem = f"The column '{'.'.join(map(str, lost))}' is not stored whole, and the run's data"
        try:
            whole = self._rows_of_the_data.get(self._key(sample["prompt"], row), [])
        except Refusal as refusal:
            raise Refusal(f"{problem} cannot be read: {refusal}") from None
        if len(whole) != 1:
            raise Refusal(f"{problem} has {len(whole) or 'no'} rows that may be that of sample {sample['sample_id']}.")
        return whole[0]

    @cached_property
    def _rows_of_the_data(self) -> dict[str, list[dict[str, Any]]]:
        """Return the rows that `samples/` cannot hold whole, by what it holds of them."""
        config, path = self._config, held_out_paths(self._config).get(self._phase)
        log.warning("samples/ holds only a part of some rows, so those are read from the data as it is now.")
        data = load_dataset(replace(config, runtime=replace(config.runtime, eval_data_path=path)), None, bool(path))
        scrub, rows = redactor_for(config).scrub, dict[str, list[dict[str, Any]]]()
        for example in each_example(data):
            stored = shortened_row(scrub(example.row))
            if any(_is_lost(value) for _, value in leaves(stored)):
                alike = rows.setdefault(self._key(scrub(example.prompt), durable.finite(stored)), [])
                if example.row not in alike:
                    alike.append(example.row)
        return rows

    def _key(self, prompt: Prompt, stored_row: dict[str, Any]) -> str:
        is_the_datas = not self._config.rollout.environment  # an environment adds its own text to the prompt
        return json.dumps([prompt if is_the_datas else None, stored_row], sort_keys=True)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._config.models[self._config.tokenizer_model], template_options(self._config.data))


def stored_scores(samples: list[StoredSample], column: str) -> np.ndarray:
    """Return a column of scores. A null is a failure if the sample has failed, and else a reward that did not apply."""
    scores = np.array([NOT_APPLICABLE] * len(samples), np.float32)
    for row, sample in enumerate(samples):
        has_failed = bool(sample.get("rollout_error")) if column == "score_rollout" else "counted_as" in sample
        if has_failed and (column == "score" or sample[column] is None):  # `score` may show what the failure counts as
            scores[row] = np.nan
        elif sample[column] is not None:
            scores[row] = sample[column]
    return scores


def has_a_secret(sample: StoredSample) -> bool:
    return any(REDACTED in str(sample.get(name)) for name in ("prompt", "response", "rollout_messages"))


def _is_lost(value: Any) -> bool:
    return isinstance(value, str) and (len(value) > LONGEST_VALUE or REDACTED in value)


def _encoded_prompts(chat: Chat, samples: list[StoredSample]) -> list[tuple[list[int], str]]:
    """Return each sample's prompt as ids, and the reasoning tag that was open as its last turn began."""
    encoded = []
    for sample in samples:
        if "transcript" in sample:
            given = [piece["text"] for piece in sample["transcript"] if not piece["trained"]] or [""]
            tags = left_open(given[-1])
            encoded.append((chat.ids(given[0]), tags.opening if tags else ""))
        else:
            encoded.append(as_in_the_data(chat, sample["prompt"]))
    return encoded
