"""What a program in a sandbox can reach, what it may use, and what is left of it. All targets are the tests' own."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox import SandboxAway, open_sandbox
from stages.sandbox.backends import probe
from stages.sandbox.mounts import own_python
from stages.sandbox.terminal import Terminal

ROOT = Path(__file__).parents[2]
LONG_S = 60


def bash(settings, script, timeout_s=LONG_S):
    with open_sandbox(settings) as sandbox:
        return sandbox.run(["bash", "-c", script], b"", timeout_s)


def python(settings, code, timeout_s=LONG_S):
    with open_sandbox(settings) as sandbox:
        return sandbox.run([sandbox.python, "-c", code], b"", timeout_s)


def marked(mark):
    return [one for one in psutil.process_iter(["cmdline"]) if (one.info["cmdline"] or [""])[0] == mark]


def eventually(condition):
    for attempt in Retrying(stop=stop_after_delay(LONG_S), wait=wait_fixed(0.05), reraise=True):
        with attempt:
            assert condition()


def test_a_program_has_none_of_the_users_files_or_variables(confined, tmp_path, monkeypatch):
    monkeypatch.setenv("USERS_TOKEN", "hunter2")
    (tmp_path / "answers").write_text("42")
    script = f"env; cat /proc/*/environ {tmp_path}/answers {ROOT}/README.md; echo end"
    printed = bash(replace(confined, env={"GIVEN": "a b"}), script).stdout
    assert printed.endswith(b"end\n")
    assert b"GIVEN=a b" in printed
    assert not any(text in printed for text in (b"hunter2", b"42end", b"Rota"))


def test_a_folder_that_is_given_can_be_read_and_not_changed(confined, tmp_path):
    (tmp_path / "given").mkdir(0o777)
    (tmp_path / "given/file").write_text("old\n")
    (tmp_path / "given/file").chmod(0o666)
    result = bash(replace(confined, read_only=[f"{tmp_path}/given"]), f"cd {tmp_path}/given; cat file; echo new > file")
    assert (result.stdout, result.succeeded, (tmp_path / "given/file").read_text()) == (b"old\n", False, "old\n")


@pytest.mark.parametrize("network", [False, True])
def test_a_listener_on_the_machine_is_reached_only_on_request(confined, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}, 30)"
        assert python(replace(confined, network=network), code).succeeded == network


def test_the_default_python_has_no_packages_and_a_named_one_has_its_own():
    listing = f"import os; print([os.listdir(folder) for folder in {own_python().hidden}]); import psutil"
    result = python(SandboxConfig(), listing)
    assert (result.stdout.strip(b"[], \n"), b"No module named 'psutil'" in result.stderr) == (b"", True)
    assert python(SandboxConfig(python=sys.executable), "import psutil").succeeded


def test_a_program_cannot_end_its_keeper_or_hold_memory_that_is_not_counted():
    with open_sandbox(SandboxConfig()) as sandbox:
        sandbox.run(["bash", "-c", "kill -KILL 1; kill -INT 1; kill -STOP 1; kill -KILL -1"], b"", LONG_S)
        assert sandbox.run(["true"], b"", LONG_S).succeeded
        for code in ("os.memfd_create('x')", "open('/proc/1/mem', 'rb')", "resource.prlimit(1, 7, (1, 1))"):
            assert not sandbox.run([sandbox.python, "-c", f"import os, resource; {code}"], b"", LONG_S).succeeded
        assert b"not implemented" in sandbox.run(["unshare", "--user", "true"], b"", LONG_S).stderr


HOG = "import time; held = b'x' * (90 << 20); time.sleep(600)"
FLOODS = {
    "one process's memory": ("python3 -c 'held = b\"x\" * (300 << 20)'", {""}),
    "many processes' memory": (f'for i in 1 2 3; do python3 -c "{HOG}" & done; wait -n', {"memory", ""}),
    "processes": ("for i in $(seq 200); do sleep 600 & done; echo started", {"processes", "", "time"}),
    "a large file": ("head -c 300M /dev/zero > /tmp/large", {"", "disk"}),
    "output": ("yes", {"output"}),
    "errors": ("yes >&2", {"output"}),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_stopped(confined, flood):
    script, limits = FLOODS[flood]
    result = bash(replace(confined, memory_mb=200, processes=32, output_mb=1), script)
    assert (result.succeeded, result.limit in limits) == (False, True)
    assert len(result.stdout) + len(result.stderr) < 2**21


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        (":() { : | : & }; :; sleep 600", "processes"),
        ("python -c 'import itertools\nfor name in itertools.count(): open(str(name), \"w\")'", "disk"),
        (f'for i in 1 2 3; do python -c "{HOG}" & done; wait', "memory"),
    ],
)
def test_a_sandbox_works_again_after_a_flood(script, limit):
    with open_sandbox(SandboxConfig(memory_mb=200, disk_mb=8)) as sandbox:
        assert sandbox.run(["bash", "-c", script], b"", LONG_S).limit == limit
        assert sandbox.run(["echo", "well"], b"", LONG_S).stdout == b"well\n"


def test_a_program_that_never_ends_is_stopped_with_what_it_has_printed(confined):
    result = bash(confined, "echo begun; trap '' TERM; sleep 600", timeout_s=1)
    assert (result.stdout, result.limit) == (b"begun\n", "time")


def test_nothing_outlives_a_sandbox(confined):
    mark = f"mark-{uuid.uuid4()}"
    with open_sandbox(confined) as sandbox:
        script = f"touch /tmp/{mark}; setsid bash -c 'exec -a {mark} sleep 600' > /dev/null 2>&1 &"
        sandbox.run(["bash", "-c", script], b"", LONG_S)
        eventually(lambda: marked(mark))
    assert not marked(mark)
    assert not os.path.exists(f"/tmp/{mark}")
    assert not bash(confined, f"ls /tmp/{mark}").succeeded


def test_nothing_outlives_an_owner_that_is_killed(confined):
    mark = f"mark-{uuid.uuid4()}"
    code = (
        "from conf.schema.sandbox import SandboxConfig; from stages.sandbox import open_sandbox\n"
        f"open_sandbox({confined!r}).run(['setsid', '-w', 'bash', '-c', 'exec -a {mark} sleep 600'], b'', 600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as owner:
        try:
            eventually(lambda: marked(mark))
        finally:
            owner.send_signal(signal.SIGKILL)
    eventually(lambda: not marked(mark))


def test_sandboxes_leave_no_descriptor_or_child_behind():
    process = psutil.Process()
    before = process.num_fds(), set(process.children())
    for script in ("true", "sleep 600 &", "yes"):
        bash(SandboxConfig(output_mb=1), script)
    eventually(lambda: process.num_fds() <= before[0] and set(process.children()) <= before[1])


def test_a_sandbox_that_dies_is_an_outage_and_no_result():
    before = set(psutil.Process().children())
    with open_sandbox(SandboxConfig()) as sandbox:
        (bwrap,) = set(psutil.Process().children()) - before
        dialogue = sandbox.talk(["cat"])
        assert dialogue.ask(b"hello", LONG_S) == b"hello"
        bwrap.children()[0].kill()
        bwrap.wait()
        with pytest.raises(SandboxAway):
            dialogue.ask(b"hello", LONG_S)
        with pytest.raises(SandboxAway):
            sandbox.run(["true"], b"", LONG_S)


def test_a_process_that_is_out_of_descriptors_gives_no_result(monkeypatch):
    def no_pipe():
        raise OSError(24, "Too many open files")

    with open_sandbox(SandboxConfig()) as sandbox:
        monkeypatch.setattr("stages.sandbox.supervised.pipe", no_pipe)
        with pytest.raises(SandboxAway, match="Too many open files"):
            sandbox.run(["true"], b"", LONG_S)


def test_a_program_that_locks_its_own_disk_causes_no_outage():
    with open_sandbox(SandboxConfig()) as sandbox:
        sandbox.run(["bash", "-c", "sleep 0.2 & chmod 0 / /dev/shm /workspace; wait"], b"", LONG_S)
        assert sandbox.run(["true"], b"", LONG_S).status in (0, 127)


def test_a_missing_or_broken_bubblewrap_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="apt-get install bubblewrap"):
        probe(SandboxConfig())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(Refusal, match=r"(?s)No permissions to create.*user namespaces"):
        probe(SandboxConfig())


@pytest.fixture
def terminal(confined):
    made = Terminal(confined)
    yield made
    made.close()


def test_the_shell_keeps_its_folder_variables_functions_and_jobs(terminal):
    first = "mkdir -p /tmp/a && cd /tmp/a; plain='x y'; export OUT=2; list=(1 2); twice() { echo $1$1; }; sleep 600 &"
    assert terminal.shell(first) == ""
    assert terminal.shell("echo oops >&2; set -e; cat; exit 3") == "oops\n[exit status 3]"
    second = "pwd; echo \"$plain\" ${list[1]}; sh -c 'echo $OUT $plain'; twice z; grep -lx sleep /proc/*/comm | wc -l"
    assert terminal.shell(second).split("\n") == ["/tmp/a", "x y 2", "2", "zz", "1"]


def test_python_keeps_its_variables_and_shares_files_with_the_shell(terminal):
    assert terminal.python("x = 6\nopen('/tmp/note', 'w').write('é')\nprint('a')\nx * 7") == "a\n42"
    error = terminal.python("1 / 0")
    assert error.endswith("ZeroDivisionError: division by zero")
    assert error.count("File") == 1  # no frame of Rota's
    terminal.shell("echo 'raise SystemExit' > token.py; echo 'y = 1' > mine.py")
    assert (terminal.python("import sys; sys.stdout.close()"), terminal.python("import mine; mine.y")) == ("", "1")
    assert "SyntaxError" in terminal.python("def")
    assert terminal.python("import os; os.system('cat /tmp/note'); exit()") == "é"
    assert (terminal.shell("cat /tmp/note"), terminal.python("x")) == ("é", "6")


def test_python_is_interrupted_at_the_limit_and_says_when_its_variables_are_lost(terminal):
    terminal.python("x = 6")
    roomy, short = terminal.settings, replace(terminal.settings, timeout_s=1)

    def briefly(code):
        terminal.settings = short
        result, terminal.settings = terminal.python(code), roomy
        return result

    assert briefly("import time; time.sleep(600)").endswith("[stopped at the limit of time]")
    assert terminal.python("x") == "6"
    assert terminal.python("import os; os._exit(0)") == "[Python has ended, and its variables are lost.]"
    assert "NameError" in terminal.python("x = x")
    terminal.python("import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)")
    briefly("time.sleep(600)")
    assert terminal.python("1 + 1") == "[Python was started anew, and its variables are lost.]\n2"
