"""An `Attempt` holds one response against its tests. What a test expects never enters the response's sandbox."""

import json
import math
import re
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

from conf.schema.sandbox import SandboxConfig
from stages.rewards.code.asserts import Asserts, defined_names
from stages.rewards.code.cases import Case, FunctionCall, Stdio, Suite
from stages.rewards.code.comparing import same_output, same_value
from stages.sandbox import Result, SandboxAway, open_sandbox
from stages.sandbox.base import ProgramEnded
from stages.sandbox.inside import source_of
from stages.sandbox.inside.calls import Caller, NotPlain

TOO_SLOW = Result(-1, limit="time").ending


class Peer:
    """A `Peer` is one end of `inside/calls.py`, in a sandbox of its own."""

    def __init__(self, settings: SandboxConfig, end: str) -> None:
        self._sandbox = open_sandbox(settings)
        self._settings = settings
        self.left_s = settings.timeout_s
        try:
            self._dialogue = self._sandbox.talk([self._sandbox.python, "-c", source_of("calls.py"), end])
        except BaseException:
            self.close()
            raise
        self.replays = self._dialogue.replays

    def begin_a_test(self) -> None:
        self.left_s = self._settings.timeout_s

    def ask(self, message: Any, longest: float = math.inf) -> dict[str, Any]:
        """Return the answer, or raise `ProgramEnded`. All of a test's questions share its time limit."""
        if self.left_s <= 0:
            raise ProgramEnded(TOO_SLOW)
        line = self._dialogue.ask(json.dumps(message).encode(), self.left_s)
        self.left_s -= self._dialogue.last_s
        if len(line) > longest:
            raise ProgramEnded("wrong answer")
        try:
            answer = json.loads(line)
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise ProgramEnded("it wrote something that is no result")
        return answer

    def close(self) -> None:
        self._sandbox.close()


class Attempt:
    def __init__(self, settings: SandboxConfig, suite: Suite, code: str) -> None:
        self._settings, self._code, self._defined = settings, code, defined_names(code)
        self._sources = _sources(suite, code, self._defined)
        self._with_imports, self._stack = suite.with_imports, ExitStack()
        self._solution: Peer | None = None
        self._tests: Peer | None = None

    def failure(self, case: Case) -> str:
        """Return why the response fails `case`, or "" if it passes."""
        if isinstance(case, Stdio):
            return self._run_script(case)
        if self._solution and self._solution.replays:  # or each test would repeat all before it
            self.close()
        try:
            solution = self._loaded()
            solution.begin_a_test()
            return self._call(solution, case) if isinstance(case, FunctionCall) else self._assert(solution, case)
        except ProgramEnded as ended:
            self.close()  # the next test starts both ends anew
            return str(ended)

    def close(self) -> None:
        self._solution = self._tests = None
        self._stack.close()

    def _run_script(self, case: Stdio) -> str:
        source = self._code.encode(errors="replace")
        stdin = b"%d\n%s%s" % (len(source), source, case.stdin.encode(errors="replace"))
        with open_sandbox(self._settings) as sandbox:
            command = [sandbox.python, "-S", "-c", source_of("script.py")]
            result = sandbox.run(command, stdin, self._settings.timeout_s)
        if not result.succeeded:
            return result.ending
        return "" if same_output(result.stdout.decode(errors="replace"), case.stdout) else "wrong answer"

    def _loaded(self) -> Peer:
        if not self._solution:
            self._solution = self._start("solution")
            answer = self._solution.ask(["load", [self._sources, self._with_imports]])
            if "raised" in answer:
                raise ProgramEnded(f"it raised {answer['raised']!s:.60} as it was loaded")
        return self._solution

    def _start(self, end: str) -> Peer:
        peer = Peer(self._settings, end)
        self._stack.callback(peer.close)
        return peer

    def _call(self, solution: Peer, case: FunctionCall) -> str:
        # The result is rebuilt here, outside any limit, so one that is far too long to be right is not read.
        owner = Caller(partial(solution.ask, longest=2**16 + 32 * len(json.dumps(vars(case))))).module
        try:
            if "Solution" in self._defined and case.name not in self._defined:
                owner = owner.Solution()
            result = getattr(owner, case.name)(*deepcopy(case.arguments))
            return "" if any(same_value(result, wanted) for wanted in case.accepted) else "wrong answer"
        except (ProgramEnded, SandboxAway):
            raise
        except Exception as error:
            return _verdict(type(error).__name__, str(error))

    def _assert(self, solution: Peer, case: Asserts) -> str:
        self._tests = tests = self._tests or self._start("tests")
        tests.begin_a_test()
        message = tests.ask(vars(case))
        while "ask" in message:
            message = tests.ask(solution.ask(message["ask"]))
        return _verdict(message["error"], message["message"]) if message["error"] else ""


def _verdict(error: str, message: str) -> str:
    if error == NotPlain.__name__:  # as a failed reward, this would rank a right response below one with no code
        return f"the test cannot run: {message}"
    missing = re.fullmatch(r"module 'solution' has no attribute '(\w{1,60})'", message)
    if missing:
        return f"it defines no `{missing[1]}`"
    return "wrong answer" if error == "AssertionError" else f"it raised {error}"


def _sources(suite: Suite, code: str, defined: set[str]) -> list[str]:
    """Return the response's program. Under HumanEval's prompt it is a whole function, or only that function's body."""
    if not suite.header:
        return [code]
    is_whole = suite.entry_point in defined or suite.entry_point not in defined_names(suite.header)
    return [suite.header, code] if is_whole else [f"{suite.header.rstrip()}\n{code}"]
