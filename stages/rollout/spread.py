"""A `Spread` keeps one task's code loaded on each node that takes rollouts, as nodes join, fail and come back."""

import asyncio
import logging
from contextlib import suppress
from threading import Thread

from conf.errors import Refusal
from stages.processes.host import Surroundings
from stages.processes.relay import cancel
from stages.processes.remote import Cluster, HostLink, Node, RemoteRunner
from stages.processes.session import Job
from stages.rollout.processes import Described, UserCode
from stages.rollout.room import takes_rollouts

SURVEY_S = 2.0
TRIES_FOR_A_NODE = 3
STOP_S = 3.0
SHORTEST_SILENCE_S = 5.0
log = logging.getLogger("rota")


class Spread:
    """A `Spread` has its own thread and event loop, since the rollouts' loop stands still between rounds."""

    def __init__(self, code: UserCode, cluster: Cluster, job: Job, surroundings: Surroundings) -> None:
        self._code, self._places, self._cluster = code, code.places, cluster
        self._job, self._surroundings = job, surroundings
        self._keepers: dict[str, asyncio.Task[None]] = {}  # by node
        self._awaited: set[str] = set()  # the first nodes, until they have loaded the code
        self._proven: set[str] = set()  # the nodes on which the code has loaded
        self._places.is_settled = False
        self._loop, self._is_closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = Thread(target=self._loop.run_until_complete, args=[self._watch()], name="spread", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._is_closing.set)
        self._thread.join(3 * STOP_S)
        if not self._thread.is_alive():
            self._loop.close()

    @property
    def _silence_s(self) -> float:
        """Return how long a node may be silent. It is given up before its silence alone can end a call's time."""
        config = self._code.config
        limits = [config.rollout.timeout_s, *([config.sandbox.timeout_s] if config.rollout.uses_a_sandbox else [])]
        return min(max(min(limits) / 2, SHORTEST_SILENCE_S), config.cluster.answer_timeout_s)

    async def _watch(self) -> None:
        surveying = asyncio.create_task(self._survey())
        surveying.add_done_callback(self._note_a_failure)
        await self._is_closing.wait()
        await cancel([surveying, *self._keepers.values()])
        await cancel(asyncio.all_tasks() - {asyncio.current_task()})

    async def _survey(self) -> None:
        is_first = True
        while True:
            with suppress(OSError):  # the run's own calls find that the cluster is gone
                nodes = {node.id: node for node in await self._cluster.nodes()}
                chosen = {key: node for key, node in nodes.items() if takes_rollouts(self._code.config, node)}
                if is_first:
                    self._begin_with(chosen)
                    is_first = False
                for key in chosen.keys() - self._keepers.keys() - {""}:
                    self._keepers[key] = asyncio.create_task(self._keep(chosen[key]))
                    self._keepers[key].add_done_callback(self._note_a_failure)
                for key in self._keepers.keys() - chosen.keys():
                    self._keepers.pop(key).cancel()
                    self._stop_awaiting(key)
            await asyncio.sleep(SURVEY_S)

    def _begin_with(self, chosen: dict[str, Node]) -> None:
        own = chosen.get("")
        self._places.by_node = {"": self._code.place(own, self._code.runner)} if own else {}
        self._awaited = set(chosen)
        self._stop_awaiting("")

    def _stop_awaiting(self, key: str) -> None:
        self._awaited.discard(key)
        self._places.is_settled = not self._awaited

    def _note_a_failure(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self._places.failure = self._places.failure or error

    async def _keep(self, node: Node) -> None:
        """Start a host on the node, and another after each loss. A node that has never worked stops the run."""
        failures = 0
        while True:
            try:
                await self._host(node)
            except (OSError, Refusal) as error:
                failures += 1
                is_certain = isinstance(error, Refusal) or failures >= TRIES_FOR_A_NODE
                if is_certain and node.id not in self._proven:
                    raise Refusal(
                        f"The node {node.name} cannot run the rollouts. {error}\n"
                        "To keep them on the driver's node, set rollout.nodes=driver."
                    ) from None
                if failures == TRIES_FOR_A_NODE:
                    log.warning("The node %s takes no rollouts until it works again. %s", node.name, error)
            else:
                failures = 0
            await asyncio.sleep(SURVEY_S)

    async def _host(self, node: Node) -> None:
        """Offer the node to the rollouts once the code has loaded there, and return when the node is lost."""
        link, limit_s = await self._cluster.new_host(node), self._code.start_timeout_s
        try:
            try:
                await asyncio.wait_for(link.call("start", self._job, self._surroundings, limit_s), limit_s)
            except TimeoutError:
                raise Refusal(f"Its worker did not start in {limit_s:g} s (runtime.start_timeout_s).") from None
            await self._offer(node, link)
        finally:
            await link.kill()

    async def _offer(self, node: Node, link: HostLink) -> None:
        runner = RemoteRunner(link, self._code.print, self._silence_s)
        running = asyncio.create_task(runner.run())
        try:
            described = await self._described(runner)
            self._places.by_node[node.id] = self._code.place(node, runner, described)
            if not self._awaited:
                log.info("The node %s now takes rollouts.", node.name)
            self._proven.add(node.id)
            self._stop_awaiting(node.id)
            await asyncio.wait([running])
        finally:
            if self._places.by_node.pop(node.id, None) and not self._is_closing.is_set():
                cause = runner.loss or "Ray no longer lists it"
                log.warning("The node %s is lost: %s. Its unfinished rollouts start again.", node.name, cause)
            elif not runner.loss:
                with suppress(OSError):  # this is only for the last of what the code has printed
                    await asyncio.wait_for(asyncio.gather(link.call("stop"), running), STOP_S)
            await cancel([running])

    async def _described(self, runner: RemoteRunner) -> Described:
        try:
            described = await self._code.describe(runner)
        except Refusal:
            if await runner.is_lost_by_now():
                raise OSError(f"It was lost as it loaded the code: {runner.loss}.") from None
            raise
        own = self._code.described
        if (described.tools_of, described.style, described.has_reward) != (own.tools_of, own.style, own.has_reward):
            raise Refusal("The code of `rollout` has other tools or another environment there than on the driver's.")
        return described
