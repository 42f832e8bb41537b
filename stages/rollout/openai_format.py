"""OpenAI's chat completions, to and from Rota's messages."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stages.chat import Message
from stages.chat.reasoning import FIELDS
from stages.chat.stop_strings import LONGEST_STRING, MOST_STRINGS
from stages.rollout.conversation import Turn

Json = dict[str, Any]
# These are for a provider's books and caches, and change no reply at OpenAI either.
LABELS = (
    *("model", "user", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)
OVERRULED = ("temperature", "response_format")
# With these values, a field asks for what happens anyway.
USUAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), 0),
    **{"repetition_penalty": 1, "logprobs": False, "logit_bias": {}, "parallel_tool_calls": True},
    **{"modalities": ["text"], "add_generation_prompt": True},
}


class NotCarriedOut(Exception):
    """A request has a field that would have no effect."""


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Function(BaseModel):
    name: str
    arguments: str | Json = "{}"


class ToolCall(BaseModel):
    id: str = ""
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None  # the group's other responses are rollouts of their own
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None

    def require_known_fields(self, sampling: Json) -> None:
        """Raise `NotCarriedOut` for a field that asks for something else than the run's `sampling` does."""
        usual = USUAL | sampling
        for name, value in (self.model_extra or {}).items():
            if value is None or name in (*LABELS, *OVERRULED) or (name in usual and value == usual[name]):
                continue
            fix = f"Leave it out, or set the run's sampling.{name} to it." if name in sampling else "Leave it out."
            raise NotCarriedOut(f"Rota cannot carry out the request's `{name[:40]}`. {fix}")

    def ignored(self) -> list[str]:
        """The fields that ask for something which does not happen."""
        names = [name for name in OVERRULED if (self.model_extra or {}).get(name) is not None]
        return names + ["tool_choice"] * (self.tool_choice not in (None, "auto", "none"))

    def stop_strings(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(strings) > MOST_STRINGS or not all(0 < len(string) <= LONGEST_STRING for string in strings):
            raise ValueError(f"`stop` takes up to {MOST_STRINGS} texts of 1 to {LONGEST_STRING} characters")
        return strings

    def as_messages(self) -> list[Message]:
        messages = list(map(_as_message, self.messages))
        names: dict[str, str] = {}  # gpt-oss heads a result with its tool's name, which OpenAI's format leaves out
        for message in messages:
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
        if self.tools and self.tool_choice != "none":
            if not all(isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in self.tools):
                raise ValueError("each of `tools` must be a function with a name")
            messages[0]["tools"] = self.tools
        if self.chat_template_kwargs:
            messages[0]["chat_template_kwargs"] = self.chat_template_kwargs
        return messages


def _as_message(given: ChatMessage) -> Message:
    content = given.content or ""
    message: Message = {
        "role": "system" if given.role == "developer" else given.role,
        "content": content if isinstance(content, str) else "".join(part.text for part in content),
        **given.model_dump(include={"reasoning_content", "name", "tool_call_id"}, exclude_none=True),
    }
    for call in given.tool_calls or ():
        arguments = call.function.arguments
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        function = {"name": call.function.name, "arguments": parsed}
        message.setdefault("tool_calls", []).append({"type": "function", "function": function, "id": call.id})
    return message


def completion(request: ChatRequest, turn: Turn) -> Json:
    choice = {"index": 0, "message": _as_sent(turn.message), "finish_reason": _finish_reason(turn), "logprobs": None}
    return _head(request, "chat.completion") | {"choices": [choice], "usage": _usage(turn)}


def events(request: ChatRequest, turn: Turn) -> Iterator[str]:
    """The turn comes in one piece, since its calls are known only at its end."""
    head, delta = _head(request, "chat.completion.chunk"), _as_sent(turn.message)
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(turn)}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(turn)})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _as_sent(message: Message) -> Json:
    sent = {name: message[name] for name in ("role", "content", FIELDS[0]) if name in message}
    for call in message.get("tool_calls", ()):
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        sent.setdefault("tool_calls", []).append({**call, "function": function})
        sent["content"] = message["content"] or None
    return sent


def _head(request: ChatRequest, kind: str) -> Json:
    model = (request.model_extra or {}).get("model") or "policy"
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _finish_reason(turn: Turn) -> str:
    return "length" if turn.is_cut else "tool_calls" if turn.message.get("tool_calls") else "stop"


def _usage(turn: Turn) -> Json:
    counts = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": turn.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
