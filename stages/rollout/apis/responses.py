"""This module reads the requests of OpenAI's Responses, and writes their replies."""

import secrets
import time
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from stages.chat import Message
from stages.chat.reasoning import FIELDS
from stages.rollout.apis.images import Detail, ImagePart, data_url, joined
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
    openai_tool_mode,
    require_the_runs_sampling,
    sealed,
    tool_call,
    unsealed,
)
from stages.rollout.apis.writer import Kind, ReplyWriter, arguments_text, ends_early, named_event
from stages.rollout.conversation import Turn, TurnOptions, TurnRules

USUAL = {
    "background": False,
    "truncation": "disabled",
    "top_logprobs": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
SEALED_REASONING = "reasoning.encrypted_content"
# A chat template knows only functions, so a custom tool becomes one with a single text.
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class InputImage(ImagePart):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = None

    def take_base64(self) -> str:
        url, self.image_url = self.image_url, ""
        return data_url(url)


Content = str | list[Annotated[TextPart | InputImage, Field(discriminator="type")]]


def _text(content: Content | list[TextPart] | None) -> str:
    return content if isinstance(content, str) else joined((part.text for part in content or ()), "\n\n")


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def as_piece(self) -> Message:
        return {"role": "system" if self.role == "developer" else self.role, "content": _text(self.content)}


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None
    encrypted_content: str | None = None

    def as_piece(self) -> Message:
        reasoning = _text(self.content) or unsealed(self.encrypted_content) or _text(self.summary)
        return {"role": "assistant", FIELDS[0]: reasoning}


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def as_piece(self) -> Message:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        call = tool_call(self.call_id, _full_name(self.namespace, self.name), arguments)
        return {"role": "assistant", "tool_calls": [call]}


class OutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def as_piece(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_types(given: Any) -> Any:
    """Write out the short forms of `input`: a text, and messages and references with no `type`."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return items
    return [{"type": "message" if "role" in item else "item_reference"} | item for item in items]


Item = MessageItem | ReasoningItem | CallItem | OutputItem
ITEM: TypeAdapter[Item] = TypeAdapter(Item)
Input = Annotated[list[Annotated[Item | ItemReference, Field(discriminator="type")]], BeforeValidator(_with_types)]


@dataclass
class StoredResponses:
    """`StoredResponses` holds what one rollout's later requests may refer to, by id."""

    histories: dict[str, list[Item]] = field(default_factory=dict)  # each response's input and output
    items: dict[str, Item] = field(default_factory=dict)


class Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: list["Tool"] = Field(default_factory=list)

    def as_function(self, namespace: "Tool | None") -> Json:
        if self.type not in ("function", "custom"):
            fix = 'Set web_search="disabled" in Codex.' if self.type == "web_search" else "Leave it out."
            raise NotCarriedOut.of(f"tools.{self.type}", f"It has only functions and custom tools. {fix}")
        if not self.name:
            raise ValueError("each of `tools` must have a name")
        self.refuse_others("tools.", {"defer_loading": False})
        texts = [namespace.description if namespace else None, self.description]
        if grammar := (self.format or {}).get("definition"):
            texts.append(f"The input follows this grammar:\n{grammar}")
        name = _full_name(namespace.name if namespace else None, self.name)
        parameters = CUSTOM_PARAMETERS if self.type == "custom" else self.parameters
        return function_tool(name, "\n\n".join(filter(None, texts)), parameters)


class NamedChoice(BaseModel):
    type: Literal["function", "custom"]
    name: str


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    value: Json | None = Field(None, alias="schema")

    def forced_schema(self) -> Json | None:
        if self.type == "json_schema" and self.value is None:
            raise NotCarriedOut("The request's `text.format` has the type json_schema, but no `schema`.")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.value}[self.type]


class Text(Fields):
    format: Format | None = None


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(Fields):
    model: Any = None
    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    stream: bool | None = None

    def read(self, rules: TurnRules, stored: StoredResponses) -> AgentRequest:
        text, reasoning = self.text or Text(), self.reasoning or Reasoning()
        self.refuse_others(usual=USUAL, labels=(*LABELS, "stream_options"))
        text.refuse_others("text.", {"verbosity": "medium"})
        reasoning.refuse_others("reasoning.")
        require_the_runs_sampling(rules.sampling, top_p=self.top_p)
        for name in set(self.include or ()) - {SEALED_REASONING}:
            raise NotCarriedOut.of(f"include.{name}")
        mode = openai_tool_mode(self.tool_choice, self.parallel_tool_calls)
        named = self.tool_choice.name if isinstance(self.tool_choice, NamedChoice) else None
        offered = {} if mode == "none" else self.tools_by_name()
        forced = [tool for name, (tool, _) in offered.items() if mode == "required" and named in (None, name)]
        if any("definition" in (tool.format or {}) for tool in forced):
            raise NotCarriedOut.of("tool_choice", "A custom tool's grammar cannot be forced.")
        tools = [tool.as_function(namespace) for tool, namespace in offered.values()]
        constraint = constraint_of(tools, mode, named, text.format.forced_schema() if text.format else None)
        pieces = [item.as_piece() for item in self.history(stored)]
        if self.instructions:
            pieces.insert(0, {"role": "system", "content": self.instructions})
        if not pieces:
            raise ValueError("`input` is empty")
        switches = (
            [Switch.of_effort("reasoning.effort", reasoning.effort, default="medium")] if reasoning.effort else []
        )
        options = TurnOptions(self.max_output_tokens, (), self.temperature, self.top_p, constraint)
        return AgentRequest(as_turns(pieces), tools, options, switches)

    def history(self, stored: StoredResponses) -> list[Item]:
        """Return the items of the previous response, and then the request's own."""
        try:
            earlier = stored.histories[self.previous_response_id] if self.previous_response_id else []
            return earlier + [stored.items[one.id] if isinstance(one, ItemReference) else one for one in self.input]
        except KeyError as missing:
            raise NotCarriedOut(
                f"The request's `previous_response_id` or `item_reference` is {str(missing)[:60]}, "
                "which this rollout has not stored."
            ) from None

    def tools_by_name(self) -> dict[str, tuple[Tool, Tool | None]]:
        """Return each tool with its namespace, by the name under which the policy calls it."""
        found: dict[str, tuple[Tool, Tool | None]] = {}
        for tool in self.tools or ():
            if tool.type == "namespace":
                found |= {_full_name(tool.name, one.name): (one, tool) for one in tool.tools}
            else:
                found[tool.name or tool.type] = tool, None
        return found


class _TextForm(NamedTuple):
    """A `_TextForm` says where an output item keeps a text, and what the events of that text are called."""

    parts: str  # the item's field
    part_type: str
    part_events: str
    text_events: str


ANSWER = _TextForm("content", "output_text", "content_part", "output_text")
THOUGHTS = _TextForm("content", "reasoning_text", "content_part", "reasoning_text")
SUMMARY = _TextForm("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class ResponsesWriter(ReplyWriter):
    def __init__(self, request: ResponsesRequest, stored: StoredResponses) -> None:
        super().__init__(bool(request.stream))
        self._request, self._stored, self._numbers = request, stored, count()
        self._of_reasoning = SUMMARY if request.reasoning and request.reasoning.summary else THOUGHTS
        self._output: list[Json] = []
        self._open: _TextForm | None = None  # of the last item, while its text may grow
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "model": "policy"}
        echoed = request.model_dump(exclude={"input", "include", "stream"}, exclude_unset=True, by_alias=True)
        self.reply = defaults | {name: value for name, value in echoed.items() if value is not None}
        self.reply |= {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self.reply |= {"status": "in_progress", "output": self._output, "error": None, "incomplete_details": None}

    def failure(self, message: str) -> str:
        self.reply |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        return self._event("failed", response=self.reply)

    def _begin(self, prompt_tokens: int) -> list[str]:
        return [self._event(name, response=self.reply) for name in ("created", "in_progress")]

    def _add(self, kind: Kind, text: str) -> list[str]:
        form = ANSWER if kind == "content" else self._of_reasoning
        events = [] if form == self._open else self._close_text() + self._open_text(form)
        self._output[-1][form.parts][0]["text"] += text
        return [*events, self._text_event(form, "delta", delta=text)]

    def _end(self, turn: Turn) -> list[str]:
        calls, status = turn.message.get("tool_calls", ()), "incomplete" if ends_early(turn) else "completed"
        events = [] if calls or turn.message["content"] else self._close_text() + self._open_text(ANSWER)
        events += self._close_text(status)
        for call in calls:
            events += self._call(call)
        usage: Json = {"input_tokens": turn.prompt_tokens, "output_tokens": turn.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        self.reply |= {"status": status, "usage": usage}
        if ends_early(turn):
            self.reply["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._request.store is not False:
            items = {item["id"]: ITEM.validate_python(item) for item in self._output}
            self._stored.items |= items
            self._stored.histories[self.reply["id"]] = [*self._request.history(self._stored), *items.values()]
        return [*events, self._event(status, response=self.reply)]

    def _open_text(self, form: _TextForm) -> list[str]:
        self._open = form
        part: Json = {"type": form.part_type, "text": ""}
        if form == ANSWER:
            added = self._add_item("msg", type="message", role="assistant", content=[])
            part |= {"annotations": [], "logprobs": []}
        else:
            added = self._add_item("rs", type="reasoning", summary=[], content=[])
        self._output[-1][form.parts].append(part)
        return [added, self._item_event(f"{form.part_events}.added", part=part, **{f"{form.parts}_index": 0})]

    def _close_text(self, status: str = "completed") -> list[str]:
        form, self._open = self._open, None
        if not form:
            return []
        (part,) = self._output[-1][form.parts]
        if form != ANSWER and SEALED_REASONING in (self._request.include or ()):
            self._output[-1]["encrypted_content"] = sealed(part["text"])
        return [
            self._text_event(form, "done", text=part["text"]),
            self._item_event(f"{form.part_events}.done", part=part, **{f"{form.parts}_index": 0}),
            self._close_item(status),
        ]

    def _call(self, call: Json) -> list[str]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tool, namespace = self._request.tools_by_name().get(name, (None, None))
        fields = {"call_id": call["id"], "name": name}
        if tool and namespace:
            fields |= {"name": tool.name, "namespace": namespace.name}
        prefix, kind, key, text = "fc", "function_call", "arguments", arguments_text(call)
        if tool and tool.type == "custom":
            prefix, kind, key = "ctc", "custom_tool_call", "input"
            text = arguments["input"] if isinstance(arguments.get("input"), str) else text
        added = self._add_item(prefix, type=kind, **fields, **{key: ""})
        self._output[-1][key] = text
        return [
            added,
            self._item_event(f"{kind}_{key}.delta", delta=text),
            self._item_event(f"{kind}_{key}.done", name=fields["name"], **{key: text}),
            self._close_item("completed"),
        ]

    def _add_item(self, prefix: str, **fields: Any) -> str:
        self._output.append({"id": _new_id(prefix), "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _text_event(self, form: _TextForm, step: str, **fields: Any) -> str:
        if form == ANSWER:
            fields["logprobs"] = []
        return self._item_event(f"{form.text_events}.{step}", **fields, **{f"{form.parts}_index": 0})

    def _item_event(self, event: str, /, **fields: Any) -> str:
        return self._event(event, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, event: str, /, **fields: Any) -> str:
        return named_event(f"response.{event}", sequence_number=next(self._numbers), **fields)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
