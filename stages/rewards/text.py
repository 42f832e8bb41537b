"""The built-in rewards that look only at the response's text."""

import re
from typing import Any

from stages.chat import Prompt


def format_reward(
    prompt: Prompt, response: str, row: dict[str, Any], pattern: str = r"\A\s*<think>.+?</think>\s*\S"
) -> float:
    """1 if the regular expression is found in the response, else 0. A dot matches a newline too."""
    return float(re.search(pattern, response, re.DOTALL) is not None)


def length_reward(
    prompt: Prompt, response: str, row: dict[str, Any], target: int = 100, at_most: bool = False
) -> float:
    """0 at `target` characters, and 1 less for each `target` away. With `at_most`, a shorter response gets 0 too."""
    excess = len(response) - target
    return -(max(excess, 0) if at_most else abs(excess)) / max(target, 1)
