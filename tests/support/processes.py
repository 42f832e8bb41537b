"""Commands and servers as a user starts them, each ended with its whole tree."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stages.processes.managed import ManagedProcess

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SGLANG_PYTHON = os.environ.get("ROTA_SGLANG_PYTHON") or str(ROOT / ".venv-sglang" / "bin" / "python")


def wait_for(condition, what, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return result


def running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


class Command:
    def __init__(self, arguments, log, env=None, cwd=ROOT):
        self.log = Path(log)
        with open(log, "w") as output:
            variables = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
            variables = {name: value for name, value in variables.items() if value is not None}
            self.process = ManagedProcess(
                list(map(str, arguments)), stdout=output, stderr=output, env=variables, cwd=cwd
            )
        self.seen = {psutil.Process(self.process.pid)}

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def descendants(self):
        """All that it was ever seen to have."""
        for process in running(self.seen):
            with suppress(psutil.NoSuchProcess):
                self.seen.update(process.children(recursive=True))
        return self.seen

    def until(self, condition, what):
        def check():
            self.descendants()
            ended = self.process.exit_status() is not None
            result = condition()
            assert result or not ended, f"it ended before {what}:\n{self.output}"
            return result

        return wait_for(check, what)

    def until_it_says(self, words):
        return self.until(lambda: words in self.output, repr(words))

    def status(self):
        self.until(lambda: self.process.exit_status() is not None, "its end")
        return self.process.exit_status()

    def kill(self):
        tree = running(self.descendants())
        self.process.kill()
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def rota(module, *arguments, log, **options):
    return Command([sys.executable, "-m", f"flows.{module}", *arguments], log, **options)
