"""This module finds a text's final answer to a maths problem. `maths.py` then parses and compares it."""

import re
from typing import NamedTuple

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
