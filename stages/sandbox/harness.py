"""This module runs an agent's own command inside a sandbox, from which it reaches the policy and nothing else."""

import math
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Thread
from urllib.parse import urlsplit

from stages.sandbox.base import SandboxAway
from stages.sandbox.inside import source_of
from stages.sandbox.inside.relay import PipeRelay
from stages.sandbox.piped import PipedSandbox
from stages.sandbox.terminal import Terminal

LOGGED_BYTES = 4000


class HarnessFailed(Exception):
    """The command of `rollout.harness` has ended with an error, or was stopped at a limit."""


def run_harness(terminal: Terminal, command: str, prompt: str, base_url: str, api_key: str) -> None:
    """Run `command` in bash, with the shell variable `PROMPT`, and the variables that API clients read."""
    sandbox, endpoint = terminal.sandbox, urlsplit(base_url)
    assert isinstance(sandbox, PipedSandbox)
    with _relay(sandbox, (str(endpoint.hostname), endpoint.port or 80)) as port:
        root = f"http://127.0.0.1:{port}"
        exported = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), root + endpoint.path)
        exported |= {"ANTHROPIC_BASE_URL": root, "OPENAI_API_KEY": api_key, "ANTHROPIC_API_KEY": api_key}
        lines = [f"export {name}={shlex.quote(value)}" for name, value in exported.items()]
        # The script comes on stdin, since a command line is public, and is limited in length.
        script = "\n".join([*lines, f"PROMPT={shlex.quote(prompt)}", command]).encode(errors="replace")
        result = terminal.run(["bash", "-c", 'eval "$(cat)" </dev/null'], script, math.inf)
    print((result.stdout + result.stderr)[-LOGGED_BYTES:].decode(errors="replace"), file=sys.stderr)
    if not result.succeeded:
        raise HarnessFailed(f"rollout.harness has failed ({result.ending}): {result.last_words}")


@contextmanager
def _relay(sandbox: PipedSandbox, endpoint: tuple[str, int]) -> Iterator[int]:
    """Yield a port on the sandbox's loopback, whose connections go to `endpoint`."""
    process = sandbox.start([sandbox.python, "-I", "-c", source_of("relay.py")])
    reading, writing = open(process.stdout, "rb"), open(process.stdin, "wb")  # noqa: SIM115

    def serve() -> None:
        with suppress(OSError), reading, writing:
            PipeRelay(reading, writing).serve(partial(socket.create_connection, endpoint))

    try:
        port = reading.readline(16).strip()
        Thread(target=serve, name="relay", daemon=True).start()
        if not port.isdigit():
            cause = os.read(process.stderr, LOGGED_BYTES).decode(errors="replace")
            raise RuntimeError(f"rollout.harness needs Python 3.9 or later in the sandbox, for its relay. {cause}")
        yield int(port)
    finally:
        os.close(process.stderr)
        with suppress(SandboxAway):
            process.kill()
            process.wait()
