"""Which finished groups `runtime.refill` replaces."""

from collections.abc import Callable

import numpy as np

from conf.schema import Config
from flows.plan.compiler.rounds import KEEP
from flows.process.errors import RunFailed
from stages.batch import Batch
from stages.ops.advantage import failed_rows, shaped_scores
from stages.ops.failures import with_failures_last
from stages.stage import Context


def _is_filtered(group: Batch, config: Config) -> bool:
    if not (isinstance(group[KEEP], np.ndarray) and group[KEEP].ndim == 1 and np.isin(group[KEEP], (0, 1)).all()):
        raise RunFailed(f"The column '{KEEP}' must hold true or false for each sample.")
    return not group[KEEP].all()


def _is_cut(group: Batch, config: Config) -> bool:
    return all(reason == "length" for reason in group["finish_reason"])


def _is_unscored(group: Batch, config: Config) -> bool:
    """A sample with no group is kept if it failed, since it ranks last in its episode."""
    if len(group) == 1 and failed_rows(group).any():
        return False
    return not np.isfinite(group["score"]).any()


def _is_tied(group: Batch, config: Config) -> bool:
    """In the scores as the advantage's stage will see them."""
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
READ = (KEEP, "score", "finish_reason", "loss_mask")


def dropped_groups(batch: Batch, reasons: tuple[str, ...], config: Config) -> dict[int, str]:
    """Each one's id, with the first of `reasons` that holds."""
    dropped, columns = {}, Batch({name: batch[name] for name in READ if name in batch})
    for rows in batch.groups() if reasons and len(batch) else ():
        group = columns.select(rows)
        if reason := next((reason for reason in reasons if REASONS[reason](group, config)), None):
            dropped[int(batch["group_id"][rows[0]])] = reason
    return dropped
