"""Writes the made-up problems of the experiment `code`: `python -m benchmarks.code_data`.

A problem pairs a choice of numbers with what to return of them. No held-out pair is ever trained on.
"""

import json
import random
from collections.abc import Callable
from typing import Any

from conf.load import CONF_DIR

CHOICES: dict[str, Callable[[int, int], bool]] = {
    "the even numbers": lambda x, k: x % 2 == 0,
    "the odd numbers": lambda x, k: x % 2 == 1,
    "the positive numbers": lambda x, k: x > 0,
    "the negative numbers": lambda x, k: x < 0,
    "the numbers greater than {k}": lambda x, k: x > k,
    "the numbers less than {k}": lambda x, k: x < k,
    "the numbers divisible by {k}": lambda x, k: x % k == 0,
    "the numbers not equal to {k}": lambda x, k: x != k,
}
RESULTS: dict[str, Callable[[list[int]], Any]] = {
    "a list of {}": list,
    "the sum of {}": sum,
    "the count of {}": len,
    "the largest of {}": max,
    "the smallest of {}": min,
    "a sorted list of {}": sorted,
    "a list of the squares of {}": lambda xs: [x * x for x in xs],
    "the sum of the squares of {}": lambda xs: sum(x * x for x in xs),
}
NAMES, TESTS = ("solve", "pick", "compute", "process", "answer", "select", "find", "calculate"), 8


def problem(choice: str, result: str, name: str, draw: random.Random) -> dict[str, Any]:
    k, tests = draw.randint(3, 9), []
    while len(tests) < TESTS:
        # The border cases tell `>` from `>=`, and make `k` the largest or the smallest number now and then.
        low, high = draw.choice([(-30, 30), (-30, k), (k, 30), (-30, 0), (0, 30)])
        numbers = [low, high, *(draw.randint(low, high) for _ in range(4))]
        draw.shuffle(numbers)
        chosen = [x for x in numbers if CHOICES[choice](x, k)]
        if 0 < len(chosen) < len(numbers):
            tests.append(f"assert {name}({numbers}) == {RESULTS[result](chosen)}")
    wanted = result.format(choice.format(k=k))
    question = f"Write a Python function {name}(numbers) that returns {wanted} in the list."
    return {"prompt": [{"role": "user", "content": question}], "tests": tests}


if __name__ == "__main__":
    draw = random.Random(0)
    files: dict[str, list[dict[str, Any]]] = {"code_train": [], "code_eval": []}
    for across, choice in enumerate(CHOICES):
        for down, result in enumerate(RESULTS):
            rows = files["code_eval" if (across + down) % 4 == 0 else "code_train"]
            rows += [problem(choice, result, name, draw) for name in NAMES]
    for name, rows in files.items():
        (CONF_DIR / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
