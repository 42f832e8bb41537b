"""Batches of whole groups, as they pass from round to round. Their rows are in the order of the prompt stream."""

import numpy as np

from flows.plan.compiler.graph import TOKEN_VERSIONS
from flows.process.errors import RunFailed
from stages.batch import Batch, Ragged
from stages.engines.base import UNFINISHED
from stages.stage import RESPONSE_INPUTS, Binding

TOKEN_COLUMNS: dict[str, type] = {"response_ids": np.int32, "loss_mask": bool, "sampler_logprobs": np.float32}
TOKEN_COLUMNS |= {entry.column: entry.dtype for entry in RESPONSE_INPUTS}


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

    def no_tokens(dtype: type) -> Ragged:
        return Ragged(np.zeros(0, dtype), np.zeros(rows))

    own = {name: no_tokens(dtype) for name, dtype in TOKEN_COLUMNS.items() if name in generation.writes}
    per_row = {"response": ("",) * rows, "finish_reason": (UNFINISHED,) * rows, "weight_version": np.zeros(rows, int)}
    columns = {generation.writes[name]: column for name, column in (own | per_row).items()}
    return prompts.with_columns(**columns, **{TOKEN_VERSIONS: no_tokens(np.int32)})


def with_instalment(begun: Batch, instalment: Batch, generation: Binding) -> Batch:
    """Row by row. A response's `weight_version` is that of its first token."""
    name = generation.writes
    new_ids = instalment[name["response_ids"]]
    new_versions = new_ids.like(instalment[name["weight_version"]][new_ids.row_index].astype(np.int32))
    versions = begun[TOKEN_VERSIONS].extended(new_versions)
    columns = {name[own]: begun[name[own]].extended(instalment[name[own]]) for own in TOKEN_COLUMNS if own in name}
    columns |= {name[own]: instalment[name[own]] for own in ("response", "finish_reason")}
    columns[name["weight_version"]] = versions.values[versions.ends - versions.lengths].astype(np.int64)
    return begun.with_columns(**columns, **{TOKEN_VERSIONS: versions})
