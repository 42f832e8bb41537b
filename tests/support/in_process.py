"""The real loop, steps, store and engines in this process, with neither Ray nor Prefect. Each model has one rank."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

from conf.load import load_config
from flows.cluster.calls import Call
from flows.launch.prepare import is_finished, prepare
from flows.launch.session import run_training
from flows.plan.hardware import embedded_hardware
from flows.resume import resumed_config
from flows.runtime.steps.perform import perform
from flows.store.directory import RunDirectory
from stages.engines.base import RankContext
from stages.worker.worker import Worker


class InProcessWorkerGroups:
    def __init__(self, prepared):
        self.halt, self.workers = Event(), {}
        self._prepared, self._scratch = prepared, tempfile.TemporaryDirectory()
        self._threads = {worker_group: ThreadPoolExecutor(1) for worker_group in prepared.plan.placement.worker_groups}

    def wait_until_ready(self):
        import torch.distributed as dist

        from stages.distributed.process_group import join_process_group, open_store

        if not dist.is_initialized() or "LOCAL_RANK" not in os.environ:  # `alone` leaves a group, but no variables
            join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)
        for worker_group in self._threads:
            if worker_group not in self.workers:
                self.workers[worker_group] = Worker(
                    RankContext(self._prepared.config, Path(tempfile.mkdtemp(dir=self._scratch.name)))
                )

    def stop(self, worker_groups):
        for worker_group in list(worker_groups):
            self.workers.pop(worker_group).close()

    def submit(self, worker_group, rank, lane, action, model, *args):
        return Call(
            worker_group,
            rank,
            model,
            self._threads[worker_group].submit(self.workers[worker_group].perform, action, model, *args),
        )

    def share(self, value):
        return value

    def dead_groups(self):
        return set()

    def stacks(self, worker_group, rank):
        return ""

    def host(self, worker_group, rank):
        return "127.0.0.1"

    def name(self, worker_group, rank):
        return f"rank {rank}"

    def close(self):
        for threads in self._threads.values():
            threads.shutdown()
        self.stop(self.workers)
        self._scratch.cleanup()


def in_order(phase, before_step=lambda phase, step: None):
    for step in phase.steps:
        before_step(phase, step)
        with suppress(Exception):
            perform(phase, step)
        phase.raise_errors()


def run_config(config, before_step=lambda phase, step: None, workers_class=InProcessWorkerGroups):
    if not is_finished(config):
        with prepare(config, embedded_hardware(config)) as prepared:
            workers = workers_class(prepared)
            try:
                run_training(prepared, workers, lambda phase: in_order(phase, before_step))
            finally:
                workers.close()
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
            phase.run.checkpointer.wait()
            raise Interrupted

    return before_step
