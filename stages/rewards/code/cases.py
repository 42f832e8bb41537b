"""This module reads a row's tests, in the layouts of verl, APPS, MBPP and HumanEval."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from stages.chat import Prompt, parsed_literal
from stages.rewards.code.asserts import Asserts, BadTests, defined_names, is_python, split_tests
from stages.rewards.reward import look_up

# MBPP+ has fewer tests in `test_list` than in `test`, and LeetCodeDataset has an `input_output` that is no stdin.
COLUMNS = ("reward_model.ground_truth", "test", "test_list", "tests", "input_output")
FIRST_CODE = re.compile(r"^(def \w+\(|class \w|import \w|from [\w.]+ import )", re.M)


@dataclass(frozen=True)
class Stdio:
    stdin: str
    stdout: str


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: list[Any]
    accepted: list[Any]  # the right result, in each reading of the row


Case = Stdio | FunctionCall | Asserts


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    header: str = ""  # HumanEval's prompt, whose last function the response may go on with
    entry_point: str = ""
    with_imports: bool = False  # whether the response gets the modules that verl gives it


def read_suite(prompt: Prompt, row: dict[str, Any], column: str | None = None) -> Suite:
    """Return the tests in `column`, or in the first of `COLUMNS` that the row has. Raise `BadTests` for any fault."""
    columns, row = [column] if column else COLUMNS, {name.lower(): value for name, value in row.items()} | row
    found = next((name for name in columns if look_up(row, name) is not None), None)
    if not found:
        raise BadTests(f"it has no tests in {' or '.join(map(repr, columns))}")
    try:
        suite = _suite(_parsed(look_up(row, found)), prompt, row)
    except (BadTests, ValueError, RecursionError) as error:
        raise BadTests(f"its '{found}' cannot be used: {error}") from None
    if all(isinstance(case, Stdio) and not case.stdout.strip() for case in suite.cases):
        raise BadTests(f"its '{found}' has no test that expects anything, so an empty program would pass")
    return suite


def _parsed(tests: Any) -> Any:
    if not (isinstance(tests, str) and tests.lstrip().startswith(("{", "["))):
        return tests
    try:
        return json.loads(tests)  # first, since `parsed_literal` goes over megabytes of tests three times
    except ValueError:
        return parsed_literal(tests)  # pandas writes a list to a table as Python


def _suite(tests: Any, prompt: Prompt, row: dict[str, Any]) -> Suite:
    if isinstance(tests, dict):
        if tests.get("assert_case"):
            return replace(_of_asserts(tests["assert_case"], prompt, row), with_imports=True)
        inputs, outputs = tests.get("inputs", tests.get("input")), tests.get("outputs", tests.get("output"))
        return Suite(_of_pairs(inputs, outputs, tests.get("fn_name")), with_imports=True)
    if isinstance(tests, list) and all(isinstance(one, dict) for one in tests):
        inputs, outputs = [one.get("input") for one in tests], [one.get("output") for one in tests]
        return Suite(_of_pairs(inputs, outputs, row.get("fn_name")), with_imports=True)
    return _of_asserts(tests if isinstance(tests, list) else [tests], prompt, row)


def _of_pairs(inputs: Any, outputs: Any, function: Any) -> list[Case]:
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise BadTests("it needs the lists `inputs` and `outputs`")
    if len(inputs) != len(outputs):
        raise BadTests(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if not function:
        return [Stdio(_as_text(given), _as_text(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
    # APPS puts each result in a list of its own, where the arguments are a list too.
    may_be_wrapped = all(isinstance(wanted, list) and len(wanted) == 1 for wanted in outputs)
    cases: list[Case] = []
    for given, wanted in zip(inputs, outputs, strict=True):
        if isinstance(given, str):  # verl has a line of JSON for each argument
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
            wanted = json.loads(wanted) if isinstance(wanted, str) else wanted
        elif isinstance(given, list):
            given = list(map(_with_whole_keys, given))
        if not isinstance(given, list):
            raise BadTests(f"the input {given!r:.50} is neither a list of arguments nor lines of JSON")
        cases.append(FunctionCall(str(function), given, [wanted, wanted[0]] if may_be_wrapped else [wanted]))
    return cases


def _with_whole_keys(argument: Any) -> Any:
    """Return a dict with numbers as its keys, if they all look so. APPS stores them as JSON, and reads them back so."""
    is_numbered = isinstance(argument, dict) and all(re.fullmatch(r"-?\d{1,18}", key) for key in argument)
    return {int(key): item for key, item in argument.items()} if is_numbered else argument


def _as_text(lines: Any) -> str:
    if isinstance(lines, list):
        return "".join(f"{_as_text(line)}\n" for line in lines)
    if not isinstance(lines, str | int | float):
        raise BadTests(f"{lines!r:.50} is no text for stdin or stdout")
    return str(lines)


def _of_asserts(sources: Any, prompt: Prompt, row: dict[str, Any]) -> Suite:
    if not (isinstance(sources, list) and all(isinstance(source, str) for source in sources)):
        raise BadTests("tests that are code must be a text or a list of texts")
    entry_point = str(row.get("entry_point") or "")
    header = _header(prompt, entry_point, row)
    imports = row.get("test_imports") or []
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), row.get("test_setup_code") or ""])
    own = defined_names(str(row.get("code") or ""))  # MBPP's solution, which may define a `sum`
    own |= set(re.findall(r"^\w+", entry_point))  # which may be `Solution().name`
    cases: list[Case] = [case for source in sources for case in split_tests(setup, source, header, entry_point, own)]
    return Suite(cases, header, entry_point)


def _header(prompt: Prompt, entry_point: str, row: dict[str, Any]) -> str:
    """Return the code that the response builds on: the prompt's, if that declares the entry point."""
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    start = FIRST_CODE.search(text)
    if start and re.search(rf"^def {re.escape(entry_point)}\(", text, re.M):
        lines = text[start.start() :].splitlines(keepends=True)
        for end in range(len(lines), 0, -1):  # an instruction or a fence may follow it
            if entry_point in defined_names(code := "".join(lines[:end])):
                return code
    preamble = row.get("prompt")  # LeetCodeDataset has its imports and helpers there, and the prompt in `query`
    return preamble if isinstance(preamble, str) and FIRST_CODE.search(preamble) and is_python(preamble) else ""
