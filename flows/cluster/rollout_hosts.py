"""`RayCluster` starts the `Host` of a task's rollouts as a Ray actor, whose calls carry all its streams."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flows.cluster.link import ask, machines, send, tidy
from flows.process.environment import keep_off_the_proxy
from flows.process.errors import ClusterLost
from flows.process.threads import in_thread
from stages.processes.host import Host, Surroundings
from stages.processes.remote import Node
from stages.processes.session import Job

Result = TypeVar("Result")


class RolloutHost(Host):
    async def start(self, job: Job, surroundings: Surroundings, timeout_s: float) -> None:
        os.environ.update(surroundings.variables)
        keep_off_the_proxy()  # the node may have one where the driver has none
        await super().start(job, surroundings._replace(variables={}), timeout_s)


RemoteHost: Any = ray.remote(RolloutHost)  # not a decorator, for the reason given at `RemoteRank`


class ActorLink:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call(self, method: str, *arguments: Any) -> Any:
        answer = await _off_the_loop(send, getattr(self._actor, method), *arguments)
        try:
            return await _result_of(answer)
        except ray.exceptions.RayTaskError as error:
            raise OSError(str(error.cause)) from None
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            raise OSError(f"its worker is gone ({lines[-1].strip()[:300]})") from None

    async def kill(self) -> None:
        with suppress(OSError):
            await _off_the_loop(tidy, ray.kill, self._actor)


class RayCluster:
    async def nodes(self) -> list[Node]:
        return await _off_the_loop(machines)

    async def new_host(self, node: Node) -> ActorLink:
        # The actor reserves no CPU, since the slots and the rewards may have them all.
        placed = RemoteHost.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False))
        return ActorLink(await _off_the_loop(ask, placed.remote))


async def _result_of(answer: Future[Result]) -> Result:
    """Wait for an answer that may come long after its caller and the loop have ended, which `wrap_future` would log."""
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(is_done.set)

    answer.add_done_callback(wake)
    await is_done.wait()
    return answer.result()


async def _off_the_loop(call: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return await _result_of(in_thread("rollout host", partial(call, *arguments)))
    except (ClusterLost, ray.exceptions.RayError) as error:
        raise OSError(str(error)) from None
