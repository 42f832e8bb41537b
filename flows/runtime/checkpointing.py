"""This module decides when to take a checkpoint, writes it while training goes on, and verifies it on a restore."""

import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conf.errors import suggest
from flows.cluster.calls import Waiter, WorkerGroups
from flows.process.errors import RunFailed, WorkerLost
from flows.runtime.inputs import ResolvedRun
from flows.runtime.schedule_run import Schedules
from flows.store.best import merit_of
from flows.store.checkpoints import Manifest
from flows.store.journal import Sealed
from stages.worker.worker import Worker

CLOSING_S = 10
ON_RANKS_FROM_BYTES = 8 << 30  # the driver hashes less while the workers start
log = logging.getLogger("rota")
Files = dict[str, Callable[[Path], Sealed]]  # what writes each file, by its path in the checkpoint


@dataclass(frozen=True)
class StreamState:
    position: int  # the prompts that were trained on or dropped
    files: Files = field(default_factory=dict)  # the samples that wait
    sampled_through: int | None = None


class Checkpointer:
    def __init__(self, schedules: Schedules) -> None:
        self._schedules, self._resources = schedules, schedules.resources
        self._runtime, self._store = self._resources.config.runtime, self._resources.directory.checkpoints
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._being_written: list[Manifest] = []
        self._last_time = time.monotonic()
        self._warned = False

    def save_if_due(
        self, episode: int, metrics: dict[str, Any], stream_after: Callable[[int], StreamState], onset: int | None
    ) -> None:
        """Save, and prune what is older. The way back to the episode before `onset` stays."""
        if self._writing and self._writing.done():
            self.wait()
        state, best_metric = self._resources.state, self._best_metric(metrics)
        # While a lost trainer catches up, the survivors are ahead, and together they are no checkpoint.
        is_consistent = all(version <= episode for version in state.versions.values())
        if not (self._resources.plan.phases["save"] and is_consistent and self._is_due(episode, best_metric)):
            return
        self.wait()
        if self._store.has(episode):
            return
        temporary = self._store.begin(episode)
        try:
            saved = self._schedules.perform("save", episode, folder=temporary)
        except BaseException:
            shutil.rmtree(temporary, ignore_errors=True)
            raise
        versions = {step.model: state.versions[step.model] for step in saved.steps if step.kind == "save"}
        best = self._store.best_with(best_metric, episode) if self._runtime.keep_best else None
        stream = stream_after(episode)
        manifest = Manifest(episode, versions, deepcopy(state.stage_states), best_metric, best=best)
        manifest = replace(manifest, position=stream.position, sampled_through=stream.sampled_through)
        self._being_written, self._last_time = [manifest], time.monotonic()
        self._writing = self._thread.submit(self._write, temporary, manifest, stream.files, onset)

    def wait(self) -> None:
        """Wait for the last checkpoint, and raise what kept it from being committed."""
        writing, self._writing, self._being_written = self._writing, None, []
        if writing:
            limit_s = 2 * self._runtime.step_timeout_s  # one for the workers, and one for the commit
            if not wait([writing], limit_s).done:
                raise RunFailed(
                    f"The checkpoint in '{self._store.folder}' was not committed within {limit_s:g} s "
                    "(twice runtime.step_timeout_s). Does its file system answer?"
                )
            writing.result()

    def close(self) -> None:
        """Give a commit that has begun a moment to end."""
        self._thread.shutdown(wait=False)
        wait([self._writing] if self._writing else [], CLOSING_S)

    def _is_due(self, episode: int, best_metric: float | None) -> bool:
        runtime = self._runtime
        if episode % runtime.save_episode_interval == 0 or episode == runtime.num_episode:
            return True
        if runtime.save_minutes and time.monotonic() - self._last_time >= 60 * runtime.save_minutes:
            return True
        if not runtime.keep_best or best_metric is None:
            return False
        manifests = [*self._being_written, *self._store.manifests()]
        rivals = [one.best_metric for one in manifests if self._store.is_comparable(one.episode, episode)]
        return all(best_metric > rival for rival in rivals if rival is not None)

    def _best_metric(self, metrics: dict[str, Any]) -> float | None:
        best = self._resources.config.workflow.best
        name = best.removeprefix("-")
        held_out = [key for key in metrics if key.startswith("eval_")]
        if held_out and name not in metrics and not self._warned:
            self._warned = True
            log.warning("No best checkpoint is kept: workflow.best names no metric. %s", suggest(name, held_out))
        return merit_of(metrics, best)

    def _write(self, temporary: Path, manifest: Manifest, own_files: Files, onset: int | None) -> None:
        resources, runtime = self._resources, self._runtime
        try:
            calls = []
            for model in manifest.versions:
                calls += resources.submit_to_all(model, Worker.write, lane="write")
            what = f"writing the checkpoint of episode {manifest.episode}"
            reports = Waiter(resources.workers, what, runtime.step_timeout_s).all(calls)
            files = [file for report in reports for file in report.value]
            for name, write in own_files.items():
                file, sha256 = write(temporary / name)
                files.append((str(file), file.stat().st_size, sha256))
            earlier = self._store.manifests()
            self._store.commit(temporary, manifest, files)
        except BaseException:
            shutil.rmtree(temporary, ignore_errors=True)
            raise
        sound = self._prune_checkpoints(onset, sum(size for _, size, _ in files))
        if earlier:  # what follows the one before stays, in case the newest is found damaged
            resources.directory.journal.prune(through=earlier[-1].episode, spared=range(sound + 1, onset or 0))

    def _prune_checkpoints(self, onset: int | None, size: int) -> int:
        """Prune, and return the episode of the checkpoint that stays from before `onset`, or 0."""
        runtime, store = self._runtime, self._store
        sound = max((one.episode for one in store.manifests() if one.episode < (onset or 0)), default=0)
        store.retain(runtime.keep_checkpoints, runtime.keep_best, sound)
        # A launch checks the disk only for those. Where no more fit, the sound one replaces the second newest.
        planned = runtime.keep_checkpoints + (runtime.keep_best and store.best() is not None)
        if len(store.manifests()) > planned and shutil.disk_usage(store.folder).free < size:
            store.retain(1, runtime.keep_best, sound)
        return sound


def confirmed_by_ranks(resolved: ResolvedRun, workers: WorkerGroups, folder: Path, manifest: Manifest) -> set[str]:
    """Have the trainers' ranks hash a share each of a large checkpoint. Return the files that match `manifest`."""
    sizes = {name: size for name, (size, _) in manifest.files.items()}
    trainers = [placed for placed in resolved.plan.models.values() if placed.spec.trains]
    ranks = sorted({(placed.worker_group, rank) for placed in trainers for rank in range(placed.ranks)})
    if not ranks or sum(sizes.values()) < ON_RANKS_FROM_BYTES:
        return set()
    names = sorted(sizes, key=sizes.__getitem__)
    shares = {rank: names[number :: len(ranks)] for number, rank in enumerate(ranks)}
    try:
        workers.wait_until_ready()
        calls = [
            workers.submit(*rank, "write", Worker.hash_files, "", [folder / name for name in share])
            for rank, share in shares.items()
        ]
        timeout_s = resolved.config.runtime.start_timeout_s
        reports = Waiter(workers, f"checking {folder.name}", timeout_s, "runtime.start_timeout_s").all(calls)
    except WorkerLost:  # the loop meets the same loss, and recovers from it
        return set()
    return {
        name
        for share, report in zip(shares.values(), reports, strict=True)
        for name, found in zip(share, report.value, strict=True)
        if found == manifest.files[name][1]
    }
