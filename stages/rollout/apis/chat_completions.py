"""This module reads the requests of OpenAI's Chat Completions, and writes their replies."""

import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from stages.chat import Message
from stages.chat.reasoning import FIELDS
from stages.rollout.apis.images import Detail, ImagePart, data_url, joined
from stages.rollout.apis.request import (
    AgentRequest,
    Fields,
    Json,
    NotCarriedOut,
    Switch,
    ToolMode,
    constraint_of,
    openai_tool_mode,
    require_the_runs_sampling,
    stop_strings,
    tool_call,
)
from stages.rollout.apis.writer import Kind, ReplyWriter, arguments_text, openai_error
from stages.rollout.conversation import Turn, TurnOptions, TurnRules

USUAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), 0),
    **{"repetition_penalty": 1, "logprobs": False, "logit_bias": {}},
    **{"modalities": ["text"], "add_generation_prompt": True},
}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str
    detail: Detail = None


class ImageUrlPart(ImagePart):
    type: Literal["image_url"]
    image_url: ImageUrl

    def take_base64(self) -> str:
        url, self.image_url.url = self.image_url.url, ""
        return data_url(url)


class Function(BaseModel):
    name: str
    arguments: str | Json = "{}"


class SentCall(BaseModel):
    id: str = ""
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImageUrlPart, Field(discriminator="type")]] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[SentCall] | None = None
    tool_call_id: str | None = None

    def as_message(self) -> Message:
        content = self.content or ""
        message: Message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else joined((part.text for part in content), ""),
            **self.model_dump(include={"reasoning_content", "name", "tool_call_id"}, exclude_none=True),
        }
        if calls := self.tool_calls:
            message["tool_calls"] = [tool_call(one.id, one.function.name, one.function.arguments) for one in calls]
        return message


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: Function


class JsonSchema(BaseModel):
    value: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def forced_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise NotCarriedOut("The request's `response_format` has the type json_schema, but no `json_schema`.")
        return self.json_schema.value


class ChatRequest(Fields):
    model: Any = None
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: ToolMode | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None  # the group's other responses are rollouts of their own
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None

    def read(self, rules: TurnRules) -> AgentRequest:
        self.refuse_others(usual=USUAL)
        require_the_runs_sampling(rules.sampling, top_p=self.top_p, top_k=self.top_k, ignore_eos=self.ignore_eos)
        mode = openai_tool_mode(self.tool_choice, self.parallel_tool_calls)
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None
        tools = [] if mode == "none" else self.tools or []
        if not all(isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in tools):
            raise ValueError("each of `tools` must be a function with a name")
        schema = self.response_format.forced_schema() if self.response_format else None
        stop = stop_strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop or [])
        max_tokens, constraint = (
            self.max_completion_tokens or self.max_tokens,
            constraint_of(tools, mode, named, schema),
        )
        arguments = self.chat_template_kwargs or {}
        switches = [Switch(f"chat_template_kwargs.{name}", name, value) for name, value in arguments.items()]
        if self.reasoning_effort:
            switches.append(Switch.of_effort("reasoning_effort", self.reasoning_effort, default="medium"))
        options = TurnOptions(max_tokens, stop, self.temperature, self.top_p, constraint)
        return AgentRequest([message.as_message() for message in self.messages], tools, options, switches)


class ChatWriter(ReplyWriter):
    def __init__(self, request: ChatRequest) -> None:
        super().__init__(bool(request.stream))
        self._streams_usage = (request.stream_options or {}).get("include_usage")
        name = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": request.model or "policy"}

    def failure(self, message: str) -> str:
        return f"data: {json.dumps(openai_error(500, message, 'server_error'))}\n\n"

    def _begin(self, prompt_tokens: int) -> list[str]:
        return [self._delta({"role": "assistant", "content": ""})]

    def _add(self, kind: Kind, text: str) -> list[str]:
        return [self._delta({FIELDS[0] if kind == "reasoning" else "content": text})]

    def _end(self, turn: Turn) -> list[str]:
        message = {name: turn.message[name] for name in ("role", "content", FIELDS[0]) if name in turn.message}
        events, reason = [], "length" if turn.is_cut else "stop"
        for index, call in enumerate(turn.message.get("tool_calls", ())):
            sent = {**call, "function": {**call["function"], "arguments": arguments_text(call)}}
            events.append(self._delta({"tool_calls": [{"index": index, **sent}]}))
            message.setdefault("tool_calls", []).append(sent)
            message["content"], reason = message["content"] or None, "tool_calls"
        usage = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": turn.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        self.reply = self._head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        events.append(self._delta({}, reason))
        if self._streams_usage:
            events.append(self._chunk(choices=[], usage=usage))
        return [*events, "data: [DONE]\n\n"]

    def _delta(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk'} | fields)}\n\n"
