"""The built-in reward `math` checks whether the response's final answer equals the row's."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from stages.chat import Prompt
from stages.chat.reasoning import split_reasoning
from stages.rewards.final_answer import HASHES, UNITS, boxes, marked_results, spelt_out, unmarked_results
from stages.rewards.samples import look_up

ANSWER_KEYS = ("reward_model.ground_truth", "ground_truth", "answer", "label", "solution", "output", "completion")
DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
PERCENT = re.compile(r"\s*\\?%")
MOST_PARTS = 12
AS_LATEX = {
    **{r"√\s*([\d.]+|\([^()]*\)|[a-z])": r"\\sqrt{\1}", r"(?<![\\A-Za-z])pi\b": r"\\pi"},
    **{"°": r"^\\circ", r"\*\*([^*]+)\*\*": r"\1", r"[€£]|^\s*\\approx|(?<=\d)\\,(?=\d{3})": "", "~": " "},
    r"^\s*(?:\\text\{)?(-?[\d.,]+)(?: [A-Za-z]{3,})+\}?\s*$": r"\1",  # a number and its unit in words
}
NUMBER_WITH_COMMAS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def math_reward(
    prompt: Prompt, response: str, row: dict[str, Any], answer_key: str | None = None, open_reasoning: str = ""
) -> float:
    """Return 1 or 0. A row with no readable answer raises, so that it counts as a failure and not as a wrong answer."""
    references = _find_answer(row, (answer_key,) if answer_key else ANSWER_KEYS)
    references = references if isinstance(references, list) else [references]
    expected = [_parse_reference(_as_text(one)) for one in references]
    given = _readings(spelt_out(split_reasoning(open_reasoning + response)[1]))
    return float(any(verify(one, reading) for one in expected for reading in given))


def _readings(answer: str) -> list[list[Any]]:
    """Return what the text after the reasoning gives as its result, parsed.

    Several results are read as one set. So they match a reference of several parts, and a hedge matches nothing.
    """
    results = marked_results(answer) or unmarked_results(answer)
    if results is None:  # math-verify would take the first number after the word, although that opened the working
        return [list(parse(re.sub("(?i)answer", "", answer)))]
    readings = [_parse_together(results)]
    boxed = [result for box in boxes(answer) for result in box.results]
    if len(boxed) > len(results) and boxed[-1] == results[-1]:  # the parts of an answer may each have a sentence
        readings.append(_parse_together(boxed))
    return readings


def _parse_together(results: list[str]) -> list[Any]:
    distinct: dict[str, list[Any]] = {}
    for result in dict.fromkeys(results):
        parsed = _parse_bare(result)
        if not parsed or len(distinct) > MOST_PARTS:
            return []
        if not any(verify(other, parsed) or verify(parsed, other) for other in distinct.values()):
            distinct[_bare(result)] = parsed
    return _parse_bare(", ".join(distinct)) if len(distinct) > 1 else next(iter(distinct.values()))


def _find_answer(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = look_up(row, key)
        if value not in (None, "", []):
            return value
    raise KeyError(f"no reference answer under {', '.join(keys)} in a row with {sorted(row)}; set call.args.answer_key")


def _as_text(answer: Any) -> str:
    if isinstance(answer, dict):  # a chat message
        return str(answer["content"])
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)  # 1e-05 would be read as e - 5


@lru_cache(maxsize=4096)
def _parse_reference(text: str) -> list[Any]:
    text = spelt_out(split_reasoning(text)[1] or text)
    hashes = HASHES.search(text)
    marked = [hashes[1]] if hashes else marked_results(text)
    parsed = _parse_together(marked) if marked else _parse_result(text)
    if not parsed:
        raise ValueError(f"the reference answer {text[-200:]!r} is not maths that math-verify can read")
    return list(parsed)


def _parse_result(text: str) -> list[Any]:
    """Parse a result that stands alone, in a sentence or in a worked solution."""
    maths = UNITS.sub("", text).replace("\\$", "")
    delimited = re.search(r"\$.*\$|\\\(|(?<!\\)\\\[", maths, re.DOTALL)
    is_prose = delimited or re.search(r"(?<![\\A-Za-z{])[A-Za-z]{3,} | [A-Za-z]{3,}\.?\s*\Z", maths)
    return list(parse(text) if is_prose else []) or _parse_bare(text)


def _parse_bare(result: str) -> list[Any]:
    """Parse a result that stands alone, without the delimiters by which math-verify finds one in prose."""
    result, is_a_percentage = PERCENT.subn("", _bare(result))
    if is_a_percentage and re.fullmatch(r"-?[\d.]+", result):  # math-verify reads 50% as 50 and 0.5, but not in a box
        return list(parse(f"{result}%"))
    # Any other match would be a mere part of a result that it cannot read.
    return list(parse(f"\\boxed{{{result}}}", extraction_mode="first_match"))


def _bare(result: str) -> str:
    for plain, latex in AS_LATEX.items():
        result = re.sub(plain, latex, result)
    result = DELIMITERS.sub("", result).strip().removesuffix(".").strip()
    return result.replace(",", "") if NUMBER_WITH_COMMAS.fullmatch(result) else result
