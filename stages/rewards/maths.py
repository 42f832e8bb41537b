"""The built-in reward `math` finds a response's final answer, and checks whether it equals the row's."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from math_verify import parse, verify

from stages.chat import Prompt
from stages.chat.reasoning import split_reasoning
from stages.rewards.reward import look_up

TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:\{|(?<=\s)([^\s$]+))")
HASHES = re.compile(r"#### *([^\n#]+)\s*\Z")  # GSM8K's last line
HASHED_LINE = re.compile(r"#### *([^\n#]+)$", re.MULTILINE)
# What follows the label is the rest of its line, or else the next line or display.
LABELLED = re.compile(
    r"(?:\banswer[*_ ]*[:\uff1a]|\bfinal answer is\b[*_ ]*:?)[*_\s]*"
    r"(\\\[.{,999}?\\\]|\$\$.{,999}?\$\$|(?:(?!answer:)[^\n])*)",
    re.IGNORECASE | re.DOTALL,
)
STATED = re.compile(r"\banswer is\b[*_ ]*:?[*_\s]*([^\n]*)", re.IGNORECASE)
UNITS = re.compile(r"\\(?:text|mbox|mathrm)[a-z]*\s*\{[^{}]*\}")
DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)"
OR = re.compile(rf"[,;(]?\s*(?:(?<![\\\w{{]){DOUBT}\b[\s,]*)+(?![^{{]*\}})", re.IGNORECASE)
OFFERED_BEFORE = re.compile(r"(\S*\d\S*?),? or (?:maybe |perhaps )?(?:\$|\\\()?\Z")  # as the 17 in "17 or \boxed{18}"
AND = re.compile(r"(?<![\\\w{])(?:and|to)\s+(?=[-$\d\\])(?![^{]*\})")
DENIAL = re.compile(r"\s*(not|never|(greater|more|less|fewer|larger|smaller) than)\b", re.IGNORECASE)
SUPPOSITION = re.compile(r"\b(if|unless|otherwise|suppose)\b", re.IGNORECASE)
CIRCUMSTANCE = re.compile(r"(?<=[a-z] )(?:after|for|in|per|within) \$?\d[\d.,]*(?= [a-z])")  # as in "after 3 days"
SPELT_OUT = {
    r"\bisn['\u2019]t\b": "is not",
    r"(?<=\d),? not -?\$?\d[\d,]*(?:\.\d+)?(?=\.?\s*\Z)": "",
    r"(?i)\bnegative (?=\d)": "-",
    **{
        rf"(?<=\d)(?: ?\\text\{{ ?{word}\}}| {word}\b)": rf" \\times 10^{{{power}}}"
        for word, power in (("thousand", 3), ("million", 6), ("billion", 9))
    },
}
EMPHASIS = re.compile(r'\*\*|[`"]|<\|\w+\|>')
CORRECTION = re.compile(r"\b(no|not|wait|actually|rather|so|thus|therefore|hence|finally)\b", re.IGNORECASE)
LISTING = re.compile(r"(\\[A-Za-z]+|\band\b|\b[A-Za-z](_\w)?\s*=|[\W_])*")
SENTENCE_END = re.compile(r"(?<!\\)[.!?][*_]*\s+|\n")
FUNCTIONS = r"(?:sqrt|pi|sin|cos|tan|log|ln|exp|and)\b"
# A word of prose is no command, function or operand, and does not stand between braces.
WORD = re.compile(
    rf"(?<![^\s(])(?<![-+*/=^] )(?!{FUNCTIONS})(?:[A-Za-z][A-Za-z']+(?:/[A-Za-z]+)?|m/s)(?:\^[23])?"
    r"(?=[\s.,:;!)]|\Z)(?! [-+*/^])(?![^{]*\})"
)
LONGEST_GAP, LONGEST_STATEMENT, MOST_MARKS = 40, 1000, 64
MOST_WORDS = 3  # in a result, such as its unit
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


class MarkedResult(NamedTuple):
    """A `MarkedResult` is a place where the text sets a result apart, such as a box or a label."""

    start: int
    end: int
    results: list[str]


def spelt_out(text: str) -> str:
    """Return `text` with the words that change a number's value, or deny it, in the forms that are read here."""
    for words, form in SPELT_OUT.items():
        text = re.sub(words, form, text)
    return text


def marked_results(text: str) -> list[str] | None:
    """Return the results of the last mark, and of those that are listed with it. Return None if there is no mark."""
    tagged = [MarkedResult(*tag.span(), marked_results(tag[1]) or _stated(tag[1])) for tag in TAGGED.finditer(text)]
    marks = tagged or _marks(text)
    if not marks:
        return None
    listed = [marks.pop()]
    while marks and _joins(text[marks[-1].end : listed[0].start]):
        listed.insert(0, marks.pop())
    after = _first_sentence(text[listed[-1].end :]).lstrip("$\\)]* ")
    others = _stated(after) if OR.match(after) else []
    if before := OFFERED_BEFORE.search(text[: listed[0].start][-LONGEST_GAP:]):
        others.append(before[1])
    return [result for mark in listed for result in mark.results] + [one for one in others if _has_maths(one)]


def unmarked_results(text: str) -> list[str] | None:
    """Return the results of a text with no mark, or None where math-verify finds its last expression unaided."""
    stated = [found for found in STATED.finditer(text) if _has_maths(_first_sentence(found[1]))]
    if stated:
        statement = _first_sentence(stated[-1][1])
        if not DENIAL.match(statement):
            return _stated(statement)
        return _stated(text[stated[-1].start(1) + len(statement) :].lstrip(". \n"))
    last = next((one for one in reversed(SENTENCE_END.split(text)) if _has_maths(one)), "")[-LONGEST_STATEMENT:]
    alternatives = [one for one in OR.split(last) if _has_maths(one)]
    has_bare_latex = "\\" in last and not re.search(r"\$|\\[(\[)\]]", last) and "\\end{" not in last
    if len(alternatives) > 1 and len(_expressions(alternatives[-1])) == 1:
        return [_expressions(one)[-1] for one in alternatives]
    if has_bare_latex:
        return _expressions(last)[-1:]
    return None


def boxes(text: str) -> list[MarkedResult]:
    """Return the last boxes that hold anything. One that is never closed holds no result."""
    marks: list[MarkedResult] = []
    for box in list(BOX.finditer(text))[-MOST_MARKS:]:
        if marks and box.start() < marks[-1].end:
            continue
        end = box.end() if box[1] else _closing_brace(text, box.end())
        if end is None:
            marks.append(MarkedResult(box.start(), len(text), [""]))
        elif content := (box[1] or text[box.end() : end - 1]).strip():
            marks.append(MarkedResult(box.start(), end, marked_results(content) or [content]))
    return marks


def has_words(text: str) -> bool:
    return re.search(r"[A-Za-z]{2}", re.sub(r"\\[A-Za-z]+", "", UNITS.sub("", text))) is not None


def _marks(text: str) -> list[MarkedResult]:
    """Return the marks in order. A label counts unless it has a box, points to an earlier one or opens the working."""
    boxed = boxes(text)
    marks, labels = list(boxed), list(LABELLED.finditer(text))[-MOST_MARKS:]
    for label in labels:
        statement = label[1] if "\n" in label[1] else _first_sentence(label[1])
        end, words = label.start(1) + len(statement), len(WORD.findall(statement))
        if _has_maths(statement):
            is_a_result = words <= MOST_WORDS or not _has_maths(text[end:])
        else:
            is_a_result = not marks and label is labels[-1] and 0 < len(statement.split()) <= MOST_WORDS
        is_boxed = any(box.start < label.end() and label.start() < box.end for box in boxed)
        if is_a_result and not is_boxed and not statement.rstrip("*_ ").endswith(":"):
            marks.append(MarkedResult(label.start(), end, _stated(statement)))
    last_end = max((mark.end for mark in marks), default=len(text))
    for stated in list(STATED.finditer(text, last_end))[-1:]:  # a plain "the answer is 18" takes an earlier one back
        statement = _first_sentence(stated[1])
        is_supposed = SUPPOSITION.search(SENTENCE_END.split(text[last_end : stated.start()])[-1])
        if _has_maths(statement) and not WORD.search(statement) and not is_supposed:
            marks.append(MarkedResult(stated.start(), stated.start(1) + len(statement), _stated(statement)))
    for hashes in list(HASHED_LINE.finditer(text))[-1:]:
        if not has_words(hashes[1]) and not BOX.search(hashes[1]):
            marks.append(MarkedResult(*hashes.span(), [hashes[1]]))
    return sorted(marks)


def _joins(gap: str) -> bool:
    """Return whether the results around this gap are given together, as parts of one answer or as alternatives."""
    if len(gap) > LONGEST_GAP or CORRECTION.search(gap):
        return False
    return bool(LISTING.fullmatch(gap) or re.search(rf"\b{DOUBT}\b", gap, re.IGNORECASE))


def _stated(statement: str) -> list[str]:
    """Return the result that a statement gives, or each of its alternatives."""
    statement = _first_sentence(" ".join(EMPHASIS.sub(" ", statement[:LONGEST_STATEMENT]).split()))
    if DENIAL.match(statement):
        return [""]
    if _has_maths(CIRCUMSTANCE.sub("", statement)):
        statement = CIRCUMSTANCE.sub("", statement).strip()
    if statement and _has_maths(statement.split()[0]):  # "3 and 5" and "3 to 5" are not 3
        statement = AND.sub("or ", statement)
    alternatives = [one for one in OR.split(statement) if one.strip()]
    results = []
    for alternative in [one for one in alternatives if _has_maths(one)] or alternatives or [""]:
        expressions = _expressions(alternative)
        is_first = alternative.lstrip().startswith(expressions[0])  # as in "18 eggs in 3 days"
        results.append(expressions[0] if is_first else expressions[-1])
    return results


def _expressions(sentence: str) -> list[str]:
    """Return the stretches of maths between a sentence's words, or else the sentence."""
    stretches = (one.strip().strip(",:;!").removesuffix("(").strip() for one in WORD.split(sentence))
    return [one for one in stretches if _has_maths(one)] or [sentence.strip()]


def _first_sentence(text: str) -> str:
    return SENTENCE_END.split(text[:LONGEST_STATEMENT], maxsplit=1)[0]


def _has_maths(text: str) -> bool:
    return re.search(r"\d|\\[A-Za-z]|\$.+\$|[π√]", text) is not None


def _closing_brace(text: str, start: int) -> int | None:
    """Return the place after the brace that closes the one before `start`."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.end()
    return None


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
