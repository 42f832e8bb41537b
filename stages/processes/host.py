"""A `Host` runs a job's fork server on another node than its owner's. `remote.py` is the owner's end."""

import asyncio
import itertools
import os
import resource
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

from stages.processes.local import ForkingRunner
from stages.processes.relay import Frame, Relay, cancel
from stages.processes.session import Job

HEARTBEAT_S = 0.5  # `pull` answers this often, so that silence means trouble


class Surroundings(NamedTuple):
    """`Surroundings` is what a job's processes would have inherited on the owner's node."""

    variables: dict[str, str]
    folder: str  # the working directory, which is used where the node has it
    import_path: str  # a further folder of modules


class Host:
    """A `Host` opens no port but on loopback, where a session asks for one to reach a server of the owner's."""

    def __init__(self) -> None:
        self._relay, self._has_stopped = Relay(), False
        self._numbers = itertools.count(-1, -1)  # the owner numbers its streams upwards
        self._listeners: dict[int, list[asyncio.Task[None]]] = {}  # by session

    async def start(self, job: Job, surroundings: Surroundings, timeout_s: float) -> None:
        os.environ.update(surroundings.variables)
        with suppress(OSError):
            os.chdir(surroundings.folder)
        sys.path.append(surroundings.import_path)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # an agent's session takes three
        loop = asyncio.get_running_loop()

        def pass_on(printed: bytes) -> None:
            asyncio.run_coroutine_threadsafe(self._relay.send(Frame("print", data=printed)), loop).result()

        self._runner = ForkingRunner(job, pass_on, timeout_s)
        self._fork_server = self._runner.fork_server

    async def push(self, frames: list[Frame]) -> None:
        """Take the owner's frames. With none, this only shows that the node works."""
        if self._fork_server.has_ended and not self._has_stopped:
            raise OSError(f"the process that forks its rollouts ended with status {self._fork_server.exit_status()}")
        self._relay.deliver(frames, lambda frame: self._relay.begin(frame.stream, self._serve(frame.stream)))

    async def pull(self) -> list[Frame] | None:
        """Return the frames for the owner, or None once the host has stopped and has no more."""
        was_stopped = self._has_stopped
        frames = await self._relay.take(0 if was_stopped else HEARTBEAT_S)
        return None if was_stopped and not frames else frames

    async def listen(self, session: int) -> int:
        """Return a port on loopback whose connections go to the owner, for as long as the session lasts."""
        if session not in self._listeners:
            return 0  # its process has just ended, which its next call finds
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        accepting = asyncio.create_task(self._accept(listener, session))
        accepting.add_done_callback(lambda _: listener.close())
        self._listeners[session].append(accepting)
        return int(listener.getsockname()[1])

    async def stop(self) -> None:
        await self._relay.close()
        await asyncio.to_thread(self._runner.close)
        self._has_stopped = True
        self._relay.post(Frame("print"))  # it ends the `pull` that waits

    async def _serve(self, number: int) -> None:
        session, is_idle = await asyncio.to_thread(self._runner.open), False
        self._listeners[number] = []
        try:
            with suppress(EOFError, OSError):
                is_idle = await self._relay.carry(number, await session.stream())
        finally:
            session.close(gently=is_idle)
            await cancel(self._listeners.pop(number))

    async def _accept(self, listener: socket.socket, session: int) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            number = next(self._numbers)
            self._relay.post(Frame("connect", number, str(session).encode()))
            self._relay.begin(number, self._tunnel(number, connection))

    async def _tunnel(self, number: int, connection: socket.socket) -> None:
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._relay.carry(number, connection)
