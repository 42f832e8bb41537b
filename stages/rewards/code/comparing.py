"""This module compares what a program has given with what a test expects. It runs outside any sandbox."""

import math
import re
from typing import Any

TOLERANCE = 1e-6  # absolute or relative, where a number with a fraction is expected
DECIMAL = re.compile(r"[-+]?\d{0,20}\.\d+([eE][-+]?\d{1,2})?")


def same_output(given: str, expected: str) -> bool:
    """Compare the words of each line. Blank lines at either end, and the width of spaces, do not count."""
    most = len(expected.split())
    if len(given.split(maxsplit=most)) > most or given.strip().count("\n") != expected.strip().count("\n"):
        return False  # before a flood of words is held as objects
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (given, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    pairs = (pair for lines in zip(ours, theirs, strict=True) for pair in zip(*lines, strict=True))
    return all(word == wanted or _is_close(word, wanted) for word, wanted in pairs)


def same_value(given: Any, expected: Any) -> bool:
    """Compare a function's result with a value from JSON, which has no tuples, and only texts as keys."""
    if isinstance(expected, list):
        is_as_long = isinstance(given, list | tuple) and len(given) == len(expected)
        return is_as_long and all(map(same_value, given, expected))
    if isinstance(expected, dict):
        by_text = {str(key): item for key, item in given.items()} if isinstance(given, dict) else None
        if by_text is None or len(given) != len(expected) or by_text.keys() != expected.keys():
            return False
        return all(same_value(by_text[key], item) for key, item in expected.items())
    if isinstance(expected, float) and isinstance(given, float):
        return math.isclose(given, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(given == expected)


def _is_close(word: str, wanted: str) -> bool:
    try:
        return bool(DECIMAL.fullmatch(wanted)) and same_value(float(word), float(wanted))
    except ValueError:
        return False
