"""These functions judge the text of responses. They count characters, so they hold for any language and tokenizer."""

from collections.abc import Callable
from typing import Any

from stages.chat.call_formats import READERS, is_malformed_call

Sample = dict[str, Any]  # a line of `samples/`
TAIL = 1000  # the characters at a response's end that are read, since a loop goes on to the end
SHORTEST_LOOP = 10  # characters
DISTINCT_IN_A_LOOP = 0.35  # prose has over 0.9, and long sums about 0.6


def repeats_itself(text: str) -> bool:
    """Return whether few of the n-grams at the end of `text` are distinct. A longer text gets a larger n."""
    tail = text[-TAIL:]
    if len(tail) < SHORTEST_LOOP:
        return False
    size = min(max(len(tail) // 6, 2), 12)
    return len(_ngrams(tail, size)) < DISTINCT_IN_A_LOOP * (len(tail) - size + 1)


def similarity(first: str, second: str) -> float:
    """Return the Jaccard index of the 5-grams at the ends of two texts: 0 with nothing in common, 1 if equal."""
    one, other = _ngrams(first[-TAIL:], 5), _ngrams(second[-TAIL:], 5)
    return len(one & other) / len(one | other)


def response_of(sample: Sample) -> str:
    response = sample.get("response")
    return response if isinstance(response, str) else ""


def _ngrams(text: str, size: int) -> set[str]:
    return {text[start : start + size] for start in range(max(len(text) - size + 1, 1))}


def _has_a_tool_error(sample: Sample) -> bool:
    results = [message for message in sample.get("rollout_messages") or () if message.get("role") == "tool"]
    return any(str(result.get("content")).startswith("{'error': ") for result in results)


def _has_a_malformed_call(sample: Sample) -> bool:
    """A sample does not show its tools. With none, a well-formed call stays text too, so it must fit no format."""
    texts = [str(message["content"]) for message in sample.get("rollout_messages") or () if is_malformed_call(message)]
    is_unreadable = any(not any(read(text, {})[1] for read in READERS.values()) for text in texts)
    return is_unreadable and sample.get("finish_reason") != "length"


SHOWN_BY_A_SAMPLE: dict[str, Callable[[Sample], bool]] = {
    "repetition": lambda sample: repeats_itself(response_of(sample)),
    "length_limit": lambda sample: sample.get("finish_reason") == "length",
    "length_collapse": lambda sample: "finish_reason" in sample and not response_of(sample).strip(),
    "tool_errors": _has_a_tool_error,
    "malformed_calls": _has_a_malformed_call,
}
SAMPLE_SIGNS = tuple(SHOWN_BY_A_SAMPLE)


def signs_of(sample: Sample) -> list[str]:
    """Return the signs that one stored sample shows by itself."""
    return [sign for sign, is_shown_by in SHOWN_BY_A_SAMPLE.items() if is_shown_by(sample)]
