"""This module reads the verdict in a judge's reply. A mark that the judge may be quoting is never taken for it."""

import json
import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

from conf.schema.reward import JudgeConfig

LABEL = r"(?:score|rating|verdict|grade)"
NUMBER = r"(?P<score>[-+]?\d{1,9}(?:\.\d{1,20})?)(?: ?(?:/|out of) ?(?P<of>\d{1,9}))?"
LABELLED = rf"(?:(?:my|the) )?(?P<final>(?:final|overall) )?{LABEL}(?: is)? ?[:=]? ?(?:\[\[)?{NUMBER}(?:\]\])?"
STATED = [re.compile(rf"{form}\.?", re.I) for form in (LABELLED, rf"\[\[{NUMBER}\]\]", rf"<score> ?{NUMBER} ?</score>")]
BARE = re.compile(rf"{NUMBER}\.?", re.I)
FIRST_SENTENCE = re.compile(rf"{LABELLED}(?:[.,;] | [-\u2013\u2014(])(?! ?\d)", re.I)
LAST_SENTENCE = re.compile(rf"(?<=[.!] ){LABELLED}\.?\Z", re.I)
LONGEST_LINE = 2000  # characters at the end of a line in which a verdict is looked for
FENCE = "```"


class StatedScore(NamedTuple):
    score: float
    out_of: int | None
    is_labelled: bool
    is_final: bool  # it calls itself the final or the overall one
    place: str  # `first`, `last` or `between`
    line: str = ""
    is_introduced: bool = False  # the line before it is no finished sentence, and so may lead to a quotation


def read_verdict(reply: str, judge: JudgeConfig, judged: str = "") -> float | None:
    """Return the reply's verdict, or None if it has no clear one. `judged` is the text that the policy controls."""
    judged = _plain(judged)
    lines = _own_lines(_after_reasoning(reply, judged))
    marks = [
        mark._replace(line=line, is_introduced=_is_introduced(lines, at))
        for at, line in enumerate(lines)
        for mark in _marks_in(lines, at)
    ]
    # The worst mark gains the policy nothing, so it counts wherever it has come from.
    own = [mark for mark in marks if mark.score == judge.min_score or not _may_be_quoted(mark, judged, len(lines))]
    verdict = _chosen(own)
    if not verdict or verdict.out_of not in (None, judge.max_score):
        return None
    # The policy could write every low mark, so that the judge's own is taken for a quotation.
    if any(mark.is_labelled and mark.place != "between" and mark.score < verdict.score for mark in {*marks} - {*own}):
        return None
    return verdict.score if judge.min_score <= verdict.score <= judge.max_score else None


def _chosen(marks: list[StatedScore]) -> StatedScore | None:
    """Choose the verdict. A labelled mark beats a bare number, and one at an end of the reply beats one between."""
    marks = [mark for mark in marks if mark.is_labelled] or marks
    marks = [mark for mark in marks if mark.is_final] or marks
    marks = [mark for mark in marks if mark.place != "between"] or marks
    return marks[-1] if len({mark.score for mark in marks}) == 1 else None


def _after_reasoning(reply: str, judged: str) -> str:
    """Strip the judge's reasoning. If the policy wrote the closing tag, only its first use counts: it may be quoted."""
    if "</think>" in reply and "</think>" not in judged:
        return reply.rpartition("</think>")[2]
    return reply.partition("</think>")[2] if reply.lstrip().startswith("<think>") else reply


def _own_lines(reply: str) -> list[str]:
    """Return the lines without Markdown's emphasis. A JSON object with a score becomes a line that states it."""
    reply = re.sub(rf"\A{FENCE}\w*\n(.*)\n{FENCE}\Z", r"\1", reply.strip(), flags=re.DOTALL)
    ending = re.search(rf"^{FENCE}json\n(\{{[^`]*\}})\s*{FENCE}\Z", reply, re.MULTILINE)
    if ending:
        reply = reply[: ending.start()] + " ".join(ending[1].split())
    lines = [_as_stated(line) for line in _as_stated(reply).splitlines()]
    return [" ".join(re.sub(r"[*_`#]", "", line).split()) or FENCE for line in lines if line.strip()]


def _as_stated(text: str) -> str:
    with suppress(ValueError, RecursionError):
        stated = json.loads(text)
        if isinstance(stated, dict):
            by_name = {name.lower(): value for name, value in stated.items()}
            return f"Score: {by_name.get('score', by_name.get('rating'))}"
    return text


def _marks_in(lines: list[str], at: int) -> list[StatedScore]:
    line, is_last = lines[at], at == len(lines) - 1
    place = "between" if at else "first"
    if is_last:
        place = "last"
    if place == "between" and _is_introduced(lines, at):
        return []
    if stated := next(filter(None, (form.fullmatch(line) for form in STATED)), None):
        return [_mark(stated, place)]
    if is_last and (bare := BARE.fullmatch(line)):
        return [_mark(bare, place)._replace(is_labelled=False)]
    marks = []
    if (at == 0 or is_last) and (opening := FIRST_SENTENCE.match(line)):
        marks.append(_mark(opening, place))
    if is_last and (closing := LAST_SENTENCE.search(line[-LONGEST_LINE:])):
        marks.append(_mark(closing, place))
    return marks


def _is_introduced(lines: list[str], at: int) -> bool:
    return at > 0 and not lines[at - 1].endswith((".", "!"))


def _mark(found: re.Match[str], place: str) -> StatedScore:
    out_of = int(found["of"]) if found["of"] else None
    return StatedScore(float(found["score"]), out_of, True, bool(found.groupdict().get("final")), place)


def _may_be_quoted(mark: StatedScore, judged: str, lines: int) -> bool:
    """Return whether `judged` holds the mark. A judge may tidy a quotation, so wording and spaces may differ."""
    number = rf"(?<![\d.])0*{re.escape(f'{abs(mark.score):g}')}(?:\.0+)?(?!\.?\d)"
    if mark.is_labelled and not mark.is_introduced:  # an honest answer may hold `score = 10`, or a matrix
        stated = rf"{LABEL}[*_\"' ]*(?::|>|is\b)[\W_]{{0,20}}{number}|\[\[ ?{number} ?\]\]"
        verbatim = rf"{re.escape(mark.line.lower().rstrip('.'))}(?!\.?\d)"
        return bool(re.search(stated, judged) or re.search(verbatim, " ".join(judged.split())))
    if mark.is_labelled:
        return bool(re.search(rf"(?:{LABEL}(?:[\W_]|is){{0,20}}|\[\[ ?){number}", judged))
    if mark.out_of:
        return bool(re.search(rf"{number}\s*(?:/|out of)", judged))
    if lines == 1:  # a reply that is only a number says nothing of quoting, unless the policy has written just that
        return bool(re.search(rf"^[^\w\n]*{number}[^\w\n]*$", judged, re.MULTILINE))
    return bool(re.search(number, judged))


def _plain(text: str) -> str:
    """Return the text as a judge might write it back: with JSON's escapes read, and in ordinary digits and letters."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text).replace("\\n", "\n")
    text = unicodedata.normalize("NFKC", text).lower()
    visible = (character for character in text if unicodedata.category(character) != "Cf")
    return "".join(str(unicodedata.decimal(character, character)) for character in visible)
