"""The built-in reward for maths: whether the response's final answer equals the row's."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from stages.chat import Prompt

ANSWER_KEYS = ("reward_model.ground_truth", "ground_truth", "answer", "label", "solution", "output", "completion")
MARKED_RESULT = re.compile(r"#### *([^\n#]+)\s*\Z")  # GSM8K's last line
NUMBER_WITH_COMMAS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def math_reward(prompt: Prompt, response: str, row: dict[str, Any], answer_key: str | None = None) -> float:
    """1 or 0. A row with no readable answer raises, so that it is counted as a failure and not as a wrong response."""
    references = _find_answer(row, (answer_key,) if answer_key else ANSWER_KEYS)
    expected = [
        _parse_reference(_as_text(one)) for one in (references if isinstance(references, list) else [references])
    ]
    marked = MARKED_RESULT.search(response)
    bare = marked and not re.search(r"[A-Za-z]{2}", re.sub(r"\\[A-Za-z]+", "", marked[1]))
    given = _parse_bare(marked[1]) if marked and bare else parse(response)
    return float(any(verify(one, given) for one in expected))


def _find_answer(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value: Any = row
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value not in (None, "", []):
            return value
    raise KeyError(f"no reference answer under {', '.join(keys)} in a row with {sorted(row)}; set call.args.answer_key")


def _as_text(answer: Any) -> str:
    if isinstance(answer, dict):  # a chat message
        return str(answer["content"])
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)  # 1e-05 would be read as e - 5


@lru_cache(maxsize=4096)
def _parse_reference(text: str) -> list[Any]:
    marked = MARKED_RESULT.search(text)
    is_prose = "\\boxed" in text or "$" in text or re.search(r"(?<![\\A-Za-z{])[A-Za-z]{3,} ", text)
    parsed = _parse_bare(marked[1]) if marked else parse(text) if is_prose else _parse_bare(text)
    if not parsed:
        raise ValueError(f"the reference answer {text[-200:]!r} is not maths that math-verify can read")
    return list(parsed)


def _parse_bare(result: str) -> list[Any]:
    """A result that stands alone, without the delimiters by which math-verify finds one in prose."""
    result = result.strip().removesuffix(".").strip("$")
    if NUMBER_WITH_COMMAS.fullmatch(result):
        result = result.replace(",", "")
    return list(parse(f"\\boxed{{{result}}}"))
