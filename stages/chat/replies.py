"""`Replies` parses sampled tokens into a message, with its reasoning, text and tool calls."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from stages.chat import Message, Unrenderable
from stages.chat.call_formats import CALL_MARKERS, MALFORMED, READERS, TAGGED, Parameters, Reader, ToolCall
from stages.chat.reasoning import FIELDS, TAGS, left_open, reasoning_field
from stages.chat.schemas import alternatives, dereferenced
from stages.chat.stop_strings import UNDECODABLE
from stages.chat.template import ASKED, CALL, TOOL, VALUE, called_function
from stages.chat.tokens import Chat
from stages.images.references import OPENING

Parsed = tuple[str, str, list[ToolCall]]  # the reasoning, the text and the calls
PROBE = ToolCall(TOOL, {"key": VALUE, "count": 7})
_PROPERTIES = {"key": {"type": "string", "description": "A key."}, "count": {"type": "integer", "description": "N."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
PROBE_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
PROMPT_TAIL = 64  # tokens, which hold all that a generation prompt has begun
# One of the several messages in a turn of gpt-oss.
CHANNEL = re.compile(r"<\|channel\|>(\w+)<\|message\|>(.*?)(?:<\|end\|>(?:<\|start\|>assistant)?|\Z)", re.DOTALL)
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Replies:
    """transformers parses a reply if the tokenizer has a `response_template`. Most have none."""

    def __init__(self, chat: Chat) -> None:
        assert chat.template
        self._chat, self._tokenizer, self._template = chat, chat.tokenizer, chat.template
        self._tags = [tags for tags in TAGS if tags.closing in chat.template.source]

    def require_calls(self) -> None:
        if not (getattr(self._tokenizer, "response_template", None) or self._reader):
            raise Unrenderable(
                f"the model's chat template writes tool calls in none of the ways of {', '.join(READERS)}. Name "
                "another with data.chat_template, or add transformers' `response_template` to tokenizer_config.json"
            )

    def read(self, context: Sequence[int], sampled: Sequence[int], tools: Sequence[Any] | None) -> Message:
        """Parse one reply. With no `tools`, whatever looks like a call stays text. The calls have no ids yet."""
        sampled = [token for token in sampled if token < len(self._tokenizer)]
        body = sampled[:-1] if sampled and sampled[-1] in self._chat.stop_ids else sampled
        tail = [token for token in context[-PROMPT_TAIL:] if token < len(self._tokenizer)]
        prompt, text = self._tokenizer.decode(tail), self._tokenizer.decode(body)
        reasoning, content, calls = self._split(prompt, text, self._reader if tools else None, tools or ())
        if tools and self._asks_transformers:
            parsed = self._by_transformers(context, sampled, tools)
            if parsed[2] or not calls:
                reasoning, content, calls = parsed
        for frame in self._frames:
            content = content.replace(frame, "")
        message: Message = {"role": "assistant", "content": content}
        if reasoning:
            message[FIELDS[0]] = reasoning
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in calls]
        return message

    def settled(
        self, context: Sequence[int], sampled: Sequence[int], has_tools: bool, stop: Sequence[str]
    ) -> tuple[str, str]:
        """Return how the reasoning and the text of an unfinished reply will begin, whatever is sampled next."""
        if has_tools and self._asks_transformers:  # its patterns may change any part of the text
            return "", ""
        known = len(self._tokenizer)
        body = [token for token in sampled if token < known]
        # SentencePiece garbles a whole run of bytes if a later one is no UTF-8.
        while body and BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(body[-1]) or ""):
            body.pop()
        prompt = self._tokenizer.decode([token for token in context[-PROMPT_TAIL:] if token < known])
        text = self._tokenizer.decode(body).rstrip(UNDECODABLE)
        if "<|channel|>" in self._template.source:
            text = _without_a_start(_before(text, ["to="]) if has_tools else text, ["<|end|>"])
            if not CHANNEL.search(text):
                return "", ""
        elif any(tags.opening.startswith(text.lstrip()) for tags in (*self._tags, left_open(prompt)) if tags):
            return "", ""
        reasoning, content, _ = self._split(prompt, text, None, ())
        if has_tools and self._reader is READERS["Llama"] and content.lstrip().startswith(("{", "[")):
            content = ""
        markers = [*self._frames, *stop, *(CALL_MARKERS if has_tools else ()), OPENING]
        reasoning = _before(reasoning, [OPENING])  # a text that spells an image's reference is replaced
        return _without_a_start(reasoning, [tags.closing for tags in TAGS]), _before(content, markers)

    @property
    def _asks_transformers(self) -> bool:
        """Return whether transformers reads calls. It would merge two arguments in tags where one is not closed."""
        return bool(getattr(self._tokenizer, "response_template", None)) and self._reader not in TAGGED

    def _split(self, prompt: str, text: str, reader: Reader | None, tools: Sequence[Any]) -> Parsed:
        """Return the reasoning, the text and the calls. A call inside the reasoning does not count."""
        if "<|channel|>" in self._template.source:
            text, calls = reader(text, _parameters(tools)) if reader else (text, [])
            parts = CHANNEL.findall(text) or [("final", text)]
            thoughts = "\n".join(body for channel, body in parts if channel == "analysis")
            return thoughts, "\n".join(body for channel, body in parts if channel != "analysis"), calls
        reasoning = ""
        tags = left_open(prompt) or next((tags for tags in self._tags if text.lstrip().startswith(tags.opening)), None)
        if tags:
            reasoning, _, text = text.lstrip().removeprefix(tags.opening).partition(tags.closing)
            text = text.lstrip()
        return reasoning.strip(), *(reader(text, _parameters(tools)) if reader else (text, []))

    def _by_transformers(self, context: Sequence[int], sampled: list[int], tools: Sequence[Any]) -> Parsed:
        try:
            prefix = [token for token in context if token < len(self._tokenizer)]
            parsed = self._tokenizer.parse_response(sampled, prefix=prefix, tools=list(tools))
            functions = map(called_function, parsed.get("tool_calls") or ())
            calls = [ToolCall(str(one["name"]), dict(one.get("arguments") or {})) for one in functions]
            return parsed.get(reasoning_field(parsed), ""), parsed.get("content") or "", calls
        except MALFORMED:
            return "", self._chat.decode(sampled), []

    @cached_property
    def _reader(self) -> Reader | None:
        """Return the first reader that reads back a call which the template has written."""
        asked = [{**ASKED[0], "tools": PROBE_TOOLS}]
        calling = {"role": "assistant", "content": "", "tool_calls": [{**CALL, "function": PROBE._asdict()}]}
        try:
            prompt, (text, _) = self._template.prompt(asked), self._chat.response_text(asked, calling)
        except Unrenderable:
            return None
        suits = (reader for reader in READERS.values() if self._split(prompt, text, reader, PROBE_TOOLS)[2] == [PROBE])
        return next(suits, None)

    @cached_property
    def _frames(self) -> list[str]:
        return self._chat.token_texts(self._chat.structure)


def _before(text: str, markers: Sequence[str]) -> str:
    """Return `text` up to the first place at which one of `markers` begins, or may be beginning."""
    return _without_a_start(text[: min((text.find(one) for one in markers if one in text), default=None)], markers)


def _without_a_start(text: str, markers: Sequence[str]) -> str:
    """Return `text` without what may yet be taken off its end: whitespace, and the start of one of `markers`."""
    starts = [one[:size] for one in markers for size in range(1, len(one))]
    while size := max([len(text) - len(text.rstrip()), *(len(start) for start in starts if text.endswith(start))]):
        text = text[:-size]
    return text


def _parameters(tools: Sequence[Any]) -> Parameters:
    parameters: Parameters = {}
    for function in map(called_function, tools):
        root = function.get("parameters") or {}
        properties = dereferenced(root, root).get("properties") or {}
        parameters[function["name"]] = {key: alternatives(own, root) for key, own in properties.items()}
    return parameters
