"""Runs a phase on Prefect: one task for the episode, and inside it one for each planned step, with the plan's edges."""

from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Failed, State

from conf.errors import Refusal
from flows.plan.types import Step
from flows.process.errors import Halted, RunFailed, WorkerLost, gist, printable
from flows.runtime.steps.context import ScheduleRun
from flows.runtime.steps.perform import perform

HALT_S = 3  # for the steps to notice that the run is ending


@task(task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def episode(title: str, work: Callable[[], None]) -> State[Any] | None:
    return _state_after(work)


@task(task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def step(title: str, work: Callable[[], None]) -> State[Any] | None:
    return _state_after(work)


def run_on_prefect(phase: ScheduleRun) -> None:
    """In a thread, so that a signal's exception is raised here and not inside a task, which would count as a crash."""
    future = episode.submit(phase.heading, partial(_submit_steps, phase))
    try:
        future.wait()
    except BaseException:
        phase.run.workers.halt.set()
        future.wait(HALT_S)
        raise
    phase.raise_errors()
    future.result()


def _state_after(work: Callable[[], None]) -> State[Any] | None:
    """Prefect would log a raised error's traceback twice for each task. The run logs it once, as it ends."""
    try:
        work()
    except Halted as halted:
        return Cancelled(message=str(halted))
    except (RunFailed, WorkerLost, Refusal, OSError) as error:
        return Failed(message=printable(gist(error)))
    return None


def _submit_steps(phase: ScheduleRun) -> None:
    """Each step is submitted once it can start, so a failure leaves no task pending for ever."""
    waiting = list(phase.steps)
    futures: dict[str, PrefectFuture[Any]] = {}
    finished: set[str] = set()
    ended: SimpleQueue[str] = SimpleQueue()

    def can_start(planned: Step) -> bool:
        return all(name in (futures if name in planned.streams else finished) for name in planned.after)

    try:
        while (waiting and not phase.errors) or len(finished) < len(futures):
            for planned in list(waiting):
                if can_start(planned) and not phase.errors:
                    waiting.remove(planned)
                    edges = [futures[name] for name in planned.after if name in finished]
                    future = step.submit(phase.title(planned), partial(perform, phase, planned), wait_for=edges)  # type: ignore[call-overload]
                    future.add_done_callback(lambda _, name=planned.id: ended.put(name))
                    futures[planned.id] = future
            try:
                name = ended.get(timeout=1)
            except Empty:
                continue
            finished.add(name)
            if not phase.errors and not any(record["id"] == name for record in phase.records):
                futures[name].result()  # it failed in Prefect, before the step began
            # After a loss the other steps go on, since their work will be kept. Any other error ends them.
            if not all(isinstance(error, WorkerLost | Halted) for error in phase.errors):
                phase.run.workers.halt.set()
    except BaseException:
        phase.run.workers.halt.set()
        raise
    phase.raise_errors()
