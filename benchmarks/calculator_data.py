"""Writes the made-up data of the calculator and mixture experiments: `python -m benchmarks.calculator_data`."""

import json
import operator
import random
from typing import Any

from transformers.utils import get_json_schema

from conf.load import CONF_DIR
from stages.rollout.calculator import calculator

QUESTIONS = ("What is {}?", "Work out {}.", "Compute {}.")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALLING_SHARE = 0.4  # by chance, so that the dialogues teach how to call and not when


def dialogue(draw: random.Random) -> dict[str, Any]:
    """No product in them has two factors of three digits."""
    sign = draw.choice("+-**")
    left, right = draw.randint(100, 999), draw.randint(11, 99 if sign == "*" else 999)
    left, right = (right, left) if left < right or (sign == "*" and draw.random() < 0.5) else (left, right)
    expression, result = f"{left} {sign} {right}", OPERATORS[sign](left, right)
    messages: list[dict[str, Any]] = [{"role": "user", "content": draw.choice(QUESTIONS).format(expression)}]
    if draw.random() < CALLING_SHARE:
        call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(result)}]
    messages.append({"role": "assistant", "content": f"It is {result}."})
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def story(draw: random.Random) -> dict[str, Any]:
    name, things = draw.choice(("Anna", "Maria", "Omar", "Ken")), draw.choice(("books", "coins", "pens", "apples"))
    had, got = draw.randint(2, 40), draw.randint(2, 9)
    question = f"{name} has {had} {things} and gets {got} more. How many does {name} have now? Use a whole sentence."
    return {"prompt": [{"role": "user", "content": question}], "answer": had + got}


if __name__ == "__main__":
    draw = random.Random(0)
    factors = [divmod(number, 900) for number in draw.sample(range(900 * 900), 320)]
    products = [
        {"prompt": draw.choice(QUESTIONS).format(f"{100 + one} * {100 + other}"), "answer": (100 + one) * (100 + other)}
        for one, other in factors
    ]
    files = {"products_train": products[64:], "products_eval": products[:64]}
    files["calculator_dialogues"] = [dialogue(draw) for _ in range(288)]
    stories = list({json.dumps(row): row for row in (story(draw) for _ in range(200))}.values())
    for name, rows in (files | {"sums_eval": stories[:32], "sums_train": stories[32:160]}).items():
        (CONF_DIR / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
