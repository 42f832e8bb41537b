"""This program runs one call of the tool `python`, in an interpreter that stays in the background between calls.

The call hands the interpreter its code and its own output. If the call is killed, the code is interrupted.
"""

from __future__ import annotations

import ast
import io
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType

ADDRESS, PID_FILE = "/tmp/.rota-python", "/tmp/.rota-python-pid"
GREETING_S = 2.0


def connect() -> socket.socket | None:
    """Return a connection to an interpreter that is free. One that is still busy with an earlier call is killed."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(GREETING_S)
    with suppress(OSError):
        connection.connect(ADDRESS)
        if connection.recv(1):
            connection.settimeout(None)
            return connection
    connection.close()
    with suppress(OSError, ValueError), open(PID_FILE) as file:
        print("[Python was started anew, and its variables are lost.]", flush=True)
        os.killpg(int(file.read()), signal.SIGKILL)
    return None


def start() -> socket.socket:
    with suppress(OSError):
        os.unlink(ADDRESS)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(ADDRESS)
    listener.listen()
    if os.fork() == 0:
        os.setsid()
        serve(listener)
    listener.close()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(ADDRESS)
    connection.recv(1)
    return connection


def serve(listener: socket.socket) -> None:
    with open(PID_FILE, "w") as file:
        file.write(str(os.getpid()))
    nothing, pid = os.open(os.devnull, os.O_RDWR), os.getpid()
    own = sys.modules["__main__"]  # noqa: F841  (or this module would be collected)
    module = sys.modules["__main__"] = ModuleType("__main__")
    os.dup2(nothing, 0)
    sys.path.append("")
    while os.getpid() == pid:  # the code may fork
        with suppress(OSError, IndexError, KeyboardInterrupt), listener.accept()[0] as connection:
            connection.send(b"+")
            source, output = socket.recv_fds(connection, 1, 2)[1]
            with open(source, errors="replace") as file:
                code = file.read()
            for standard in (1, 2):
                os.dup2(output, standard)
            os.close(output)
            sys.stdout = sys.stderr = io.TextIOWrapper(io.FileIO(1, "w", False), "utf-8", "replace", write_through=True)
            is_done = threading.Event()
            threading.Thread(target=interrupt_at_its_end, args=(connection, is_done), daemon=True).start()
            execute(code, vars(module))
            is_done.set()
            for standard in (1, 2):
                os.dup2(nothing, standard)
            connection.send(b"+" if os.getpid() == pid else b"")
    os._exit(0)


def interrupt_at_its_end(connection: socket.socket, is_done: threading.Event) -> None:
    with suppress(OSError):
        connection.recv(1)
    if not is_done.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def execute(code: str, names: dict[str, object]) -> None:
    """Run `code` as a notebook would, and so print the value of an expression at its end."""
    try:
        tree = ast.parse(code, "<python>")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<python>", "exec", dont_inherit=True), names)
        if last:
            exec(compile(ast.Interactive([last]), "<python>", "single", dont_inherit=True), names)
    except SystemExit as exit_:
        if exit_.code:
            print(f"SystemExit: {exit_.code}")
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, None if isinstance(error, SyntaxError) else frames)


if __name__ == "__main__":
    interpreter = connect() or start()
    socket.send_fds(interpreter, [b"+"], [0, 1])
    if not interpreter.recv(1):
        with suppress(OSError):
            os.unlink(PID_FILE)
        print("[Python has ended, and its variables are lost.]")
