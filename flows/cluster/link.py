"""This module holds the connection to Ray, and gives every call through it a deadline.

When a raylet or the GCS is frozen, Ray's calls block for ever in C++, where no signal handler runs. So each call has a
thread of its own, which its caller can abandon. After a deadline has passed, all calls fail at once.
"""

import atexit
import ctypes
import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from flows.process.errors import ClusterLost
from flows.process.threads import in_thread
from stages.processes.remote import Node

POLL_S = 0.1
HEARTBEAT_S = 3
TIDY_S = 3
DISCONNECT_S = 5
EXIT_S = 10
T = TypeVar("T")


class _Link:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.failure: str | None = None
        self.in_flight: set[Future[Any]] = set()
        self.tidying: Future[Any] | None = None

    def start(self, call: Callable[..., T], *args: Any, **options: Any) -> Future[T]:
        self.require()
        answer = in_thread("ray call", partial(call, *args, **options))
        self.in_flight.add(answer)
        answer.add_done_callback(self.in_flight.discard)
        return answer

    def ask(self, call: Callable[..., T], *args: Any, **options: Any) -> T:
        answer, waited_s = self.start(call, *args, **options), 0.0
        while not wait([answer], POLL_S).done:
            waited_s += POLL_S  # not the clock, which also runs while this process is suspended
            if waited_s > self.timeout_s and not self.failure:
                self.failure = (
                    f"Ray has not answered for {self.timeout_s:g} s (cluster.answer_timeout_s). "
                    "Its head (the GCS) or this node's raylet is frozen, gone or cut off."
                )
            self.require()
        return answer.result()

    def require(self) -> None:
        if self.failure:
            raise ClusterLost(self.failure)


_link: _Link | None = None  # Ray has one connection in a process, too
_disconnection: Future[None] | None = None


@contextmanager
def connected(address: str, timeout_s: float, **options: Any) -> Iterator[None]:
    global _link, _disconnection
    import ray

    if _disconnection and not wait([_disconnection], timeout_s).done:
        raise ClusterLost("This process is still caught in a Ray cluster that froze. Start the run in a new one.")
    link = _link = _Link(timeout_s)
    try:
        # Off the main thread, Ray also leaves Python's handler of SIGTERM alone.
        link.ask(ray.init, address, logging_level=logging.ERROR, log_to_driver=False, **options)
        _take_sigterm_back()
        threading.Thread(target=_heartbeat, args=[link, ray.get_runtime_context().get_node_id()], daemon=True).start()
        yield
    finally:
        _link, link.failure = None, "The run has left its Ray cluster."
        _disconnection = in_thread("ray disconnect", partial(_disconnect, link))
        if not wait([_disconnection], DISCONNECT_S).done:
            atexit.unregister(ray.shutdown)
            atexit.register(_limit_the_exit)
        _take_sigterm_back()


def _take_sigterm_back() -> None:
    """Install Python's handler again. Ray's C++ puts its own over it as it connects, and removes both as it leaves."""
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def ask(call: Callable[..., T], *args: Any, **options: Any) -> T:
    """Make one of Ray's calls, or raise `ClusterLost`."""
    if not _link:  # Ray would start a cluster for it
        raise ClusterLost("The run has left its Ray cluster.")
    return _link.ask(call, *args, **options)


def send(method: Any, *args: Any) -> Future[Any]:
    """Start a task or an actor's method. Even that can block: a large argument goes into the raylet's store."""
    return ask(lambda: method.remote(*args).future())


def tidy(call: Callable[..., Any], *args: Any) -> None:
    """Make a call that only frees something, as the end of this process would too. Do not wait for a slow one."""
    if _link and not _link.failure:
        answer = _link.start(call, *args)
        if _link.tidying is None or _link.tidying.done():
            _link.tidying = answer
            wait([answer], TIDY_S)


def results(answers: list[Future[Any]], timeout_s: float) -> list[Any]:
    """Return the results, or raise `TimeoutError`. This replaces `ray.get`, which swallows signals."""
    deadline = time.monotonic() + timeout_s
    while wait(answers, POLL_S).not_done:
        require_link()
        if time.monotonic() > deadline:
            raise TimeoutError(f"There was no answer in {timeout_s:g} s.")
    return [answer.result() for answer in answers]


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ask(ray.nodes) if node["Alive"]]


def machines(nodes: list[dict[str, Any]] | None = None) -> list[Node]:
    """Describe `nodes`, which by default are the living ones."""
    import ray

    own, found = ask(lambda: ray.get_runtime_context().get_node_id()), []
    for node in nodes or live_nodes():
        amounts, key = node["Resources"], "" if node["NodeID"] == own else node["NodeID"]
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        memory = amounts.get("memory", 0) + amounts.get("object_store_memory", 0)
        found.append(Node(key, name, int(amounts.get("CPU", 0)), memory, frozenset(amounts)))
    return found


def require_link() -> None:
    if _link:
        _link.require()


def is_stuck() -> bool:
    """Return whether Ray has not yet let go of the last cluster."""
    return _disconnection is not None and not _disconnection.done()


def once_disconnected(action: Callable[[], None]) -> None:
    if _disconnection:
        _disconnection.add_done_callback(lambda _: action())
    else:
        action()


def _heartbeat(link: _Link, own_node: str) -> None:
    """Notice a lost node while the driver only waits for its workers."""
    import ray

    while not link.failure:
        time.sleep(HEARTBEAT_S)
        with suppress(Exception):  # silence is recorded in the link, and other errors reach the run's own calls
            if not any(node["Alive"] and node["NodeID"] == own_node for node in link.ask(ray.nodes)):
                link.failure = "Ray has lost the node that the driver is on: its raylet is frozen or gone."


def _disconnect(link: _Link) -> None:
    import ray

    wait(list(link.in_flight))  # one that returned after the shutdown would crash the process
    ray.shutdown()


def _limit_the_exit() -> None:
    """Make C's `exit` skip Ray's destructors, which crash beside a stuck call, and keep the exit status."""
    if is_stuck():
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        faulthandler.dump_traceback_later(EXIT_S, exit=True, file=os.open(os.devnull, os.O_WRONLY))
