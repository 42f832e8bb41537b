"""Reasoning models set their reasoning apart from their answer with these tags and fields."""

from typing import NamedTuple

from stages.chat import Message


class Tags(NamedTuple):
    opening: str
    closing: str


TAGS = (
    Tags("<think>", "</think>"),
    Tags("<thinking>", "</thinking>"),
    Tags("<thought>", "</thought>"),
    Tags("<reasoning>", "</reasoning>"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("<|begin_of_thought|>", "<|end_of_thought|>"),
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("◁think▷", "◁/think▷"),  # Kimi
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Tags("<|channel>thought", "<channel|>"),  # Gemma
    Tags("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),  # gpt-oss
    Tags("<|content_thinking|>", "<|content_text|>"),  # Inkling
    Tags("to=self<|message|>", "to=user<|message|>"),  # Muse
)
FIELDS = ("reasoning_content", "reasoning", "thinking")  # the names that a message's reasoning goes by


def reasoning_field(message: Message) -> str | None:
    return next((name for name in FIELDS if message.get(name) and isinstance(message[name], str)), None)


def reasons_or_calls(message: Message) -> bool:
    return bool(reasoning_field(message) or message.get("tool_calls"))


def left_open(prompt: str) -> Tags | None:
    """Return the tags of the reasoning that a prompt has opened, if the response starts inside it."""
    end = prompt.rstrip()
    return next((tags for tags in TAGS if end.endswith(tags.opening)), None)


def has_reasoning(text: str) -> bool:
    return any(tag in text for tags in TAGS for tag in tags)


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning, and the answer that follows it. Reasoning that never ends has no answer."""
    for tags in TAGS:
        reasoning, closing, answer = text.rpartition(tags.closing)
        answer, opening, unfinished = answer.partition(tags.opening)
        if closing:
            return reasoning.strip().removeprefix(tags.opening).strip(), answer.strip()
        if opening:
            return unfinished.strip(), ""
    return "", text
