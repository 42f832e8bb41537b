"""A `Relay` carries many byte streams between two machines as frames, which its owner passes on in their order."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from stages.processes.session import READ_BYTES

MOST_UNSENT_BYTES = 4 * 2**20
MOST_UNREAD_FRAMES = 2048  # of one stream. The longest reply has fewer
Ending = Literal["end", "kill"]  # `end` comes after the stream's data, and `kill` overtakes it


class Frame(NamedTuple):
    kind: Literal["open", "connect", "data", "print"] | Ending
    stream: int = 0
    data: bytes = b""


class Relay:
    """A `Relay` is one of the two ends. All its methods are called in one event loop."""

    def __init__(self) -> None:
        self._unsent: list[Frame] = []
        self._unsent_bytes = 0
        self._has_frames, self._was_emptied = asyncio.Event(), asyncio.Event()
        self._unread: dict[int, asyncio.Queue[Frame]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def post(self, frame: Frame) -> None:
        self._unsent.append(frame)
        self._unsent_bytes += len(frame.data)
        self._has_frames.set()

    async def send(self, frame: Frame) -> None:
        """Post a frame once there is room for it, so that a fast writer waits for the network."""
        while self._unsent_bytes >= MOST_UNSENT_BYTES:
            self._was_emptied.clear()
            await self._was_emptied.wait()
        self.post(frame)

    async def take(self, wait_s: float | None) -> list[Frame]:
        """Return the frames for the other end, or none after `wait_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await self._has_frames.wait()
        frames, self._unsent, self._unsent_bytes = self._unsent, [], 0
        self._has_frames.clear()
        self._was_emptied.set()
        return frames

    def deliver(self, frames: Iterable[Frame], otherwise: Callable[[Frame], None]) -> None:
        """Hand each of the other end's frames to its stream, and those that begin one or have none to `otherwise`."""
        for frame in frames:
            if frame.kind in ("open", "connect", "print"):
                otherwise(frame)
            elif frame.stream in self._tasks:
                unread = self._unread[frame.stream]
                unread.put_nowait(frame)
                if frame.kind == "kill" or unread.qsize() > MOST_UNREAD_FRAMES:
                    self._tasks[frame.stream].cancel()

    def begin(self, number: int, work: Coroutine[Any, Any, None], ending: Callable[[], Ending] = lambda: "end") -> None:
        """Start the task that finds a stream's socket and calls `carry`. The other end is told when that task ends."""

        def forget(task: asyncio.Task[None]) -> None:
            del self._tasks[number], self._unread[number]
            self.post(Frame(ending(), number))

        self._unread[number] = asyncio.Queue()
        self._tasks[number] = asyncio.create_task(work)
        self._tasks[number].add_done_callback(forget)

    async def carry(self, number: int, stream: socket.socket) -> bool:
        """Copy bytes both ways until one side ends the stream. Return True if that was the other end of the relay."""
        loop, unread = asyncio.get_running_loop(), self._unread[number]
        stream.setblocking(False)

        async def outwards() -> None:
            with suppress(OSError):
                while data := await loop.sock_recv(stream, READ_BYTES):
                    await self.send(Frame("data", number, data))

        async def inwards() -> None:
            while (frame := await unread.get()).kind == "data":
                with suppress(OSError):  # what the socket still has to say is read first
                    await loop.sock_sendall(stream, frame.data)

        reading, writing = asyncio.create_task(outwards()), asyncio.create_task(inwards())
        try:
            done, _ = await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel([reading, writing])  # the loop must let go of the socket before it is closed
        return reading not in done

    async def close(self) -> None:
        await cancel(self._tasks.values())


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks and wait for their ends, also if the caller is cancelled meanwhile."""
    left, interruption = list(tasks), None
    for task in left:
        task.cancel()
    ended = asyncio.gather(*left, return_exceptions=True)
    while not ended.done():
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError as error:
            interruption = error
    if interruption:
        raise interruption
