"""The real loop, scheduler, store and engines in this process, with no Ray or Prefect. Each model has one rank."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Event, Lock
from unittest.mock import patch

from conf.load import load_config
from flows.cluster.calls import Call
from flows.launch.forking import with_its_parent_held
from flows.launch.prepare import is_finished, prepare, with_directory
from flows.launch.resuming import forked_config, resumed_config
from flows.launch.session import run_training
from flows.process.threads import in_thread
from flows.runtime.loop import Loop
from flows.runtime.schedule_run import ScheduleRun
from flows.store.directory import RunDirectory
from stages.engines.base import RankContext
from stages.engines.settings import EngineSettings
from stages.worker.worker import Worker


class InProcessWorkerGroups:
    def __init__(self, prepared):
        self.halt, self.workers = Event(), {}
        self._prepared, self._scratch = prepared, tempfile.TemporaryDirectory()
        self._one_at_a_time = Lock()
        self._threads = {worker_group: ThreadPoolExecutor(1) for worker_group in prepared.plan.placement.worker_groups}

    def wait_until_ready(self):
        import torch.distributed as dist

        from stages.distributed.process_group import join_process_group, open_store

        device = self._prepared.plan.hardware.device
        if not dist.is_initialized() or "LOCAL_RANK" not in os.environ:  # `alone` leaves a group, but no variables
            join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, device, 60)
        for worker_group in self._threads:
            if worker_group not in self.workers:
                self.workers[worker_group] = Worker(
                    self._prepared.config,
                    RankContext(
                        EngineSettings.of(self._prepared.config), Path(tempfile.mkdtemp(dir=self._scratch.name)), device
                    ),
                )

    def stop(self, worker_groups):
        for worker_group in list(worker_groups):
            if worker_group in self.workers:
                self.workers.pop(worker_group).close()

    def submit(self, worker_group, rank, lane, method, model, *args):
        future = self._threads[worker_group].submit(self._perform, self.workers[worker_group], method, model, *args)
        return Call(worker_group, rank, model, future)

    def _perform(self, worker, method, model, *args):
        """Steps run at once, but torch's and DeepSpeed's globals are shared here. Only a broadcast's ends overlap."""
        with nullcontext() if method in (Worker.send, Worker.receive) else self._one_at_a_time:
            return worker.perform(method, model, *args)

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


def run_config(config, before_step=lambda schedule, step: None, workers_class=InProcessWorkerGroups):
    """`before_step` is called on the step's own thread. Its schedule has the run's `loop`."""
    loops, train, perform_step = [], Loop.train, ScheduleRun.perform_step

    def watched_train(loop):
        loops[:] = [loop]
        train(loop)

    def watched_step(schedule, step):
        schedule.loop = loops[0]
        before_step(schedule, step)
        perform_step(schedule, step)

    def train_in_process(prepared):
        workers = workers_class(prepared)
        try:
            run_training(prepared, workers, lambda title, work, after: in_thread(title, work))
        finally:
            workers.close()

    config = with_directory(config)
    if is_finished(config):
        RunDirectory(config.runtime.output_dir).repair_if_damaged()
    else:
        with (
            patch.object(Loop, "train", watched_train),
            patch.object(ScheduleRun, "perform_step", watched_step),
            with_its_parent_held(config, train_in_process) as config,
            prepare(config) as prepared,
        ):
            train_in_process(prepared)
    return RunDirectory(config.runtime.output_dir)


def tiny(folder, *overrides):
    quiet = ["report.tensorboard=false"]
    return load_config(["+experiment=tiny", f"runtime.output_dir={folder}", *quiet, *overrides])


def run(folder, *overrides, **options):
    return run_config(tiny(folder, *overrides), **options)


def resume(folder, *overrides, **options):
    return run_config(resumed_config(str(folder), overrides), **options)


def fork(parent, folder, episode, *overrides, **options):
    return run_config(forked_config(str(parent), str(folder), episode, overrides), **options)


class Interrupted(BaseException):
    pass


def stop_at(episode, step_id, name="train"):
    def before_step(schedule, step):
        if (schedule.name, schedule.episode, step.id) == (name, episode, step_id):
            schedule.loop.checkpointer.wait()
            raise Interrupted

    return before_step
