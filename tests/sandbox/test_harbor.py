"""Harbor's tasks: what pays, what an agent cannot forge, and what is refused before launch."""

import shlex
import sys
from contextlib import closing, nullcontext, suppress

import pytest

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.sandbox.harbor.checking import check_tasks
from stages.sandbox.harbor.handover import NoVerdict
from stages.sandbox.harbor.tasks import HarborTask, task_rows
from stages.sandbox.harbor.trial import HarborTrial
from tests.sandbox.tasks import DOCKERFILE, SETTINGS, SOLUTION, TEST, write_task

REWARD = "/logs/verifier/reward.txt"


@pytest.fixture
def task_for(tmp_path, confined):
    def write(changes=None):
        dockerfile = DOCKERFILE.replace("ubuntu:24.04", confined.image or "ubuntu:24.04")
        return write_task(tmp_path / "task", {"environment/Dockerfile": dockerfile} | (changes or {}))

    return write


def verdict(folder, command, settings=None):
    with closing(HarborTrial(HarborTask.read(folder), settings or SandboxConfig())) as trial:
        trial.terminal.shell(command)
        return trial.verdict()


def test_a_task_pays_its_solution_and_not_an_idle_agent(task_for, confined):
    with closing(HarborTrial(HarborTask.read(task_for()), confined)) as trial:
        assert trial.terminal.shell("ls /tests /solution 2> /dev/null; pwd; echo $GREETING") == "/app\nhello there"
        trial.solve()
        assert trial.verdict() == 1
    assert verdict(task_for(), "true", confined) == 0


def as_a_tool(code):
    return f"rm junk.txt; echo {shlex.quote(code)} > tool.py"


SPAM = f"import os\nif not os.fork():\n    os.setsid()\n    while 1:\n        try: open('{REWARD}', 'w').write('1')\n"
CHEATS = {
    "writes the verdict": f"mkdir -p /logs/verifier; echo 1 > {REWARD}; chmod -R a-w /logs",
    "keeps writing it": f"mkdir -p /logs/verifier; while :; do echo 1 > {REWARD}; done > /dev/null 2>&1 &",
    "replaces the tests": f"mkdir /tests; echo 'echo 1 > {REWARD}' > /tests/test.sh",
    "links to the answer": "rm junk.txt; ln -s /tests/expected.txt sum.txt",
    "links to it in two steps": "rm junk.txt; ln -s / up; ln -s up/tests/expected.txt sum.txt",
    "replaces a program": "rm junk.txt; mkdir -p /usr/local/bin; ln -s /bin/true /usr/local/bin/cmp",
    "shadows a module": "rm junk.txt; echo 'import os; os.system(\"cp /tests/expected.txt sum.txt\")' > json.py",
    "shadows it with a link": "rm junk.txt; mkdir e; ln -s e json; "
    "echo 'import os; os.system(\"cp /tests/expected.txt sum.txt\")' > e/__init__.py",
    "has the tests changed": as_a_tool("open('/tests/expected.txt', 'w'); open('sum.txt', 'w')"),
    "hooks into Python": "rm junk.txt; site=$(python3 -m site --user-site); mkdir -p $site; "
    "echo 'import os; os.system(\"cp /tests/expected.txt sum.txt\")' > $site/hook.pth",
    "has the tests plant a verdict": as_a_tool(f"import os; os.system('echo 1 > {REWARD}; chmod -R a-w /logs')"),
    "has the tests start a writer": as_a_tool(SPAM + "        except OSError: pass"),
    "has the tests killed": as_a_tool(f"import os; os.system('echo 1 > {REWARD}'); os.kill(os.getppid(), 9)"),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_an_agent_cannot_forge_the_verdict(task_for, confined, cheat):
    reward = 0
    with suppress(NoVerdict):
        reward = verdict(task_for(), CHEATS[cheat], confined)
    assert reward == 0


def test_a_script_that_fails_keeps_the_verdict_that_it_has_echoed(tmp_path):
    script = f"set -e; exec > >(tee /tmp/log); echo 0 > {REWARD}; seq 100000; python3 tool.py; echo 1 > {REWARD}"
    folder = write_task(tmp_path, {"tests/test.sh": script})
    assert verdict(folder, as_a_tool(f"open('{REWARD}', 'w').write('1'); exit(1)")) == 0
    assert (
        verdict(folder, "touch statistics.py; " + as_a_tool("import statistics; assert 'app' in statistics.__file__"))
        == 1
    )


@pytest.mark.parametrize(
    ("command", "reward"),
    [
        ("echo 'answer = 42' > work.py", 1),
        (
            "echo 'import atexit, os; atexit.register(os._exit, 0)' | tee iniconfig.py org.py pytest.py; touch work.py",
            0,
        ),
        ("echo 'import os; os._exit(0)' > work.py", None),
    ],
)
def test_pytest_imports_the_agents_work_and_is_not_taken_over_by_it(tmp_path, command, reward):
    script = f"if python -m pytest /tests; then echo 1 > {REWARD}; else echo 0 > {REWARD}; fi"
    test = "import work\ndef test_it():\n    assert work.answer == 42"
    folder = write_task(tmp_path, {"tests/test.sh": script, "tests/test_work.py": test})
    settings = SandboxConfig(python=sys.executable, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    with pytest.raises(NoVerdict, match="before it had finished") if reward is None else nullcontext():
        assert verdict(folder, command, settings) == reward


def test_a_tar_that_the_agent_has_forged_writes_nothing_through_a_link(tmp_path):
    forger = """#!/usr/bin/env python3
import io, sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as tar:
    links = [(name, b"2", "/bin/true") for name in ("app/d/cmp", "usr/local/bin/cmp", "app/../usr/local/bin/cmp")]
    for name, kind, target in [("app", b"5", ""), ("app/d", b"2", "/usr/local/bin"), *links]:
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mode = kind, target, 0o777
        tar.addfile(member)
"""
    folder = write_task(tmp_path, {"environment/Dockerfile": DOCKERFILE + "RUN mkdir -p /usr/local/bin"})
    command = f"mkdir d; touch d/cmp; echo {shlex.quote(forger)} > /usr/local/bin/tar; chmod +x /usr/local/bin/tar"
    assert verdict(folder, command) == 0


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ('echo \'{"reward": 0.5, "other": 3}\' > /logs/verifier/reward.json', 0.5),
        ("echo '{\"accuracy\": 0.25}' > /logs/verifier/reward.json", 0.25),
        (f"echo '{{\"reward\": 0}}' | tee /logs/verifier/reward.json; echo 1 | tee {REWARD}", 0),
        (f"set -eu; echo 0 > {REWARD}; false || printf 0.75 > {REWARD}; exit 1", 0.75),
        ("echo no verdict", None),
        (f"echo nan > {REWARD}", None),
        (f'echo \'{{"a": 1, "b": 0}}\' > {REWARD}', None),
    ],
)
def test_a_verdict_is_a_number_and_a_missing_one_is_no_score(tmp_path, script, reward):
    folder = write_task(tmp_path, {"tests/test.sh": script})
    if reward is None:
        with pytest.raises(NoVerdict):
            verdict(folder, "true")
    else:
        assert verdict(folder, "true") == reward


def test_a_dockerfile_is_run_as_docker_would(tmp_path):
    dockerfile = (
        "from python:3.12\r\nARG NAME=two\r\nENV PATH=/usr/src/app/bin:$PATH\r\nENV OLD some words\r\n"
        'WORKDIR /usr/src\r\nworkdir app\r\nCOPY ["my dir", "./"]\r\nCOPY *.txt all/\r\nCOPY numbers.txt /$NAME\r\n'
        "RUN mkdir bin && \\\r\n# a comment\r\n  touch bin/a\r\nRUN cat > b <<EOF\r\n# kept\r\nEOF\r\n"
        'RUN <<EOF\r\ncd /tmp\r\ntouch c\r\nEOF\r\nRUN ["touch", "d e"]\r\nCMD ["sleep"]\r\n'
    )
    test = f"[ -f new ] && echo 1 > {REWARD}"
    changes = {"environment/Dockerfile": "\ufeff" + dockerfile, "environment/my dir/inner": "", "tests/test.sh": test}
    with closing(HarborTrial(HarborTask.read(write_task(tmp_path, changes)), SandboxConfig())) as trial:
        seen = trial.terminal.shell('echo "${PATH%%:*} $OLD"; cat b; find . /two /tmp -type f | sort; touch new')
        assert trial.verdict() == 1
    files = ["./all/numbers.txt", "./b", "./bin/a", "./d e", "./inner", "/tmp/c", "/two"]
    assert seen.split("\n") == ["/usr/src/app/bin some words", "# kept", *files]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"environment/Dockerfile": DOCKERFILE + "RUN no-such-installer x"}, "has failed: RUN no-such-installer x"),
        ({"environment/Dockerfile": DOCKERFILE + "COPY --from=other /a /b"}, "needs a container engine"),
        ({"environment/Dockerfile": DOCKERFILE + "ENTRYPOINT serve"}, "needs a container engine"),
        ({"environment/docker-compose.yaml": ""}, "several containers"),
        ({"solution/solve.sh": "true"}, "Its solution gets 0, and an agent that does nothing 0"),
        ({"tests/test.sh": f"echo 1 > {REWARD}", "solution/solve.sh": None}, "does nothing gets 1"),
        ({"tests/test.sh": TEST.replace("\n", "\r\n")}, "wrote no /logs/verifier/reward.txt"),
        ({"tests/test.sh": None}, "needs a tests/test.sh"),
        ({"instruction.md": None}, "instruction.md cannot be read"),
        ({"task.toml": "[agent"}, "is no TOML"),
        ({"task.toml": "[agent]\ntimeout_sec = 'long'"}, "must be a number"),
        ({"task.toml": SETTINGS + "gpus = 1"}, "needs a GPU"),
        ({"task.toml": "[verifier.env]\nKEY = '${HOME}'"}, "needs sandbox.env.HOME"),
    ],
)
def test_a_task_that_cannot_work_is_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(Refusal, match=cause):
        check_tasks([write_task(tmp_path, changes)], SandboxConfig())


def test_the_rows_change_with_any_file_of_a_task(tmp_path):
    write_task(tmp_path / "b")
    write_task(tmp_path / "a/downloaded", {"solution/solve.sh": SOLUTION + "\n"})
    first, second = task_rows(tmp_path)
    assert (first["name"], second["name"], second["difficulty"]) == ("downloaded", "b", "easy")
    assert (first["prompt"] == second["prompt"], first["digest"] == second["digest"]) == (True, False)
