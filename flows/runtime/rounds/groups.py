"""These functions join, split and drop whole groups. A batch's rows are in the order of the prompt stream."""

from collections.abc import Callable

import numpy as np

from conf.schema import Config
from flows.plan.compiler.rounds import KEEP
from flows.process.errors import RunFailed
from stages.batch import TASK, Batch, LazyRagged, Ragged
from stages.engines.inputs import INPUT_COLUMNS
from stages.engines.requests import TOKEN_VERSIONS, UNFINISHED
from stages.ops.advantage import failed_rows, shaped_scores
from stages.ops.failures import with_failures_last
from stages.ops.sums import NORMALIZED
from stages.stage import Binding, Context

TOKEN_COLUMNS: dict[str, type] = {"response_ids": np.int32, "loss_mask": bool, "sampler_logprobs": np.float32}
TOKEN_COLUMNS |= {name: column.dtype for name, column in INPUT_COLUMNS.items() if column.is_sampled}


def joined(*batches: Batch) -> Batch:
    """Join the batches, with the columns that all of them have."""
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
    is_named = np.isin(batch["group_id"], group_ids)
    return batch.select(np.flatnonzero(is_named)), batch.select(np.flatnonzero(~is_named))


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
        versions = LazyRagged.repeated(new_version.astype(np.int32), new_ids.lengths)
        columns[TOKEN_VERSIONS] = versions if isinstance(new_ids, LazyRagged) else new_ids.like(versions.values)
    for column in (TOKEN_VERSIONS, *(name[own] for own in TOKEN_COLUMNS if own in name)):
        columns[column] = begun[column].extended(columns[column])
    has_tokens = begun[name["response_ids"]].lengths > 0
    columns[name["weight_version"]] = np.where(has_tokens, begun[name["weight_version"]], new_version)
    return begun.with_columns(**columns)


def _is_filtered(group: Batch, config: Config) -> bool:
    if not (isinstance(group[KEEP], np.ndarray) and group[KEEP].ndim == 1 and np.isin(group[KEEP], (0, 1)).all()):
        raise RunFailed(f"The column '{KEEP}' must hold true or false for each sample.")
    return not group[KEEP].all()


def _is_cut(group: Batch, config: Config) -> bool:
    return all(reason == "length" for reason in group["finish_reason"])


def _is_unscored(group: Batch, config: Config) -> bool:
    """Return whether no sample has a score. A lone sample that failed is kept, and ranks last in its episode."""
    if len(group) == 1 and failed_rows(group).any():
        return False
    return not np.isfinite(group["score"]).any()


def _is_tied(group: Batch, config: Config) -> bool:
    """Return whether the scores are equal, as the advantage's stage will see them."""
    can_be_shaped = "finish_reason" in group and "loss_mask" in group
    scores = shaped_scores(group, Context(config)) if can_be_shaped else group["score"]
    scores = with_failures_last(scores, failed_rows(group), [np.arange(len(group))])
    return len(np.unique(scores[np.isfinite(scores)])) < 2


def _is_unpaired(group: Batch, config: Config) -> bool:
    whole = np.flatnonzero([reason != "length" for reason in group["finish_reason"]])
    return len(whole) < 2 or _is_tied(group.select(whole), config)


REASONS: dict[str, Callable[[Batch, Config], bool]] = {
    "filtered": _is_filtered,
    "cut": _is_cut,
    "unscored": _is_unscored,
    "tied": _is_tied,
    "unpaired": _is_unpaired,
}
READ = (KEEP, "score", "finish_reason", "loss_mask", NORMALIZED, TASK)


def dropped_groups(batch: Batch, reasons: tuple[str, ...], config: Config) -> dict[int, str]:
    """Return the id of each group that dynamic sampling replaces, with the first of `reasons` that holds."""
    dropped, columns = {}, Batch({name: batch[name] for name in READ if name in batch})
    for rows in batch.groups() if reasons and len(batch) else ():
        group = columns.select(rows)
        if reason := next((reason for reason in reasons if REASONS[reason](group, config)), None):
            dropped[int(batch["group_id"][rows[0]])] = reason
    return dropped
