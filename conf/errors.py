"""The error that every layer raises for input it will not start on."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(Exception):
    """Bad settings, data or resources. The message names the cause and the fix; the exit status is 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right one."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names) or '(none)'}."
