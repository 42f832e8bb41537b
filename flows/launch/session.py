"""Brings a run to life: the cluster, the workers and the observers around the loop, and their ending."""

import errno
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from conf.errors import Refusal
from conf.schema import Config
from flows.cluster.calls import WorkerGroups
from flows.cluster.connect import embedded_cluster, joined_cluster
from flows.cluster.growth import grown
from flows.doctor.health_check import check_before_run
from flows.launch.prepare import Prepared, prepare
from flows.plan.hardware import embedded_hardware
from flows.plan.nodes import cpus_needed
from flows.plan.render import as_json
from flows.process.errors import RunFailed
from flows.report.observer import Observer, Observers
from flows.report.original_paths import OriginalPaths
from flows.report.page import ReportAtTheEnd
from flows.report.terminal import EpisodeLines, StragglerWarnings
from flows.report.trackers import trackers
from flows.runtime.recovery import with_recovery
from flows.runtime.run import Run, Scheduler

log = logging.getLogger("rota")


@contextmanager
def prepare_run(config: Config) -> Iterator[Prepared]:
    """A cluster that exists is joined first, so that its size can refuse the run. An embedded one starts later."""
    with ExitStack() as stack:
        if config.cluster.address:
            with grown(config, stack.enter_context(joined_cluster(config.cluster))) as hardware:
                prepared = stack.enter_context(prepare(config, hardware))
        else:
            prepared = stack.enter_context(prepare(config, embedded_hardware(config)))
        yield prepared


@contextmanager
def start_workers(prepared: Prepared) -> Iterator[WorkerGroups]:
    """The crew, whose processes are still importing their libraries."""
    config, plan = prepared.config, prepared.plan
    with ExitStack() as stack:
        try:
            if not config.cluster.address:
                gpus = sum(plan.hardware.nodes or ()) if plan.hardware.device == "cuda" else 0
                stack.enter_context(embedded_cluster(cpus_needed(plan), gpus, config.cluster.answer_timeout_s))
            from flows.cluster.worker_groups import RayWorkerGroups

            workers = RayWorkerGroups(plan, config, prepared.directory.path)
            stack.callback(workers.close)
            if config.doctor.before_run:
                check_before_run(config, plan, workers.locations, prepared.directory.path)
            workers.start()
        except RunFailed as error:
            raise RunFailed(f"{error}\n{how_to_resume(prepared)}") from None
        yield workers


def run_training(
    prepared: Prepared,
    workers: WorkerGroups,
    scheduler: Scheduler,
    watchers: Iterable[Observer] = (),
    free_slots: Callable[[], None] = lambda: None,
) -> None:
    """Trains to the end, or raises an error that says how to go on. The slots are freed before any observer's end."""
    from flows.train import train

    observers = Observers(
        [ReportAtTheEnd(prepared.directory), *watchers, *trackers(prepared.config, prepared.directory)]
    )
    try:
        with ExitStack() as stack:
            stack.push(lambda _, error, __: observers.end(error))
            stack.callback(free_slots)
            run = Run(prepared, workers, scheduler, observers)
            stack.callback(run.checkpointer.close)
            stack.callback(workers.halt.set)
            if run.directory.has_work:
                log.info(
                    "Resuming from %s.",
                    f"the checkpoint of episode {run.episode - 1} and the journal"
                    if run.episode > 1
                    else "the journal",
                )
            observers.members.append(EpisodeLines(len(run.history), run.last_episode))
            observers.members.append(StragglerWarnings(as_json(prepared.plan)))
            originals = OriginalPaths(run)
            log.addFilter(originals)
            stack.callback(log.removeFilter, originals)
            try:
                with_recovery(run, train)
            except RunFailed as error:
                raise RunFailed(originals.restore(str(error))) from None
    except Refusal as refusal:
        if not prepared.directory.has_work:
            raise
        raise RunFailed(f"{refusal}\n{how_to_resume(prepared)}") from None
    except (RunFailed, OSError) as error:
        full = any(
            os_error in str(error)
            for os_error in (f"[Errno {errno.ENOSPC}]", f"[Errno {errno.EDQUOT}]", "No space left")
        )
        advice = "\nThe disk is full. Nothing that was stored is damaged: free some space." if full else ""
        raise RunFailed(f"{error}{advice}\n{how_to_resume(prepared)}") from None


def how_to_resume(prepared: Prepared) -> str:
    if not prepared.directory.exists:  # it was removed in mid-run
        return ""
    return f"Finished work is kept. To go on: python -m flows.resume {shlex.quote(str(prepared.directory.path))}"
