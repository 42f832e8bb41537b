"""A rollback takes a collapsed run back to before the onset, and lowers its learning rates from there."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from conf.keys import with_settings
from conf.schema.setting import frozen
from conf.steering import topic_of
from flows.health.findings import Finding
from flows.health.way_back import way_back
from flows.process.errors import Collapsed
from flows.runtime.inputs import ResolvedRun
from flows.store.metadata import Metadata, Rollback, RunChange
from flows.store.rewinding import reachable_episodes, supersede_after

log = logging.getLogger("rota")


def rolled_back(run: ResolvedRun, collapse: Finding) -> ResolvedRun:
    """Return the run as it goes on after `collapse`, or raise `Collapsed` if it may not. No worker may be writing.

    The last write stores the rollback with its settings. Until then the collapse stands, and a resume begins this anew.
    """
    directory, metadata = run.directory, run.directory.metadata()
    reachable = reachable_episodes(directory)
    to = max((episode for episode in reachable if episode < collapse.onset), default=min(reachable, default=None))
    if reason := _why_not(run, collapse, to):
        raise Collapsed(f"{collapse.describe()}\n{way_back(directory, run.config, collapse)}\n{reason}")
    assert to is not None
    rollback = Rollback(max(collapse.episode, directory.finished_episodes()), to, _lower_rates(run))
    change = RunChange(to + 1, rollback.rates)
    values = {key: after for key, (_, after) in change.settings.items()}
    settings, config = (frozen(with_settings(one, values)) for one in (run.settings, run.config))
    metadata = _holding_from(to + 1, metadata, run.config.runtime.max_staleness)
    metadata = replace(metadata, changes=[*metadata.changes, change], rollbacks=[*metadata.rollbacks, rollback])

    if to < collapse.onset - 1:
        log.info("The journal no longer leads to episode %d, the last before the onset.", collapse.onset - 1)
    supersede_after(directory, to)
    directory.record_settings(settings, metadata)
    count = f"{len(metadata.rollbacks)} of at most {config.health.max_rollbacks}"
    log.warning(
        "%s This is rollback %s. The undone episodes are in a folder superseded-TIME.", rollback.describe(), count
    )
    return replace(run, settings=settings, config=config, metadata=metadata)


def _why_not(run: ResolvedRun, collapse: Finding, to: int | None) -> str:
    health, stops = run.config.health, "The run stops, collapsed"
    if health.on_collapse == "stop":
        return f"{stops} (health.on_collapse=stop)."
    if len(run.metadata.rollbacks) >= health.max_rollbacks:
        return f"{stops}, after {len(run.metadata.rollbacks)} rollbacks (health.max_rollbacks)."
    if to is None or to >= collapse.episode:
        return f"{stops}: it is a fork that began after the collapse. Fork its parent at an earlier episode."
    if to == 0 and collapse.onset > 1:
        return (
            f"{stops}: no checkpoint is from before episode {collapse.onset}, and a rollback would undo the sound "
            "episodes too. With a lower learning rate, fork a checkpoint that you trust, or start a new run."
        )
    return ""


def _lower_rates(run: ResolvedRun) -> dict[str, Sequence[float]]:
    """Return each trainer's rates before and after. With the same settings, the run would collapse the same way."""
    trainers = [name for name, placed in run.plan.models.items() if placed.spec.trains]
    rates = {
        f"models.{name}.optimizer.{rate}": getattr(run.config.models[name].optimizer, rate)
        for name in trainers
        for rate in ("lr", "min_lr")
    }
    return {key: [rate, float(f"{rate * run.config.health.lr_factor:.6g}")] for key, rate in rates.items() if rate}


def _holding_from(first: int, metadata: Metadata, staleness: int) -> Metadata:
    """Move what the user has changed in the undone episodes back to `first`, so that the newest settings stay."""

    def moved(change: RunChange) -> RunChange:
        waits = any(topic_of(key) == "sampling" for key in change.settings)  # for the samples that were made ahead
        return replace(change, episode=min(change.episode, first + staleness if waits else first))

    return replace(
        metadata,
        changes=list(map(moved, metadata.changes)),
        rescaled=sorted({min(episode, first) for episode in metadata.rescaled}),
        rescored=[min(episode, first) for episode in metadata.rescored],
        evaluated_since=min(metadata.evaluated_since, first),
    )
