"""This module reads OpenAI's chat requests as Rota's messages, and writes a turn as OpenAI's reply."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from conf.schema import SamplingConfig
from stages.chat import Message
from stages.chat.grammars import Constraint
from stages.chat.reasoning import FIELDS
from stages.chat.stop_strings import LONGEST_STRING, MOST_STRINGS
from stages.rollout.conversation import Turn, TurnOptions

Json = dict[str, Any]
# These are for a provider's books and caches, and change no reply at OpenAI either.
LABELS = (
    *("model", "user", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)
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


class SentCall(BaseModel):
    id: str = ""
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[SentCall] | None = None
    tool_call_id: str | None = None


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: Function


class JsonSchema(BaseModel):
    value: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None  # the group's other responses are rollouts of their own
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    response_format: ResponseFormat | None = None

    def require_known_fields(self, sampling: SamplingConfig) -> None:
        """Raise `NotCarriedOut` for a field that would have no effect under the run's `sampling`."""
        decided: Json = {"top_k": sampling.top_k, "ignore_eos": sampling.ignore_eos}
        given = dict(self.model_extra or {})
        if sampling.top_p < 1:
            decided["top_p"], given["top_p"] = sampling.top_p, self.top_p
        if self._forces_a_call():  # the grammar allows just one
            given.pop("parallel_tool_calls", None)
        usual = USUAL | decided
        for name, value in given.items():
            if value is None or name in LABELS or (name in usual and value == usual[name]):
                continue
            fix = f"Leave it out, or set the run's sampling.{name} to it." if name in decided else "Leave it out."
            raise NotCarriedOut(f"Rota cannot carry out the request's `{name[:40]}`. {fix}")

    def options(self) -> TurnOptions:
        max_tokens = self.max_completion_tokens or self.max_tokens
        return TurnOptions(max_tokens, self._stop_strings(), self.temperature, self.top_p, self._constraint())

    def _forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    def _constraint(self) -> Constraint | None:
        """Return what `tool_choice` and `response_format` force. With a format, a reply may still call a tool."""
        functions = [tool.get("function") for tool in self.tools or () if self.tool_choice != "none"]
        tools: list[Json] = [one for one in functions if isinstance(one, dict) and "name" in one]
        if len(tools) < len(functions):
            raise ValueError("each of `tools` must be a function with a name")
        if isinstance(self.tool_choice, NamedChoice):
            tools = [tool for tool in tools if tool["name"] == self.tool_choice.function.name]
        if self._forces_a_call():
            if not tools:
                raise NotCarriedOut("The request's `tool_choice` asks for a tool that is not among its `tools`.")
            return Constraint(tools=tools)
        wanted = self.response_format
        if not wanted or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return Constraint({"type": "object"}, tools)
        if not wanted.json_schema:
            raise NotCarriedOut("The request's `response_format` has the type json_schema, but no `json_schema`.")
        return Constraint(wanted.json_schema.value, tools)

    def _stop_strings(self) -> list[str]:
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
    """Yield the turn as server-sent events. It comes in one piece, since its calls are known only at its end."""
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
    if turn.is_cut:
        return "length"
    return "tool_calls" if turn.message.get("tool_calls") else "stop"


def _usage(turn: Turn) -> Json:
    counts = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": turn.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
