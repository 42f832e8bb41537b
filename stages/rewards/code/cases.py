"""This module reads a row's tests, in the layouts of verl, APPS, MBPP and HumanEval."""

import json
import re
from dataclasses import dataclass
from typing import Any

from stages.chat import Prompt
from stages.rewards.code.asserts import Asserts, BadTests, defined_names, is_python, split_tests
from stages.rewards.code.blocks import last_code_block
from stages.rewards.reward import look_up

COLUMNS = ("reward_model.ground_truth", "input_output", "test_list", "test", "tests")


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


def read_suite(prompt: Prompt, row: dict[str, Any], column: str | None = None) -> Suite:
    """Return the tests in `column`, or in the first of `COLUMNS` that the row has. Raise `BadTests` for any fault."""
    columns = [column] if column else COLUMNS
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
    is_json = isinstance(tests, str) and tests.lstrip().startswith(("{", "["))
    return json.loads(tests) if is_json else tests


def _suite(tests: Any, prompt: Prompt, row: dict[str, Any]) -> Suite:
    if isinstance(tests, dict):
        if tests.get("assert_case"):
            return _of_asserts(tests["assert_case"], prompt, row)
        return Suite(_of_pairs(tests.get("inputs"), tests.get("outputs"), tests.get("fn_name")))
    if isinstance(tests, list) and all(isinstance(one, dict) for one in tests):
        inputs, outputs = [one.get("input") for one in tests], [one.get("output") for one in tests]
        return Suite(_of_pairs(inputs, outputs, row.get("fn_name")))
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
        if not isinstance(given, list):
            raise BadTests(f"the input {given!r:.50} is neither a list of arguments nor lines of JSON")
        cases.append(FunctionCall(str(function), given, [wanted, wanted[0]] if may_be_wrapped else [wanted]))
    return cases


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
    header = _header(prompt, entry_point)
    imports = row.get("test_imports") or []
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), row.get("test_setup_code") or ""])
    own = defined_names(str(row.get("code") or ""))  # MBPP's solution, which may define a `sum`
    own |= set(re.findall(r"^\w+", entry_point))  # which may be `Solution().name`
    cases: list[Case] = [case for source in sources for case in split_tests(setup, source, header, entry_point, own)]
    return Suite(cases, header, entry_point)


def _header(prompt: Prompt, entry_point: str) -> str:
    """Return the prompt's own code, if it declares the entry point. It is the whole prompt, or a block in it."""
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    for code in (text, last_code_block(text) or "") if entry_point else ():
        if is_python(code) and entry_point in defined_names(code):
            return code
    return ""
