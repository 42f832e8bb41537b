"""`Refusal` is the error that every layer raises for input that it will not start on."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(Exception):
    """A `Refusal` names bad settings, data or resources, and the fix. The exit status is 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names) or '(none)'}."
