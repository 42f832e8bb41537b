"""What the user's code returns, as bounded text or plain data."""

import ast
import math
from contextlib import suppress
from typing import Any

from conf.redaction import Redactor

LARGEST_ATTRIBUTES = 2**16  # characters, for each attribute of an environment


def bounded(text: str, limit: int) -> str:
    cut = text if len(text) <= limit else f"{text[:limit]} [cut: {len(text) - limit} more characters]"
    return cut.encode(errors="replace").decode()


def as_text(result: Any) -> str:
    """As in TRL, a list may be the parts of a message. Of those, only text can be shown."""
    parts = result if isinstance(result, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") in ("text", "image") for part in parts):
        return "".join(str(part.get("text", "[an image]")) for part in parts)
    return str(result)


def as_reward(value: Any, giver: str) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(reward := float(value)) or abs(reward) > 3e38:
        raise ValueError(f"{giver} gave {value!r:.200}, where a reward is a finite number or None")
    return reward


def plain_attributes(instance: Any, redactor: Redactor) -> dict[str, str]:
    """Those that can be written as Python literals, its properties among them. JSON would make a tuple a list."""
    attributes = {}
    for name in (name for name in dir(instance) if not name.startswith("__")):
        with suppress(Exception):
            text = ascii(redactor.mask(_plain(getattr(instance, name))))
            if len(text) <= LARGEST_ATTRIBUTES:
                ast.literal_eval(text)
                attributes[name] = text
    return attributes


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
