"""Before launch, this module tries a data set's tests in the sandbox, so that a misread set is not trained on."""

from collections.abc import Iterable
from contextlib import closing

from conf.errors import Refusal
from conf.schema.sandbox import SandboxConfig
from stages.rewards.code.asserts import Asserts, imported_packages
from stages.rewards.code.blocks import last_code_block
from stages.rewards.code.cases import Suite
from stages.rewards.code.running import Attempt
from stages.sandbox import open_sandbox
from stages.sandbox.backends import PROBE_S

SOLUTIONS = ("canonical_solution", "solution", "code", "completion")
MOST_TRIED, MOST_FAILING = 16, 0.25  # published sets have a few solutions that fail their own tests


def check_tests(rows: Iterable[tuple[Suite, dict[str, object]]], settings: SandboxConfig) -> None:
    """Refuse tests that import what the sandbox lacks, or that fail the rows' own solutions."""
    packages: set[str] = set()
    solved: list[tuple[Suite, str]] = []
    for suite, row in rows:
        tests = [case for case in suite.cases if isinstance(case, Asserts)]
        packages.update(*(imported_packages(f"{case.helpers}\n{case.source}") for case in tests))
        solution = next((row[name] for name in SOLUTIONS if isinstance(row.get(name), str)), "")
        if solution and len(solved) < MOST_TRIED:
            solved.append((suite, last_code_block(str(solution)) or str(solution)))
    for package in sorted(packages):
        with open_sandbox(settings) as sandbox:
            if not sandbox.run([sandbox.python, "-c", f"import {package}"], b"", PROBE_S).succeeded:
                raise Refusal(
                    f"its tests import `{package}`, which the sandbox's Python cannot. Name one that has it as "
                    "sandbox.python, such as .venv/bin/python."
                )
    failures = list(filter(None, (_first_failure(suite, code, settings) for suite, code in solved)))
    if len(failures) > max(MOST_FAILING * len(solved), 1):
        raise Refusal(
            f"of the first {len(solved)} rows with a solution, {len(failures)} fail their own tests, so right "
            f"responses would get 0. The first: {failures[0]}\n"
            "Name the tests as call.args.column, or give the sandbox what the solutions need: sandbox.python, "
            "sandbox.timeout_s, sandbox.memory_mb."
        )


def _first_failure(suite: Suite, code: str, settings: SandboxConfig) -> str:
    with closing(Attempt(settings, suite, code)) as attempt:
        failure = next(filter(None, map(attempt.failure, suite.cases)), "")
    return failure and f"{code[:80]!r}: {failure}"
