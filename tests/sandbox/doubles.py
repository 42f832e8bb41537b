"""Stand-ins for the engines that a test machine lacks, written from their documentation. Bubblewrap confines them.

`python doubles.py NAME ...` takes the place of the command NAME, and rejects an option that the real one lacks.
"""

import argparse
import json
import os
import shutil
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from conf.schema.sandbox import SandboxConfig
from stages.sandbox import Result, Sandbox, SandboxAway
from stages.sandbox.bubblewrap import Bubblewrap
from stages.sandbox.mounts import mount_options

ROOT = Path(__file__).parents[2]


def install(folder, monkeypatch):
    """Put the doubles first on the path. Each call's arguments are added to `calls.jsonl` in `folder`."""
    folder.mkdir(exist_ok=True)
    for name in ("docker", "podman", "apptainer"):
        line = f'DOUBLES={folder} PYTHONPATH={ROOT} exec {sys.executable} -P {__file__} {name} "$@"'
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def parser(switches, valued):
    made = argparse.ArgumentParser(allow_abbrev=False)
    for name in switches.split():
        made.add_argument(f"--{name}", action="store_true")
    for name in valued.split():
        made.add_argument(f"--{name}", action="append", default=[])
    made.add_argument("rest", nargs=argparse.REMAINDER)
    return made


def pump(source, target):
    with suppress(OSError):
        while data := os.read(source, 2**16):
            os.write(target, data)
    os.close(target)


def docker_run(arguments):
    valued = "name memory memory-swap pids-limit ulimit security-opt log-driver network env-file entrypoint volume"
    given = parser("interactive rm", f"{valued} http-proxy").parse_args(arguments)
    if given.rest[0] == "missing":
        sys.exit("Unable to find image 'missing:latest' locally")
    variables = dict(line.split("=", 1) for line in Path(given.env_file[0]).read_text().splitlines())
    limits = {"memory_mb": int(given.memory[0][:-1]), "processes": int(given.pids_limit[0])}
    folders = [volume.split(":")[0] for volume in given.volume]
    settings = SandboxConfig(env=variables, network=given.network != ["none"], read_only=folders, **limits)

    def execute(connection):
        message, streams, _, _ = socket.recv_fds(connection, 2**17, 3)
        process = container.start(json.loads(message))
        pairs = (streams[0], process.stdin), (process.stdout, streams[1]), (process.stderr, streams[2])
        pumps = [threading.Thread(target=pump, args=pair, daemon=True) for pair in pairs]
        for thread in pumps:
            thread.start()
        with suppress(SandboxAway, OSError):
            status = process.wait()[0]
            for thread in pumps[1:]:
                thread.join(0.5)
            connection.send(b"%d" % (status if status >= 0 else 128 - status))

    def accept():
        while True:
            threading.Thread(target=execute, args=(listener.accept()[0],), daemon=True).start()

    with Bubblewrap(settings) as container, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(given.name[0])
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        os.write(1, container.run([*given.entrypoint, *given.rest[1:]], b"", 60).stdout)
        sys.stdin.read()
        os.unlink(given.name[0])
    os._exit(0)


def docker_exec(arguments):
    given = parser("interactive", "workdir").parse_args(arguments)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(given.rest[0])
        except OSError:
            sys.exit("Error response from daemon: No such container")
        socket.send_fds(connection, [json.dumps(given.rest[1:]).encode()], [0, 1, 2])
        sys.exit(int(connection.recv(8) or 137))


def apptainer_exec(arguments):
    switches = "containall no-init no-privs no-eval writable-tmpfs net"
    given = parser(switches, "no-mount pwd network bind").parse_args(arguments)
    settings = SandboxConfig(read_only=[bind.split(":")[0] for bind in given.bind])
    options = ["--unshare-all", "--as-pid-1", "--cap-drop", "ALL", *([] if given.net else ["--share-net"])]
    options += ["--chdir", given.pwd[0], *mount_options(settings)]
    os.execve(shutil.which("bwrap"), ["bwrap", *options, *given.rest[1:]], {"PATH": "/run/rota/bin:/usr/bin:/bin"})


@contextmanager
def fusion_server():
    """Yield a SandboxFusion server. While its list `faults` has any, it answers with the first of those."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            status, reply = server.faults.pop(0) if server.faults else (200, self.run_code(**request))
            self.send_response(status if self.path == "/run_code" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def run_code(self, code, language, stdin, run_timeout, memory_limit_MB):
            assert language == "python"
            with Bubblewrap(SandboxConfig(memory_mb=memory_limit_MB)) as sandbox:
                result = sandbox.run(["python", "-c", code], stdin.encode(), run_timeout)
            is_late = result.limit == "time"
            ran = {"status": "TimeLimitExceeded" if is_late else "Finished"}
            ran |= {"return_code": None if is_late else result.status}
            ran |= {"stdout": result.stdout.decode(), "stderr": result.stderr.decode()}
            return {"status": "Success" if result.succeeded else "Failed", "message": "", "run_result": ran}

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.requests, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


class Own(Sandbox):
    """A user's class with only `run` and `close`. It is away once for each time that the file `away` is made."""

    def __init__(self, settings, away=""):
        super().__init__(settings)
        self.away, self.inner = away, Bubblewrap(replace(settings, args={}))

    def run(self, command, stdin, timeout_s) -> Result:
        if self.away and stdin != b"6\n" and os.path.exists(self.away):
            os.unlink(self.away)
            raise SandboxAway("the provider has no capacity")
        return self.inner.run(command, stdin, timeout_s)

    def close(self):
        self.inner.close()


if __name__ == "__main__":
    os.chdir(os.environ["DOUBLES"])
    with open("calls.jsonl", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    match sys.argv[1:]:
        case ["apptainer", "--silent", "exec", *rest]:
            apptainer_exec(rest)
        case [_, "run", *rest]:
            docker_run(rest)
        case [_, "exec", *rest]:
            docker_exec(rest)
        case [_, "container", "inspect", *options, name] if os.path.exists(name):
            print(0 if "--size" in options else "true")
        case [_, "image", "inspect", image]:
            sys.exit(not os.path.exists(image.replace("/", "-")))
        case [_, "build", "--tag", image, _]:
            Path(image.replace("/", "-")).touch()
        case _:
            sys.exit("unknown command, or no such container")
