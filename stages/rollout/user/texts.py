"""What the user's code returns, as bounded text or a reward."""

import math
from typing import Any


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
