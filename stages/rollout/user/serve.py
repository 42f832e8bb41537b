"""Imports the user's code once, and forks a child for each connection that the driver sends."""

import json
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from conf.errors import Refusal
from conf.redaction import Redactor
from conf.schema.rollout import RolloutConfig
from stages.rollout.user.loading import Loaded, load
from stages.rollout.user.program import Program
from stages.rollout.user.texts import bounded


def serve(control: socket.socket, settings: RolloutConfig, redactor: Redactor, for_the_policy: Redactor) -> None:
    redactor.scrub_output()
    loaded: Loaded | Refusal
    try:
        loaded = load(settings)
    except Refusal as refusal:
        loaded = refusal
    except BaseException as error:
        loaded = Refusal(f"The code of `rollout` failed as it was imported: {type(error).__name__}: {error}")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the children
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _serve_one(connection, loaded, settings, redactor, for_the_policy)


def _serve_one(
    connection: socket.socket,
    loaded: Loaded | Refusal,
    settings: RolloutConfig,
    redactor: Redactor,
    for_the_policy: Redactor,
) -> NoReturn:
    pid = os.getpid()
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.set_inheritable(False)
        program = None if isinstance(loaded, Refusal) else Program(loaded, settings, redactor, for_the_policy)
        for line in connection.makefile("rb"):
            method, arguments = json.loads(line)
            if program:
                reply = _answer(program, method, arguments, settings, redactor)
            else:
                reply = _failure(redactor.scrub(str(loaded)), "")
            if os.getpid() != pid:  # the user's code has forked, and its child has returned
                os._exit(0)
            connection.sendall(json.dumps(reply).encode() + b"\n")
    finally:
        with suppress(ChildProcessError, psutil.Error):
            os.waitpid(-1, os.WNOHANG)  # it raises if there is no child, which saves the search
            for descendant in psutil.Process().children(recursive=True):  # it may have left the group
                with suppress(psutil.Error):
                    descendant.kill()
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        os._exit(1)


def _answer(
    program: Program, method: str, arguments: list[Any], settings: RolloutConfig, redactor: Redactor
) -> dict[str, Any]:
    try:
        return {"value": getattr(program, method)(*arguments)}
    except Refusal as refusal:
        message = redactor.scrub(str(refusal))
        return _failure(message, message)
    except BaseException as error:  # a tool may call `exit`
        trace, summary = redactor.scrub([traceback.format_exc(), str(error)])  # before a cut can part a secret
        print(trace, file=sys.stderr)
        return _failure(trace[-8000:], bounded(summary or type(error).__name__, settings.max_result_chars))


def _failure(error: str, summary: str) -> dict[str, Any]:
    return {"error": error, "summary": summary}


if __name__ == "__main__":
    rollout = RolloutConfig(**json.loads(os.environ.pop("ROTA_ROLLOUT")))
    serve(socket.socket(fileno=int(sys.argv[1])), rollout, *map(Redactor, json.loads(os.environ.pop("ROTA_REDACT"))))
