"""This module reads tests that are code: what makes one test, and which of its names are the response's."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TypeGuard

from stages.sandbox.inside.calls import COMMON_MODULES

RUN_A_CLASS = """
import unittest
_result = unittest.TestResult()
unittest.defaultTestLoader.loadTestsFromTestCase({name}).run(_result)
assert _result.wasSuccessful() and _result.testsRun > len(_result.skipped), (_result.failures + _result.errors)[:1]
"""
CATCH_ALL = re.compile(r"\b(AssertionError|Exception|BaseException)\b")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class BadTests(Exception):
    """A row's tests cannot tell a right program from a wrong one. That is the data's fault."""


@dataclass(frozen=True)
class Asserts:
    source: str
    helpers: str  # the prompt's code. The tests use its functions, and never the response's versions of them
    modules: list[str]  # of the standard library, which the test uses with no import
    of_the_response: list[str]


def split_tests(setup: str, source: str, helpers: str, entry_point: str, own: set[str]) -> list[Asserts]:
    """Return a test for each `test_*` function or `TestCase`, or else one. `own` are the response's names, if known."""
    tree = _parse(f"{setup}\n{source}")
    tree.body = [statement for statement in tree.body if not _starts_a_runner(statement)]
    tests = [f"{ast.unparse(tree)}\n{ending}" for ending in list(_endings(tree, entry_point)) or [""]]
    return [_with_names(test, helpers, entry_point, own) for test in tests]


def is_python(code: str) -> bool:
    try:
        _parse(code)
    except BadTests:
        return False
    return True


def defined_names(code: str) -> set[str]:
    """Return the functions and classes at the top of `code`, or none if it is no Python."""
    try:
        statements = _parse(code).body
    except BadTests:
        return set()
    return {one.name for one in statements if isinstance(one, (*FUNCTIONS, ast.ClassDef))}


def imported_packages(source: str) -> set[str]:
    """Return what `source` imports beyond the standard library and the response."""
    names = set()
    for node in ast.walk(_parse(source)) if "import" in source else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module or "solution")
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"solution"}


def _parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"it is neither JSON nor Python ({error})") from None


def _can_fail(node: ast.AST) -> bool:
    """Return whether `node` has a check whose failure it does not catch."""
    is_a_helper = isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises", "exit"))
    if is_a_helper or isinstance(node, ast.Assert | ast.Raise):
        return True
    if isinstance(node, ast.Try) and any(
        not one.type or CATCH_ALL.search(ast.unparse(one.type)) for one in node.handlers
    ):
        return any(map(_can_fail, [*node.handlers, *node.orelse, *node.finalbody]))
    return any(map(_can_fail, ast.iter_child_nodes(node)))


def _starts_a_runner(statement: ast.stmt) -> bool:
    """Return whether `statement` hands over to a test runner, whose exit code Rota would not trust."""
    is_simple = isinstance(statement, ast.Expr | ast.If)
    return is_simple and any(runner in ast.unparse(statement) for runner in ("unittest.main(", "pytest.main("))


def _endings(tree: ast.Module, entry_point: str) -> Iterator[str]:
    """Yield the statements that run what the tests only define."""
    used = _used_names(tree)
    for one in tree.body:
        if isinstance(one, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in one.bases):
            yield RUN_A_CLASS.format(name=one.name)
        elif isinstance(one, ast.ClassDef) and one.name.startswith("Test") and one.name not in used:
            raise BadTests(f"its class `{one.name}` needs pytest. Make it a unittest.TestCase")
        elif not isinstance(one, FUNCTIONS) or one.name in used:
            continue
        elif one.name == "check":
            if not entry_point:
                raise BadTests("it defines `check`, and the row has no `entry_point` to call that with")
            yield f"check({entry_point})"
        elif one.name.startswith("test"):
            if one.args.args or isinstance(one, ast.AsyncFunctionDef):
                raise BadTests(f"its `{one.name}` needs pytest. A test is a plain function with no parameters")
            yield f"{one.name}()"


def _with_names(source: str, helpers: str, entry_point: str, own: set[str]) -> Asserts:
    tree = _parse(source)
    used = _used_names(tree)
    reached = [one for one in tree.body if not isinstance(one, FUNCTIONS) or one.name in used]
    if not any(map(_can_fail, reached)):
        raise BadTests(f"{source.strip()[:60]!r} asserts nothing, so any program would pass")
    free, of_the_prompt = _free_names(source), _bound_names(helpers) - {entry_point}
    attributes = {(ast.unparse(node.value), node.attr) for node in ast.walk(tree) if _is_of_a_name(node)}
    modules = (free & {owner for owner, _ in attributes} & sys.stdlib_module_names) - own - of_the_prompt
    # A response that could replace `sorted` or `abs` would decide the test.
    names = free - modules - of_the_prompt - (set(dir(builtins)) - own)
    if own and names - own:
        raise BadTests(f"it uses `{min(names - own)}`, which neither the tests nor the row's solution define")
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {alias.name for alias in node.names} - {"*"}
        elif isinstance(node, ast.Import) and "solution" in [alias.name for alias in node.names]:
            names |= {name for owner, name in attributes if owner == "solution"}
    if not names:
        raise BadTests(f"{source.strip()[:60]!r} uses nothing of the response, so any program would pass")
    return Asserts(source, helpers, sorted(modules), sorted(names))


def _used_names(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_of_a_name(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)


def _scope(source: str) -> symtable.SymbolTable:
    try:
        with warnings.catch_warnings(action="ignore"):
            return symtable.symtable(source, "tests.py", "exec")
    except SyntaxError as error:
        raise BadTests(f"it is no Python ({error})") from None


def _bound_names(source: str) -> set[str]:
    """Return the names that `source` gives a value at its top, also by a `*` from a common module."""
    names = {one.get_name() for one in _scope(source).get_symbols() if one.is_assigned() or one.is_imported()}
    for node in _parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.module in COMMON_MODULES:
            names |= set(dir(import_module(node.module)))
    return names


def _free_names(source: str) -> set[str]:
    """Return the global names that `source` reads and never binds."""
    read, scopes = set(), [_scope(source)]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        read |= {one.get_name() for one in scope.get_symbols() if one.is_referenced() and one.is_global()}
    return {name for name in read - _bound_names(source) if not name.startswith("__")}
