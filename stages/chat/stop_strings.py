"""`StopStrings` is the one rule by which every sampler ends a response at a string of `sampling.stop`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from conf.errors import Refusal

MOST_STRINGS, LONGEST_STRING = 32, 1024  # SGLang takes no more strings
CHARACTER_BYTES = 4  # at most, in UTF-8
UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def check_stop_strings(strings: Sequence[str]) -> None:
    if len(strings) > MOST_STRINGS:
        raise Refusal(f"sampling.stop has {len(strings)} strings; the limit is {MOST_STRINGS}.")
    for index, string in enumerate(strings):
        if not isinstance(string, str) or not 0 < len(string) <= LONGEST_STRING:
            raise Refusal(f"sampling.stop[{index}] must be a text of 1 to {LONGEST_STRING} characters.")


class StopStrings:
    """A response ends with the token that completes a string. The prompt does not count, and special tokens do."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self._known = tokenizer, len(tokenizer)
        self.strings = [_unescaped(string) for string in strings]
        # A token has a byte or more. One more goes before, since a tokenizer may strip its first token's space.
        self._window = 1 + max((len(string.encode()) for string in self.strings), default=0)

    def ends(self, tokens: np.ndarray) -> bool:
        """Return whether the last of `tokens` ends a response that has not ended before."""
        for size in range(self._window, self._window + CHARACTER_BYTES):
            text = self._text(tokens[-size:])
            if not text.startswith(UNDECODABLE):  # begun inside a character, some tokenizers garble what follows
                break
        return self._found_in(text)

    def length(self, tokens: np.ndarray) -> int | None:
        """Return the length at which this rule ends a response that was sampled without it, or None."""
        ends_earlier = self._found_in(self._text(tokens[:-1]))
        lengths = range(1, len(tokens) + 1) if ends_earlier else [len(tokens)]
        return next((length for length in lengths if self.ends(tokens[:length])), None)

    def _found_in(self, text: str) -> bool:
        return any(string in text for string in self.strings)

    def _text(self, tokens: np.ndarray) -> str:
        return str(self._tokenizer.decode(tokens[tokens < self._known].tolist()))


def _unescaped(string: str) -> str:
    """Turn a backslash and `n` into a line break, for command lines. A doubled backslash keeps its `n`."""
    return re.sub(r"(\\?)\\n", lambda match: "\\n" if match[1] else "\n", string)
