"""This module reads the requests of Anthropic's Messages, and writes their replies."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from stages.chat import Message
from stages.chat.reasoning import FIELDS
from stages.images.files import BadImage
from stages.rollout.apis.images import NOT_FETCHED, ImagePart, joined
from stages.rollout.apis.request import (
    LABELS,
    AgentRequest,
    Fields,
    Json,
    NotCarriedOut,
    Switch,
    ToolMode,
    as_turns,
    constraint_of,
    function_tool,
    require_the_runs_sampling,
    sealed,
    stop_strings,
    tool_call,
    unsealed,
)
from stages.rollout.apis.writer import Kind, ReplyWriter, arguments_text, ends_early, named_event
from stages.rollout.conversation import Turn, TurnOptions, TurnRules

# Claude Code changes this line from request to request, so that each would begin a new sequence.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
AS_BLOCKS = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given or [])


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ImageSource(BaseModel):
    type: Literal["base64", "url", "file"]
    data: str = ""


class ImageBlock(ImagePart):
    type: Literal["image"]
    source: ImageSource

    def take_base64(self) -> str:
        if self.source.type != "base64":
            raise BadImage(NOT_FETCHED)
        data, self.source.data = self.source.data, ""
        return data


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str | None = None


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


ResultPart = TextBlock | ImageBlock | ToolReference


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[ResultPart, Field(discriminator="type")]], AS_BLOCKS] = []
    is_error: bool | None = None


class ToolAddition(BaseModel):
    type: Literal["tool_addition"]
    tool: Json


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolAddition


class Format(BaseModel):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class SentMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, Field(discriminator="type")]], AS_BLOCKS]
    output_config: OutputConfig | None = None

    def as_pieces(self, tools: Mapping[str, "Tool"]) -> Iterator[Message]:
        if self.role == "assistant":  # an empty reply is a turn too
            yield {"role": "assistant"}
        for block in self.content:
            if isinstance(block, TextBlock | ImageBlock):
                yield {"role": self.role, "content": block.text}
            elif isinstance(block, ThinkingBlock):
                yield {"role": "assistant", FIELDS[0]: block.thinking or unsealed(block.signature)}
            elif isinstance(block, ToolUseBlock):
                yield {"role": "assistant", "tool_calls": [tool_call(block.id, block.name, block.input)]}
            elif isinstance(block, ToolAddition):
                yield {"role": self.role, "content": _definition(tools, block.tool.get("name"))}
            else:
                texts = [
                    _definition(tools, one.tool_name) if one.type == "tool_reference" else one.text
                    for one in block.content
                ]
                text = joined(texts, "\n")
                content = str({"error": text}) if block.is_error else text
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class Tool(Fields):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None  # if so, the policy reads of the tool only where a message refers to it

    def as_function(self) -> Json:
        if self.type not in (None, "custom"):
            raise NotCarriedOut.of(f"tools.{self.type}", "It has only tools with an `input_schema`.")
        if not self.name:
            raise ValueError("each of `tools` must have a name")
        self.refuse_others("tools.", labels=(*LABELS, "strict", "eager_input_streaming"))
        return function_tool(self.name, self.description, self.input_schema)


def _definition(tools: Mapping[str, Tool], name: Any) -> str:
    if not (isinstance(name, str) and name in tools):
        raise ValueError("a message refers to a tool that is not among its `tools`")
    return f"You may now call this tool: {json.dumps(tools[name].as_function()['function'], ensure_ascii=False)}"


class ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: Literal["adaptive", "enabled", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class ContextManagement(BaseModel):
    edits: list[Json] = Field(default_factory=list)


class MessagesRequest(Fields):
    model: Any = None
    messages: list[SentMessage] = Field(min_length=1)
    system: Annotated[list[TextBlock], AS_BLOCKS] = Field(default_factory=list)
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = None
    stream: bool | None = None

    def read(self, rules: TurnRules) -> AgentRequest:
        self.refuse_others()
        require_the_runs_sampling(rules.sampling, top_p=self.top_p, top_k=self.top_k)
        for edit in self.context_management.edits if self.context_management else ():
            if not (
                str(edit.get("type")).startswith("clear_thinking") and edit.get("keep") in ("all", {"type": "all"})
            ):
                raise NotCarriedOut.of("context_management")
        choice = self.tool_choice or ToolChoice(type="auto")
        mode = MODES[choice.type]
        if choice.disable_parallel_tool_use and mode == "auto":  # only a grammar allows just one call
            raise NotCarriedOut.of("tool_choice.disable_parallel_tool_use")
        tools = [tool.as_function() for tool in self.tools or () if mode != "none" and not tool.defer_loading]
        schema = self.output_config.format.value if self.output_config and self.output_config.format else None
        constraint = constraint_of(tools, mode, choice.name if choice.type == "tool" else None, schema)
        stop = stop_strings("stop_sequences", self.stop_sequences or [])
        options = TurnOptions(self.max_tokens, stop, self.temperature, self.top_p, constraint)
        return AgentRequest(self._turns(), tools, options, [*self._effort(), *self._thinking(rules)])

    def _turns(self) -> list[Message]:
        system = [BILLING_LINE.sub("", block.text) for block in self.system]
        pieces = [{"role": "system", "content": text} for text in system if text]
        tools = {tool.name: tool for tool in self.tools or ()}
        turns = as_turns(pieces + [piece for message in self.messages for piece in message.as_pieces(tools)])
        if not turns:
            raise ValueError("`messages` have no content")
        return turns

    def require_a_new_turn(self) -> None:
        if self.messages[-1].role == "assistant":
            raise NotCarriedOut.of("messages", "Its last one is the assistant's, and a reply cannot be prefilled.")

    def _effort(self) -> list[Switch]:
        """Return the request's effort. A system message may have changed it."""
        configs = list(filter(None, [self.output_config, *(message.output_config for message in self.messages)]))
        for config in configs:
            config.refuse_others("output_config.")
        efforts = [config.effort for config in configs if config.effort]
        return [Switch.of_effort("output_config.effort", effort, default="high") for effort in efforts[-1:]]

    def _thinking(self, rules: TurnRules) -> list[Switch]:
        if not self.thinking:
            return []
        self.thinking.refuse_others("thinking.")
        longest = min(filter(None, [self.max_tokens, rules.turn_tokens, rules.new_tokens]))
        if (self.thinking.budget_tokens or longest) < longest - 1:  # the token that ends the reasoning is the last
            raise NotCarriedOut.of("thinking.budget_tokens", "Set rollout.max_turn_tokens to at most that.")
        if self.thinking.type == "adaptive":
            return []
        return [Switch("thinking", "enable_thinking", self.thinking.type == "enabled")]


class MessagesWriter(ReplyWriter):
    KEEP_ALIVE = named_event("ping")

    def __init__(self, request: MessagesRequest) -> None:
        super().__init__(bool(request.stream))
        self._shows_thinking = not (request.thinking and request.thinking.display == "omitted")
        self._blocks: list[Json] = []
        self._open: Kind | None = None  # of the last block, while its text may grow
        self._text = ""
        self.reply = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self.reply |= {"model": request.model or "policy", "content": self._blocks}
        self.reply |= {"stop_reason": None, "stop_sequence": None}

    def failure(self, message: str) -> str:
        return named_event("error", error=anthropic_error(500, message, "")["error"])

    def _begin(self, prompt_tokens: int) -> list[str]:
        self.reply["usage"] = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [named_event("message_start", message=self.reply)]

    def _add(self, kind: Kind, text: str) -> list[str]:
        name, events = "text" if kind == "content" else "thinking", []
        if kind != self._open:
            block = {"type": name, name: ""} | ({"signature": ""} if kind == "reasoning" else {})
            events = [*self._close_text(), self._start(block)]
            self._open, self._text = kind, ""
        self._text += text
        if kind == "content" or self._shows_thinking:
            self._blocks[-1][name] = self._text
            events.append(self._delta(f"{name}_delta", **{name: text}))
        return events

    def _end(self, turn: Turn) -> list[str]:
        events, calls = self._close_text(), turn.message.get("tool_calls", ())
        for call in calls:
            events.append(
                self._start({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}})
            )
            self._blocks[-1]["input"] = call["function"]["arguments"]
            events += [self._delta("input_json_delta", partial_json=arguments_text(call)), self._stop()]
        ending: Json = {"stop_reason": "end_turn", "stop_sequence": None}
        if ends_early(turn):
            ending["stop_reason"] = "max_tokens"
        elif calls:
            ending["stop_reason"] = "tool_use"
        elif turn.stop_string:
            ending = {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_string}
        self.reply |= ending
        self.reply["usage"]["output_tokens"] = turn.completion_tokens
        closing = named_event("message_delta", delta=ending, usage=self.reply["usage"])
        return [*events, closing, named_event("message_stop")]

    def _close_text(self) -> list[str]:
        kind, self._open = self._open, None
        if kind != "reasoning":
            return [self._stop()] if kind else []
        self._blocks[-1]["signature"] = signature = sealed(self._text)
        return [self._delta("signature_delta", signature=signature), self._stop()]

    def _start(self, block: Json) -> str:
        self._blocks.append(block)
        return named_event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _delta(self, kind: str, **fields: str) -> str:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _stop(self) -> str:
        return named_event("content_block_stop", index=len(self._blocks) - 1)


def anthropic_error(status: int, message: str, code: str) -> Json:
    return {"type": "error", "error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}
