"""Prefect's task, around each piece of work that the scheduler submits."""

from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Failed, State

from conf.errors import Refusal
from flows.process.errors import Halted, RunFailed, WorkerLost, gist, printable
from flows.runtime.scheduler import TaskHandle


@task(task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False)
def step(title: str, work: Callable[[], None]) -> State[Any] | None:
    """Prefect would log a raised error's traceback twice for each task. The run logs it once, as it ends."""
    try:
        work()
    except Halted as halted:
        return Cancelled(message=str(halted))
    except (RunFailed, WorkerLost, Refusal, OSError) as error:
        return Failed(message=printable(gist(error)))
    return None


def in_prefect_task(title: str, work: Callable[[], None], after: list[TaskHandle]) -> TaskHandle:
    return step.submit(title, work, wait_for=after)  # type: ignore[call-overload]
