"""The real loop, steps, store and engines in this process, with neither Ray nor Prefect. Teams have one rank."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

from conf.load import load_config
from flows.cluster.calls import Call
from flows.plan.hardware import embedded_hardware
from flows.prepare import is_finished, prepare
from flows.resume import resumed_config
from flows.session import conduct
from flows.steps.perform import perform
from flows.store.directory import RunDirectory
from stages.engines.base import Site
from stages.worker import Worker


class InProcessCrew:
    def __init__(self, prepared):
        self.halt, self.workers = Event(), {}
        self._prepared, self._scratch = prepared, tempfile.TemporaryDirectory()
        self._threads = {team: ThreadPoolExecutor(1) for team in prepared.plan.placement.teams}

    def assemble(self):
        import torch.distributed as dist

        from stages.engines.team import join_team, open_store

        if not dist.is_initialized() or "LOCAL_RANK" not in os.environ:  # `alone` leaves a group, but no variables
            join_team("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)
        for team in self._threads:
            if team not in self.workers:
                self.workers[team] = Worker(Site(self._prepared.config, Path(tempfile.mkdtemp(dir=self._scratch.name))))

    def dismiss(self, teams):
        for team in list(teams):
            self.workers.pop(team).close()

    def submit(self, team, rank, lane, action, model, *args):
        return Call(team, rank, model, self._threads[team].submit(self.workers[team].perform, action, model, *args))

    def share(self, value):
        return value

    def dead_teams(self):
        return set()

    def stacks(self, team, rank):
        return ""

    def host(self, team, rank):
        return "127.0.0.1"

    def name(self, team, rank):
        return f"rank {rank}"

    def close(self):
        for threads in self._threads.values():
            threads.shutdown()
        self.dismiss(self.workers)
        self._scratch.cleanup()


def in_order(phase, before_step=lambda phase, step: None):
    for step in phase.steps:
        before_step(phase, step)
        with suppress(Exception):
            perform(phase, step)
        phase.raise_errors()


def run_config(config, before_step=lambda phase, step: None, crew_class=InProcessCrew):
    if not is_finished(config):
        with prepare(config, embedded_hardware(config)) as prepared:
            crew = crew_class(prepared)
            try:
                conduct(prepared, crew, lambda phase: in_order(phase, before_step))
            finally:
                crew.close()
    return RunDirectory(config.runtime.output_dir)


def tiny(folder, *overrides):
    quiet = ["report.tensorboard=false"]
    return load_config(["+experiment=tiny", f"runtime.output_dir={folder}", *quiet, *overrides])


def run(folder, *overrides, **options):
    return run_config(tiny(folder, *overrides), **options)


def resume(folder, *overrides, **options):
    return run_config(resumed_config(str(folder), overrides), **options)


class Interrupted(BaseException):
    pass


def stop_at(episode, step_id, schedule="train"):
    def before_step(phase, step):
        if (phase.name, phase.episode, step.id) == (schedule, episode, step_id):
            phase.run.saver.wait()
            raise Interrupted

    return before_step
