"""Batches of whole groups, as they pass from round to round. Their rows are in the order of the prompt stream."""

import numpy as np

from flows.process.errors import RunFailed
from stages.batch import Batch, Ragged
from stages.engines.inputs import INPUT_COLUMNS
from stages.engines.requests import TOKEN_VERSIONS, UNFINISHED
from stages.stage import Binding

TOKEN_COLUMNS: dict[str, type] = {"response_ids": np.int32, "loss_mask": bool, "sampler_logprobs": np.float32}
TOKEN_COLUMNS |= {name: column.dtype for name, column in INPUT_COLUMNS.items() if column.is_sampled}


def joined(*batches: Batch) -> Batch:
    """With the columns that all of them have."""
    filled = [batch for batch in batches if len(batch)]
    if not filled:
        return Batch({})
    shared = [name for name in filled[0].columns if all(name in batch for batch in filled)]
    for name in shared:
        if len({np.shape(batch[name])[1:] for batch in filled if isinstance(batch[name], np.ndarray)}) > 1:
            raise RunFailed(f"The column '{name}' has another width in each round. Write it as a Ragged.")
    whole = Batch.concat([Batch({name: batch[name] for name in shared}) for batch in filled])
    return whole.select(np.argsort(whole["sample_id"], kind="stable"))


def split(batch: Batch, group_ids: np.ndarray) -> tuple[Batch, Batch]:
    """Those groups, and the others."""
    is_named = np.isin(batch["group_id"], group_ids)
    return batch.select(np.flatnonzero(is_named)), batch.select(np.flatnonzero(~is_named))


def split_oldest(batch: Batch, groups: int) -> tuple[Batch, Batch]:
    return split(batch, np.unique(batch["group_id"])[:groups]) if len(batch) else (batch, batch)


def unfinished_rows(batch: Batch, generation: Binding) -> np.ndarray:
    reasons = batch[generation.writes["finish_reason"]] if len(batch) else ()
    return np.flatnonzero([reason == UNFINISHED for reason in reasons])


def with_empty_responses(prompts: Batch, generation: Binding) -> Batch:
    rows = len(prompts)
    own = {name: Ragged.blank(rows, dtype) for name, dtype in TOKEN_COLUMNS.items() if name in generation.writes}
    per_row = {"response": ("",) * rows, "finish_reason": (UNFINISHED,) * rows, "weight_version": np.zeros(rows, int)}
    columns = {generation.writes[name]: column for name, column in (own | per_row).items()}
    return prompts.with_columns(**columns, **{TOKEN_VERSIONS: Ragged.blank(rows, np.int32)})


def continued(begun: Batch, written: Batch, generation: Binding) -> Batch:
    """Return `begun` with the tokens that a round has `written` after its own, and with the round's other columns.

    A response's `weight_version` stays that of its first token.
    """
    name = generation.writes
    columns = {column: written[column] for column in name.values()}
    new_ids, new_version = written[name["response_ids"]], written[name["weight_version"]]
    if TOKEN_VERSIONS not in name:
        columns[TOKEN_VERSIONS] = new_ids.like(new_version[new_ids.row_index].astype(np.int32))
    for column in (TOKEN_VERSIONS, *(name[own] for own in TOKEN_COLUMNS if own in name)):
        columns[column] = begun[column].extended(columns[column])
    has_tokens = begun[name["response_ids"]].lengths > 0
    columns[name["weight_version"]] = np.where(has_tokens, begun[name["weight_version"]], new_version)
    return begun.with_columns(**columns)
