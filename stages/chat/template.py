"""A `Template` renders messages with a model's chat template, each in the form that this template reads."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import product
from typing import Any, Literal

from jinja2 import TemplateError

from stages.chat import Message, Unrenderable
from stages.chat.images import ImageTokens
from stages.chat.reasoning import FIELDS, reasoning_field
from stages.images.references import content_parts, has_images, without_images

# Probes: what a template does with these shows what it does with any text.
QUESTION, ANSWER, TOOL, VALUE = "RotaQuestion", "RotaAnswer", "rota_tool", "RotaValue"
ASKED: list[Message] = [{"role": "user", "content": QUESTION}]
CALL = {"id": "rotacall1", "type": "function", "function": {"name": TOOL, "arguments": {"key": VALUE}}}
SCHEMA_KEYS = ("description", "parameters", "input_schema")  # the schema of a tool has at least one
# Keywords of `apply_chat_template` itself, which never reach a template as given.
RESERVED = (
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "strftime_now"),
)
# transformers hands a template only plain data, so its clock is replaced in Jinja itself. DIRECTIVES maps `%Y` and the
# like to their texts. Jinja drops the last line break, and the model's template still begins at the start of a line.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set now = namespace(text=part) %}"
    "{% for directive, text in DIRECTIVES.items() %}{% set now.text = now.text.replace(directive, text) %}{% endfor %}"
    "{{ '' if loop.first else '%' }}{{ now.text }}{% endfor %}{% endmacro %}\n"
)


@dataclass(frozen=True)
class TemplateOptions:
    text: str | None = None  # in place of the model's own template
    args: dict[str, Any] = field(default_factory=dict)
    time: str | None = None  # what the template takes for now, in ISO 8601
    processor_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Dialect:
    """A `Dialect` is the form of a message that a template reads."""

    content_in_parts: bool = False
    arguments: Literal["mapping", "as_given", "text"] = "mapping"  # of a tool call
    no_content: str | None = ""  # the content of a turn that has only tool calls


class Template:
    def __init__(self, tokenizer: Any, options: TemplateOptions, images: ImageTokens | None = None) -> None:
        """Without `images`, the model reads a word in the place of each image."""
        self._tokenizer, self.args, self._images = tokenizer, options.args, images
        self._now = datetime.fromisoformat(options.time) if options.time else datetime.now()
        named = tokenizer.chat_template
        self.source: str = "\n".join(named.values()) if isinstance(named, dict) else named
        self._reads_the_clock = self.reads("strftime_now")

    def reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def prompt(self, messages: Sequence[Message]) -> str:
        """Return the text that generation continues."""
        return self._render(messages, True, self._dialect)

    def finished(self, messages: Sequence[Message]) -> str:
        return self._render(messages, False, self._dialect)

    @cached_property
    def marks_turns(self) -> bool:
        """Return whether transformers can tell the assistant's tokens, which takes the offsets of a fast tokenizer."""
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.source) and self._tokenizer.is_fast)

    def marked(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Return the finished dialogue's ids, and transformers' assistant mask."""
        options = {"return_dict": True, "return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
        encoded = self._apply(messages, self._dialect, tokenize=True, **options)
        return encoded["input_ids"], encoded["assistant_masks"]

    def probe(self, render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
        """Return the rendered messages, or "" if the template refuses them."""
        try:
            return render(messages)
        except Unrenderable:
            return ""

    @cached_property
    def _dialect(self) -> Dialect:
        def shown(messages: list[Message], dialect: Dialect) -> str:
            return self.probe(lambda messages: self._render(messages, False, dialect), messages)

        exchange = [*ASKED, {"role": "assistant", "content": ANSWER}]
        in_parts = ANSWER not in shown(exchange, Dialect()) and ANSWER in shown(exchange, Dialect(True))
        calling = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
        forms: tuple[Literal["mapping", "text"], ...] = ("mapping", "text")
        for arguments, no_content in product(forms, ("", None)):
            text = shown(calling, Dialect(in_parts, arguments, no_content))
            if VALUE in text:
                printed_as_python = str({"key": VALUE}) in text
                return Dialect(in_parts, "as_given" if printed_as_python else arguments, no_content)
        return Dialect(in_parts)

    def _render(self, messages: Sequence[Message], to_generate: bool, dialect: Dialect) -> str:
        render = partial(self._apply, dialect=dialect, tokenize=False, add_generation_prompt=to_generate)
        if self._images:
            return self._images.rendered(render, messages)
        return str(render([message | {"content": without_images(message["content"])} for message in messages]))

    def _clock(self, args: dict[str, Any]) -> str:
        """Return Jinja that makes `strftime_now` give the run's own time. A format may come from `args`."""
        if not self._reads_the_clock:
            return ""
        directives = re.findall(r"%[-_0^#]?[A-Za-z]", f"{self.source} {args}")
        texts = {directive: self._now.strftime(directive) for directive in sorted(set(directives))}
        return FIXED_CLOCK.replace("DIRECTIVES", json.dumps(texts, ensure_ascii=False))

    @cached_property
    def _wraps_tools(self) -> bool:
        """Return whether the template reads a tool's schema under `function`, as transformers describes one."""
        schema = {"name": TOOL, "description": VALUE, "parameters": {"type": "object", "properties": {}}}

        def shows(tool: dict[str, Any]) -> bool:
            options = {"tools": [tool], "tokenize": False, "add_generation_prompt": True}
            return TOOL in self.probe(lambda messages: self._applied(messages, self._dialect, **options), ASKED)

        return shows({"type": "function", "function": schema}) or not shows(schema)

    def _apply(self, messages: Sequence[Message], dialect: Dialect, **options: Any) -> Any:
        tools = messages[0].get("tools")
        if tools and self._wraps_tools:
            tools = list(map(_wrapped_tool, tools))
        return self._applied(messages, dialect, tools=tools, **options)

    def _applied(self, messages: Sequence[Message], dialect: Dialect, tools: Any, **options: Any) -> Any:
        args = self.args | messages[0].get("chat_template_kwargs", {})
        source = self._images.template if self._images and has_images(messages) else None
        if source:
            dialect = replace(dialect, content_in_parts=True)
        try:
            return self._tokenizer.apply_chat_template(
                [_in_dialect(message, dialect) for message in messages],
                tools=tools,
                chat_template=self._clock(args) + (source or self._tokenizer.get_chat_template(tools=tools)),
                **options,
                **args,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Unrenderable(f"the model's chat template refuses it: {error}") from None


def _in_dialect(message: Message, dialect: Dialect) -> Message:
    in_parts = dialect.content_in_parts or has_images(message["content"])
    if len(message) == 2 and not in_parts:
        return message
    changed = {name: value for name, value in message.items() if value or name != "tool_calls"}
    if name := reasoning_field(message):
        changed |= {other: changed.get(other) or message[name] for other in FIELDS}
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [_call_in_dialect(call, dialect) for call in calls]
        changed["content"] = message["content"] or dialect.no_content
    if in_parts:
        changed["content"] = content_parts(message["content"], lambda _: {"type": "image"})
    return changed


def _wrapped_tool(tool: Any) -> Any:
    """Wrap a bare schema, as LLaMA-Factory, OpenAI's older `functions` and Anthropic's API give it."""
    is_bare_schema = isinstance(tool, dict) and "function" not in tool and not set(tool).isdisjoint(SCHEMA_KEYS)
    if not is_bare_schema:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def called_function(call: dict[str, Any]) -> dict[str, Any]:
    """Return a call's name and arguments, which lie under `function` or in the call itself."""
    return dict(call.get("function") or call)


def _call_in_dialect(call: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = called_function(call)
    arguments = function.get("arguments") or {}
    if dialect.arguments == "mapping" and isinstance(arguments, str):
        arguments = json.loads(arguments)
    elif dialect.arguments == "text" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function["arguments"] = arguments
    return {"type": "function", **(call if "function" in call else function), "function": function}
