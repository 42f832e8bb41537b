"""The guard is the parent of a `ManagedProcess`. It uses the standard library alone, so it starts at once.

Its standard input is a socket to the owner, with one JSON value a line. It reads the command, and answers with the
child's id and later with its exit status. When the owner's end closes, it kills all of its descendants.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from select import select
from typing import Any

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # only the owner ends it
    _become_a_grandchild()
    owner, prctl = socket.socket(fileno=0), ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become its children, whatever their session
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    request = json.loads(owner.makefile("rb").readline())
    try:
        child = subprocess.Popen(
            **request,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
        )
    except OSError as error:
        return _tell(owner, [error.errno, error.strerror, error.filename])
    for descriptor in {1, 2, *request["pass_fds"]}:  # whoever reads them sees their end when the child ends
        os.close(descriptor)
    _tell(owner, child.pid)
    while owner not in select([owner, signals], [], [])[0]:
        signals.recv(4096)
        _reap(child, owner)
    if child.returncode is None:  # until it is reaped, no other group can have its id
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    while _reap(child, owner):
        for pid in _children():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _become_a_grandchild() -> None:
    """Go on in a fork, since a Ray worker kills its own children as it ends. The parent only waits for that fork."""
    if guard := os.fork():
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                os.close(int(name))
        os.waitpid(guard, 0)
        os._exit(0)


def _reap(child: "subprocess.Popen[bytes]", owner: socket.socket) -> bool:
    """Reap the children that have ended, and return whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
                _tell(owner, child.returncode)
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            after_the_name = stat.read().rpartition(b")")[2].split()
            if int(after_the_name[1]) == os.getpid():
                children.append(int(name))
    return children


def _tell(owner: socket.socket, value: Any) -> None:
    with suppress(OSError):
        owner.sendall(json.dumps(value).encode() + b"\n")


if __name__ == "__main__":
    main()
