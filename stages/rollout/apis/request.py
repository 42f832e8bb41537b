"""An `AgentRequest` is what an agent asks of the policy, in whichever API. The helpers here serve all of the APIs."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from conf.redaction import map_texts
from conf.schema import SamplingConfig
from stages.chat import Message
from stages.chat.grammars import Constraint
from stages.chat.reasoning import FIELDS
from stages.chat.stop_strings import LONGEST_STRING, MOST_STRINGS
from stages.images.references import without_images
from stages.rollout.apis.images import joined
from stages.rollout.conversation import Conversation, TurnOptions

Json = dict[str, Any]
ToolMode = Literal["auto", "none", "required"]
# These are for a provider's books and caches, and change no reply at the provider either.
LABELS = (
    *("model", "user", "metadata", "client_metadata", "store", "service_tier", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)
SEAL = "rota:"


class NotCarriedOut(Exception):
    """A request has a field that would have no effect."""

    @classmethod
    def of(cls, name: str, fix: str = "Leave it out.") -> "NotCarriedOut":
        return cls(f"Rota cannot carry out the request's `{name[:60]}`. {fix}")


class Fields(BaseModel):
    """`Fields` is a part of a request. The fields that it does not declare are kept, so that they can be refused."""

    model_config = ConfigDict(extra="allow")

    def refuse_others(
        self, place: str = "", usual: Mapping[str, Any] | None = None, labels: Collection[str] = LABELS
    ) -> None:
        """Refuse each undeclared field, except a label and one whose `usual` value asks for what happens anyway."""
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in labels and value != (usual or {}).get(name):
                raise NotCarriedOut.of(place + name)


class Switch(NamedTuple):
    """A `Switch` is a field of a request that has its effect as an argument of the chat template."""

    field: str
    argument: str
    value: Any
    is_the_default: bool = False  # of its API, so that it asks for no more than a request without the field

    @classmethod
    def of_effort(cls, field: str, effort: str, default: str) -> "Switch":
        if effort == "none":
            return cls(field, "enable_thinking", False)
        return cls(field, "reasoning_effort", effort, effort == default)

    def holds_anyway(self, can_reason: bool) -> bool:
        """Return whether a model whose template lacks the argument does what the field asks for."""
        if self.argument == "enable_thinking":
            return bool(self.value == can_reason)
        return self.is_the_default


@dataclass(frozen=True)
class AgentRequest:
    messages: list[Message]
    tools: list[Json]  # as OpenAI's chat completions have them
    options: TurnOptions
    switches: Sequence[Switch] = ()

    async def for_the_template(self, conversation: Conversation) -> list[Message]:
        """Return the messages with the tools and the template's arguments on the first, as a row of data has them."""
        # A call's arguments and sealed reasoning were decoded after the endpoint had looked for forged references.
        messages = [map_texts(without_images, message) | {"content": message["content"]} for message in self.messages]
        names: dict[str, str] = {}  # gpt-oss heads a result with its tool's name, which the APIs leave out
        for message in messages:
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
        if self.tools:
            messages[0]["tools"] = self.tools
        unread = await conversation.unread_by_the_template([switch.argument for switch in self.switches])
        for switch in self.switches:
            if switch.argument not in unread:
                messages[0].setdefault("chat_template_kwargs", {})[switch.argument] = switch.value
            elif not switch.holds_anyway(await conversation.can_reason()):
                raise NotCarriedOut(f"The chat template does not read the request's `{switch.field[:60]}`.")
        return messages


def require_the_runs_sampling(sampling: SamplingConfig, **asked: Any) -> None:
    """Refuse a value other than the run's for what the run decides. A `top_p` is free if the run's is 1."""
    for name, value in asked.items():
        if value not in (None, getattr(sampling, name)) and not (name == "top_p" and sampling.top_p == 1):
            raise NotCarriedOut.of(name, f"Leave it out, or set the run's sampling.{name} to it.")


def stop_strings(field: str, strings: list[str]) -> list[str]:
    if len(strings) > MOST_STRINGS or not all(0 < len(string) <= LONGEST_STRING for string in strings):
        raise ValueError(f"`{field}` takes up to {MOST_STRINGS} texts of 1 to {LONGEST_STRING} characters")
    return strings


def openai_tool_mode(choice: ToolMode | BaseModel | None, parallel_tool_calls: bool | None) -> ToolMode:
    """Return the mode of OpenAI's `tool_choice`, in which an object names the one tool to call."""
    mode: ToolMode = "required" if isinstance(choice, BaseModel) else choice or "auto"
    if parallel_tool_calls is False and mode != "required":  # a grammar allows just one call
        raise NotCarriedOut.of("parallel_tool_calls")
    return mode


def constraint_of(tools: list[Json], mode: ToolMode, named: str | None, schema: Json | None) -> Constraint | None:
    """Return what a tool choice and a format force. With a format, a reply may still call a tool."""
    functions = [tool["function"] for tool in tools if named in (None, tool["function"]["name"])]
    if mode != "required":
        return None if schema is None else Constraint(schema, functions)
    if not functions:
        raise NotCarriedOut("The request's `tool_choice` asks for a tool that is not among its `tools`.")
    return Constraint(tools=functions)


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Message:
    parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"type": "function", "function": {"name": name, "arguments": parsed}, "id": call_id}


def as_turns(pieces: Sequence[Message]) -> list[Message]:
    """Join the blocks or items of an API into the turns that chat templates expect.

    Many templates take one system message, at the start. A later one becomes the user's, where it stands, since moving
    it to the start would rewrite the history.
    """
    turns: list[Message] = []
    for piece in pieces:
        role = "user" if piece["role"] == "system" and turns and turns[-1]["role"] != "system" else piece["role"]
        if role == "tool" or not turns or turns[-1]["role"] != role:
            turns.append({"content": "", **piece, "role": role})
            continue
        turn = turns[-1]
        for name in {"content", FIELDS[0]} & set(piece):
            turn[name] = joined(filter(None, [turn.get(name), piece[name]]), "\n\n")
        if "tool_calls" in piece:
            turn["tool_calls"] = [*turn.get("tool_calls", ()), *piece["tool_calls"]]
    return turns


def sealed(reasoning: str) -> str:
    """Return reasoning in the form of the opaque fields that clients send back. It is encoded, and not encrypted."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(opaque: str | None) -> str:
    """Return the reasoning in what `sealed` gave. Another provider's field gives none."""
    with suppress(ValueError):
        if opaque and opaque.startswith(SEAL):
            return base64.b64decode(opaque.removeprefix(SEAL)).decode()
    return ""
