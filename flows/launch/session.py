"""This module starts and ends a run, from a terminal and from the UI alike: its checks, workers and observers."""

import errno
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from conf.errors import Refusal
from conf.schema import Config
from conf.secrets import redactor_for
from flows.cluster.autoscaler import grown
from flows.cluster.calls import WorkerGroups
from flows.cluster.connect import adopt_ray_address, joined_cluster, with_sglang
from flows.doctor.health_check import check_before_run
from flows.launch.forking import with_its_parent_held
from flows.launch.head_start import HeadStart
from flows.launch.layout import choose_layout, with_layout
from flows.launch.prepare import is_finished, prepare, with_directory
from flows.launch.resolve import inherit
from flows.launch.spreading import spread_over
from flows.plan.render import as_json
from flows.process.environment import keep_off_the_proxy
from flows.process.errors import Collapsed, RunFailed, Stopped, scrubbed_errors, scrubbed_log
from flows.process.signals import Watchdog
from flows.report.observer import Observer, Observers
from flows.report.page import ReportAtTheEnd
from flows.report.terminal import EpisodeLines, StragglerWarnings
from flows.report.trackers import trackers
from flows.runtime.inputs import ResolvedRun
from flows.runtime.loop import Loop
from flows.runtime.recovery import train_with_rollbacks
from flows.runtime.scheduler import Submit, TaskHandle
from flows.store.continuity import StoredRun, directory_of
from flows.store.directory import DISK_FULL
from flows.store.snapshot import PARENT
from stages.model_files.built import one_torch_process

log = logging.getLogger("rota")


def start_or_resume(settings: Config, watchdog: Watchdog, train: Callable[[ResolvedRun, HeadStart], None]) -> Path:
    """Check the run, take its directory and call `train`, unless the run is finished. Return the directory."""
    config, redactor = with_directory(settings), redactor_for(settings)
    directory = directory_of(config)
    head_start = HeadStart()

    def train_without_the_checker(resolved: ResolvedRun) -> None:
        end_torch_process()
        train(resolved, head_start)

    with scrubbed_log(redactor), scrubbed_errors(redactor), one_torch_process() as end_torch_process:
        keep_off_the_proxy()
        adopt_ray_address(config.cluster)
        if "/runtime_resources/working_dir_files/" in str(directory.path):  # of `ray job submit --working-dir`
            raise Refusal(
                f"The run directory '{directory.path}' would be in Ray's temporary copy of the job's files. "
                "Set runtime.output_dir to an absolute path that all nodes share."
            )
        if is_finished(config):
            directory.repair_if_damaged()
            advice = " Raise runtime.num_episode to go on." if config.workflow.stages else ""
            log.info("The run in %s is already finished.%s", directory.path, advice)
            return directory.path
        take = _prepare_on_the_cluster if config.cluster.address else partial(prepare, head_start=head_start)
        with (
            closing(head_start),
            with_its_parent_held(config, train_without_the_checker, take) as config,
            take(config) as resolved,
        ):
            try:
                watchdog.advise(how_to_resume(resolved))
                log.info("Run directory: %s", directory.path)
                train_without_the_checker(resolved)
            except Stopped as stop:
                raise Stopped(f"{stop} {how_to_resume(resolved)}") from None
    return directory.path


@contextmanager
def _prepare_on_the_cluster(settings: Config) -> Iterator[ResolvedRun]:
    """Join the cluster first, so that its size can refuse the run. An embedded cluster starts only later."""
    with ExitStack() as stack:
        stored = StoredRun.find(settings)
        config = inherit(settings, stored)
        found = with_sglang(stack.enter_context(joined_cluster(config.cluster)), config)
        layout = choose_layout(config, found, stored)  # it says what to ask an autoscaler for
        with grown(with_layout(config, layout), found) as hardware:
            resolved = stack.enter_context(prepare(settings, hardware, layout))
        if resolved.turns:
            from flows.cluster.rollout_hosts import RayCluster

            stack.enter_context(spread_over(RayCluster(), resolved))
        yield resolved


@contextmanager
def start_workers(resolved: ResolvedRun, head_start: HeadStart) -> Iterator[WorkerGroups]:
    """Start the workers, and yield while their processes still import their libraries."""
    config, plan = resolved.config, resolved.plan
    with closing(head_start):
        try:
            workers = head_start.workers(config, plan)
            if config.doctor.before_run:
                check_before_run(config, plan, workers.locations, resolved.directory.path)
            workers.start(config, resolved.directory.path)
        except RunFailed as error:
            raise RunFailed(f"{error}\n{how_to_resume(resolved)}") from None
        yield workers


def run_training(
    resolved: ResolvedRun,
    workers: WorkerGroups,
    submit: Submit,
    watchers: Iterable[Observer] = (),
    free_slots: Callable[[], None] = lambda: None,
) -> None:
    """Train to the end, or raise an error that says how to go on. The slots are freed before any observer ends."""
    directory, redactor = resolved.directory, redactor_for(resolved.config)
    observers = Observers([ReportAtTheEnd(directory), *watchers, *trackers(resolved.config, directory)])

    def submit_scrubbed(title: str, work: Callable[[], None], after: list[TaskHandle]) -> TaskHandle:
        return submit(title, scrubbed_errors(redactor)(work), after)

    try:
        with scrubbed_errors(redactor), ExitStack() as stack:
            stack.push(lambda _, error, __: observers.end(error))
            stack.callback(free_slots)
            loops = stack.enter_context(ExitStack())
            stack.callback(workers.halt.set)

            def enter(run: ResolvedRun) -> Loop:
                loop = Loop(run, workers, submit_scrubbed, observers)
                loops.callback(loop.checkpointer.close)
                if loop.episode > 1 or directory.journal.episodes():
                    checkpoint = f"the checkpoint of episode {loop.episode - 1} and " if loop.episode > 1 else ""
                    log.info("Resuming from %sthe journal.", checkpoint)
                return loop

            observers.members.append(EpisodeLines(len(directory.metrics.read()), resolved.last_episode))
            observers.members.append(StragglerWarnings(as_json(resolved.plan)))
            originals = OriginalPaths(resolved)
            log.addFilter(originals)
            stack.callback(log.removeFilter, originals)
            try:
                train_with_rollbacks(resolved, enter)
            except RunFailed as error:
                raise type(error)(originals.restore(str(error))) from None
    except Collapsed:  # it says how to go on, and a plain resume would stop again
        raise
    except Refusal as refusal:
        if not resolved.directory.has_work:
            raise
        raise RunFailed(f"{refusal}\n{how_to_resume(resolved)}") from None
    except (RunFailed, OSError) as error:
        is_full = re.search(rf"\[Errno ({errno.ENOSPC}|{errno.EDQUOT})\]|No space left", str(error))
        advice = DISK_FULL if is_full else ""
        raise RunFailed(f"{error}{advice}\n{how_to_resume(resolved)}") from None


def how_to_resume(resolved: ResolvedRun) -> str:
    if not resolved.directory.exists or resolved.directory.path.name == PARENT:  # it was removed, or is about to be
        return ""
    return f"Finished work is kept. To go on: python -m flows.resume {shlex.quote(str(resolved.directory.path))}"


class OriginalPaths(logging.Filter):
    """Workers run copies of the user's code. This filter has tracebacks name the originals, which the user edits."""

    def __init__(self, resolved: ResolvedRun) -> None:
        stages = [node.stage for graph in resolved.plan.graphs.values() for node in graph.values()]
        functions = [placed.spec.settings.function for placed in resolved.plan.models.values()]
        self._originals: dict[str, str] = {}
        for original in [*(stage.op for stage in stages), *filter(None, functions), resolved.config.algorithm.loss]:
            place = original.rpartition(":")[0]
            copy = resolved.code.references.get(original, original).rpartition(":")[0]
            package = place.split(".")[0]
            if place.endswith(".py"):
                self._originals[f"{Path(copy).parent}/"] = f"{Path(place).parent}/"
            elif package and (found := find_spec(package)) and found.origin:
                source = Path(found.origin).parent if found.submodule_search_locations else Path(found.origin)
                self._originals[str(resolved.directory.path / "code" / source.name)] = str(source)

    def restore(self, text: str) -> str:
        for copy, original in self._originals.items():
            text = text.replace(f'File "{copy}', f'File "{original}')
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.restore(record.getMessage()), ()
        return True
