"""The built-in rewards `format` and `length` look only at the response's text."""

import re
from typing import Any

from stages.chat import Prompt
from stages.chat.reasoning import TAGS

REASONING_THEN_ANSWER = "|".join(rf"\A\s*{re.escape(tags.opening)}.+?{re.escape(tags.closing)}\s*\S" for tags in TAGS)


def format_reward(
    prompt: Prompt, response: str, row: dict[str, Any], pattern: str = REASONING_THEN_ANSWER, open_reasoning: str = ""
) -> float:
    """Return 1 if the regular expression is found in the response, else 0. A dot matches a newline too.

    Where the prompt has opened the reasoning, the response is tried with that tag before it as well.
    """
    return float(any(re.search(pattern, text, re.DOTALL) for text in {response, open_reasoning + response}))


def length_reward(
    prompt: Prompt, response: str, row: dict[str, Any], target: int = 100, at_most: bool = False
) -> float:
    """Return 0 at `target` characters, and 1 less for each `target` away. With `at_most`, shorter also gets 0."""
    excess = len(response) - target
    return -(max(excess, 0) if at_most else abs(excess)) / max(target, 1)
