"""These functions prepare a sample's texts for a page: as messages, and as excerpts with a search's hits marked."""

import re
from typing import Any, NamedTuple

from flows.report.sample_rows import Sample, as_text, prompt_text
from flows.view.sample_files import texts
from stages.images.messages import with_given_images
from stages.images.references import without_images

LONGEST_PROMPT, LONGEST_RESPONSE = 300, 700
Marked = list[tuple[str, bool]]  # the parts of a text, and whether each is a hit


class Turn(NamedTuple):
    role: str
    text: str  # with the references of the images that the policy was given


class Excerpts(NamedTuple):
    prompt: Marked
    response: Marked
    elsewhere: Marked  # the hit, if it is in neither, such as in a tool's result or the data's row


def excerpts_of(sample: Sample, searched: str = "") -> Excerpts:
    asked = without_images(prompt_text(sample.get("prompt", "")))
    prompt = _marked(asked, searched, LONGEST_PROMPT, from_the_end=True)
    response = _marked(as_text(sample.get("response", "")), searched, LONGEST_RESPONSE)
    elsewhere: Marked = []
    if searched and not any(is_hit for _, is_hit in (*prompt, *response)):
        holder = next((text for text in texts(sample) if searched.lower() in text.lower()), "")
        elsewhere = _marked(holder, searched, LONGEST_PROMPT)
    return Excerpts(prompt, response, elsewhere)


def turns_of(content: Any, role: str) -> list[Turn]:
    """Return a list of messages as turns. A plain text is one turn of `role`."""
    if not isinstance(content, list):
        return [Turn(role, without_images(as_text(content)))]
    turns = []
    for message in with_given_images(content):
        rest = {name: value for name, value in message.items() if name not in ("role", "content") and value}
        lines = [as_text(message.get("content") or ""), *(f"{name}: {as_text(value)}" for name, value in rest.items())]
        turns.append(Turn(str(message.get("role")), "\n".join(filter(None, lines))))
    return turns


def _marked(text: str, searched: str, longest: int, from_the_end: bool = False) -> Marked:
    pattern = re.compile(f"({re.escape(searched)})", re.IGNORECASE)
    hit = pattern.search(text) if searched else None
    start = max(len(text) - longest, 0)
    if hit:
        start = min(start, max(hit.start() - longest // 3, 0))
    elif not from_the_end:
        start = 0
    parts = pattern.split(text[start : start + longest]) if hit else [text[start : start + longest]]
    marked = [(part, number % 2 == 1) for number, part in enumerate(parts) if part]
    if start:
        marked.insert(0, ("… ", False))
    if start + longest < len(text):
        marked.append((" …", False))
    return marked
