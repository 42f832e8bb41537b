"""A `RemoteRunner` runs a job's sessions on another node, where a `Host` forks them."""

import asyncio
import itertools
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from stages.processes.relay import Ending, Frame, Relay, cancel
from stages.processes.session import Printer, Session

TICK_S = 0.25
Result = TypeVar("Result")


class Node(NamedTuple):
    """A `Node` is one machine. None means unknown."""

    id: str  # "" for the driver's
    name: str
    cores: int | None
    memory: float | None  # bytes
    resources: frozenset[str] = frozenset()  # the names of those that Ray lists for it


class HostLink(Protocol):
    """A `HostLink` reaches one `Host`. The host and its processes end with the link's process."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the host, or raise `OSError`. This may wait for ever."""

    async def kill(self) -> None: ...


class Cluster(Protocol):
    async def nodes(self) -> list[Node]:
        """Return the living nodes, or raise `OSError`."""

    async def new_host(self, node: Node) -> HostLink: ...


class RemoteSession(Session):
    def __init__(self, stream: socket.socket, runner: "RemoteRunner", number: int) -> None:
        super().__init__(stream)
        self._runner, self.number = runner, number
        self.ending: Ending = "kill"
        self.server: tuple[str, int] | None = None  # the only one that its process can reach through the relay

    def was_lost(self) -> bool:
        return bool(self._runner.loss)

    async def address_of(self, host: str, port: int) -> tuple[str, int]:
        self.server = host, port
        return "127.0.0.1", await self._runner.listen(self.number)

    def _kill(self, gently: bool) -> None:
        self.ending = "end" if gently else "kill"


class RemoteRunner:
    """A `RemoteRunner` is made and `run` in one event loop. Its sessions may be opened and called in any other."""

    def __init__(self, link: HostLink, printer: Printer, silence_s: float) -> None:
        self._link, self._printer, self._silence_s = link, printer, silence_s
        self._loop, self._relay, self._numbers = asyncio.get_running_loop(), Relay(), itertools.count(1)
        self._sessions: dict[int, RemoteSession] = {}
        self._is_lost = asyncio.Event()
        self.loss = ""  # why the node is given up

    async def run(self) -> None:
        """Pass frames both ways until the host has stopped or is lost. Then every session's stream ends."""
        tasks = [asyncio.create_task(work) for work in (self._push(), self._pull(), self._is_lost.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._lose("it has stopped taking rollouts")
            await cancel(tasks)
            await self._relay.close()

    def open(self) -> Session:
        if self.loss:
            raise OSError(self.loss)
        ours, relayed = socket.socketpair()
        session = RemoteSession(ours, self, next(self._numbers))
        self._loop.call_soon_threadsafe(self._begin, session, relayed)
        return session

    def close(self) -> None:
        """Do nothing, since the owner of the link ends the host."""

    async def is_lost_by_now(self) -> bool:
        """Wait until the node answers or is given up, and return whether it is given up."""
        with suppress(OSError):
            await self._from_any_loop(self._call("push", []))
        return bool(self.loss)

    async def listen(self, session: int) -> int:
        port: int = await self._from_any_loop(self._call("listen", session))
        return port

    async def _from_any_loop(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self.loss:  # the runner's own loop may have ended
            work.close()
            raise OSError(self.loss)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Call the host, or give the node up and raise `OSError`."""
        answer, waited_s = asyncio.create_task(self._link.call(method, *arguments)), 0.0
        try:
            while not (await asyncio.wait([answer], timeout=TICK_S))[0]:
                waited_s += TICK_S  # not the clock, which also runs while this process is suspended
                if self.loss or waited_s >= self._silence_s:
                    raise OSError(f"it has not answered for {self._silence_s:g} s")
            return answer.result()
        except OSError as error:
            self._lose(str(error))
            raise
        finally:
            await cancel([answer])

    def _lose(self, reason: str) -> None:
        self.loss = self.loss or reason
        self._is_lost.set()

    async def _push(self) -> None:
        while True:
            await self._call("push", await self._relay.take(None))

    async def _pull(self) -> None:
        # A node that answers again after it was given up may bring results that its silence has spoilt.
        while (frames := await self._call("pull")) is not None and not self.loss:
            self._relay.deliver(frames, self._receive)

    def _receive(self, frame: Frame) -> None:
        if frame.kind == "connect":
            self._relay.begin(frame.stream, self._tunnel(frame.stream, self._sessions.get(int(frame.data))))
        elif frame.data:
            with suppress(OSError):  # a full disk is no fault of the node's
                self._printer(frame.data)

    def _begin(self, session: RemoteSession, relayed: socket.socket) -> None:
        def ending() -> Ending:
            del self._sessions[session.number]
            relayed.close()
            return session.ending

        async def carry() -> None:
            await self._relay.carry(session.number, relayed)

        if self.loss:
            return relayed.close()
        self._sessions[session.number] = session
        self._relay.post(Frame("open", session.number))
        self._relay.begin(session.number, carry(), ending)

    async def _tunnel(self, number: int, session: RemoteSession | None) -> None:
        if not (session and session.server):
            return
        family = socket.AF_INET6 if ":" in session.server[0] else socket.AF_INET
        with suppress(OSError), socket.socket(family) as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.sock_connect(connection, session.server)
            await self._relay.carry(number, connection)
