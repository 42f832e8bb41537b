"""A `PipeRelay` carries TCP connections over one pair of pipes. This program is the end that listens in the sandbox.

A frame has a connection's number and the size of what follows. A frame of no bytes ends that connection.
"""

from __future__ import annotations

import itertools
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

HEADER = struct.Struct("!IH")
LARGEST_FRAME = 2**16 - 1
MOST_CONNECTIONS = 256


class PipeRelay:
    def __init__(self, reading: BinaryIO, writing: BinaryIO) -> None:
        self._reading, self._writing, self._lock = reading, writing, threading.Lock()
        self._connections: dict[int, socket.socket] = {}

    def carry(self, number: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[number] = connection
        threading.Thread(target=self._send_all_of, args=(number, connection), daemon=True).start()

    def serve(self, connect: Callable[[], socket.socket] | None = None) -> None:
        """Deliver frames until the pipe ends. With `connect`, a frame with a new number opens a connection."""
        seen: set[int] = set()
        with suppress(OSError, ValueError, struct.error):
            while len(self._connections) <= MOST_CONNECTIONS:
                number, size = HEADER.unpack(self._reading.read(HEADER.size))
                data = self._reading.read(size)
                if connect and data and number not in seen:
                    seen.add(number)
                    self.carry(number, connect())
                self._deliver(number, data)
        for number in list(self._connections):
            self._deliver(number, b"")

    def _deliver(self, number: int, data: bytes) -> None:
        with suppress(KeyError, OSError):  # that connection has ended
            if data:
                self._connections[number].sendall(data)
            else:
                self._connections[number].shutdown(socket.SHUT_RDWR)

    def _send_all_of(self, number: int, connection: socket.socket) -> None:
        data = b"begin"
        with connection, suppress(OSError, ValueError):
            while data:
                data = b""
                with suppress(OSError):
                    data = connection.recv(LARGEST_FRAME)
                with self._lock:
                    self._writing.write(HEADER.pack(number, len(data)) + data)
                    self._writing.flush()
        del self._connections[number]


def _accept(listener: socket.socket, relay: PipeRelay) -> None:
    for number in itertools.count():
        relay.carry(number, listener.accept()[0])


if __name__ == "__main__":
    server, inner = socket.create_server(("127.0.0.1", 0)), PipeRelay(sys.stdin.buffer, sys.stdout.buffer)
    print(server.getsockname()[1], flush=True)
    threading.Thread(target=_accept, args=(server, inner), daemon=True).start()
    inner.serve()
