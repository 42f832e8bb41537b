"""The built-in reward for maths: whether the response's final answer equals the row's."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from stages.chat import Prompt
from stages.chat.reasoning import split_reasoning

ANSWER_KEYS = ("reward_model.ground_truth", "ground_truth", "answer", "label", "solution", "output", "completion")
MARKED_RESULT = re.compile(r"#### *([^\n#]+)\s*\Z")  # GSM8K's last line
TAGGED_RESULT = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
UNITS = re.compile(r"\\(?:text|mbox|mathrm)[a-z]*\s*\{[^{}]*\}")
LONGEST_BARE = 200
NUMBER_WITH_COMMAS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def math_reward(
    prompt: Prompt, response: str, row: dict[str, Any], answer_key: str | None = None, open_reasoning: str = ""
) -> float:
    """1 or 0. A row with no readable answer raises, so that it is counted as a failure and not as a wrong response."""
    references = _find_answer(row, (answer_key,) if answer_key else ANSWER_KEYS)
    expected = [
        _parse_reference(_as_text(one)) for one in (references if isinstance(references, list) else [references])
    ]
    given = _readings(split_reasoning(open_reasoning + response)[1])
    return float(any(verify(one, reading) for one in expected for reading in given))


def _readings(answer: str) -> list[list[Any]]:
    """What the text after the reasoning gives as its result. Several boxes are the parts of one, or the last counts."""
    if tagged := TAGGED_RESULT.findall(answer):
        return [_parse_result(tagged[-1])]
    if (marked := MARKED_RESULT.search(answer)) and not _has_words(marked[1]):
        return [_parse_bare(marked[1])]
    if "\\boxed" in answer:
        return [list(parse(text)) for text in {answer, answer[answer.rindex("\\boxed") :]}]
    is_bare = "\\" in answer and len(answer) < LONGEST_BARE  # math-verify finds LaTeX only between delimiters
    return [_parse_result(answer) if is_bare else list(parse(answer))]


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
    text = split_reasoning(text)[1] or text
    marked = MARKED_RESULT.search(text) or TAGGED_RESULT.search(text)
    parsed = _parse_bare(marked[1]) if marked else _parse_result(text)
    if not parsed:
        raise ValueError(f"the reference answer {text[-200:]!r} is not maths that math-verify can read")
    return list(parsed)


def _parse_result(text: str) -> list[Any]:
    """A result alone, or in a sentence or a worked solution."""
    maths = UNITS.sub("", text).replace("\\$", "")
    delimited = re.search(r"\\boxed|\$.*\$|\\\(|(?<!\\)\\\[", maths, re.DOTALL)
    is_prose = delimited or re.search(r"(?<![\\A-Za-z{])[A-Za-z]{3,} | [A-Za-z]{3,}\.?\s*\Z", maths)
    return list(parse(text) if is_prose else []) or _parse_bare(text)


def _has_words(text: str) -> bool:
    return re.search(r"[A-Za-z]{2}", re.sub(r"\\[A-Za-z]+", "", UNITS.sub("", text))) is not None


def _parse_bare(result: str) -> list[Any]:
    """A result that stands alone, without the delimiters by which math-verify finds one in prose."""
    result = result.strip().removesuffix(".").replace("\\$", "").strip("$")
    if NUMBER_WITH_COMMAS.fullmatch(result):
        result = result.replace(",", "")
    return list(parse(f"\\boxed{{{result}}}"))
