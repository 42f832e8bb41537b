"""Ports for servers that cannot be handed a bound socket."""

import socket


def free_port(host: str = "127.0.0.1") -> int:
    """A port that is free now. Another process may still take it first, so the caller retries its start."""
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
