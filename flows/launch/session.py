"""The start and the end of a run, from a terminal and from the UI alike: its checks, workers and observers."""

import errno
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for
from flows.cluster.calls import WorkerGroups
from flows.cluster.connect import adopt_ray_address, embedded_cluster, joined_cluster, with_sglang
from flows.cluster.growth import grown
from flows.doctor.health_check import check_before_run
from flows.launch.layout import choose_layout
from flows.launch.original_paths import OriginalPaths
from flows.launch.prepare import choose_directory, is_finished, prepare
from flows.plan.estimates.nodes import cpus_needed
from flows.plan.hardware import embedded_hardware
from flows.plan.render import as_json
from flows.process.environment import keep_off_the_proxy
from flows.process.errors import RunFailed, Stopped
from flows.process.secrecy import scrubbed_errors, scrubbed_log
from flows.process.signals import Watchdog
from flows.report.observer import Observer, Observers
from flows.report.page import ReportAtTheEnd
from flows.report.terminal import EpisodeLines, StragglerWarnings
from flows.report.trackers import trackers
from flows.runtime.inputs import Prepared
from flows.runtime.loop import Loop
from flows.runtime.recovery import train_with_recovery
from flows.runtime.scheduler import Submit, Task

log = logging.getLogger("rota")


def start_or_resume(config: Config, watchdog: Watchdog, train: Callable[[Prepared], None]) -> Path:
    """Checks the run, takes its directory and calls `train`, unless it is finished. Gives the directory."""
    redactor = redactor_for(config)
    with scrubbed_log(redactor), scrubbed_errors(redactor):
        return _start_or_resume(config, watchdog, train)


def _start_or_resume(config: Config, watchdog: Watchdog, train: Callable[[Prepared], None]) -> Path:
    keep_off_the_proxy()
    adopt_ray_address(config.cluster)
    path = choose_directory(config).path
    _require_lasting_folder(path)
    if is_finished(config):
        advice = " Raise runtime.num_episode to go on." if config.workflow.stages else ""
        log.info("The run in %s is already finished.%s", path, advice)
        return path
    with prepare_run(config) as prepared:
        try:
            watchdog.advise(how_to_resume(prepared))
            log.info("Run directory: %s", path)
            train(prepared)
        except Stopped as stop:
            raise Stopped(f"{stop} {how_to_resume(prepared)}") from None
    return path


@contextmanager
def prepare_run(config: Config) -> Iterator[Prepared]:
    """A cluster that exists is joined first, so that its size can refuse the run. An embedded one starts later."""
    with ExitStack() as stack:
        if config.cluster.address:
            found = with_sglang(stack.enter_context(joined_cluster(config.cluster)), config)
            layout = choose_layout(config, found, choose_directory(config))  # it says what to ask an autoscaler for
            with grown(config, found) as hardware:
                prepared = stack.enter_context(prepare(config, hardware, layout))
        else:
            prepared = stack.enter_context(prepare(config, embedded_hardware(config)))
        yield prepared


@contextmanager
def start_workers(prepared: Prepared) -> Iterator[WorkerGroups]:
    """Yields while their processes still import their libraries."""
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
    submit: Submit,
    watchers: Iterable[Observer] = (),
    free_slots: Callable[[], None] = lambda: None,
) -> None:
    """Trains to the end, or raises an error that says how to go on. The slots are freed before any observer's end."""
    observers = Observers(
        [ReportAtTheEnd(prepared.directory), *watchers, *trackers(prepared.config, prepared.directory)]
    )
    redactor = redactor_for(prepared.config)

    def submit_scrubbed(title: str, work: Callable[[], None], after: list[Task]) -> Task:
        return submit(title, scrubbed_errors(redactor)(work), after)

    try:
        with scrubbed_errors(redactor), ExitStack() as stack:
            stack.push(lambda _, error, __: observers.end(error))
            stack.callback(free_slots)
            loop = Loop(prepared, workers, submit_scrubbed, observers)
            stack.callback(loop.checkpointer.close)
            stack.callback(workers.halt.set)
            if prepared.directory.has_work:
                checkpoint = f"the checkpoint of episode {loop.episode - 1} and " if loop.episode > 1 else ""
                log.info("Resuming from %sthe journal.", checkpoint)
            observers.members.append(EpisodeLines(len(loop.results.history), loop.last_episode))
            observers.members.append(StragglerWarnings(as_json(prepared.plan)))
            originals = OriginalPaths(prepared)
            log.addFilter(originals)
            stack.callback(log.removeFilter, originals)
            try:
                train_with_recovery(loop)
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


def _require_lasting_folder(run_path: Path) -> None:
    """`ray job submit --working-dir` starts the command in a copy that Ray deletes, on one node."""
    if "/runtime_resources/working_dir_files/" in str(run_path):
        raise Refusal(
            f"The run directory '{run_path}' would be in Ray's temporary copy of the job's files. "
            "Set runtime.output_dir to an absolute path that all nodes share."
        )
