"""Each reader parses one format of tool calls, and returns the text before the calls and the calls.

A call that is malformed stays text, as in TRL. `replies.py` finds the reader that suits a template.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from stages.chat import Message, parsed_literal
from stages.chat.schemas import JSON_TYPES, Schema


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


Parameters = dict[str, dict[str, list[Schema]]]  # from a tool's name to the `alternatives` of each parameter
Reader = Callable[[str, Parameters], tuple[str, list[ToolCall]]]
ReadCall = Callable[[re.Match[str], Parameters], tuple[list[ToolCall], int]]  # gives where they end too
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
BAR = "\uff5c"  # DeepSeek's
NO_ARGUMENTS = re.compile(rf"\s*(\Z|```|<[|{BAR}]|\[TOOL_CALLS\])")
DAMAGED_OPENING = re.compile(r"^<parameter\b|<arg_key>|<arg_value>", re.MULTILINE)
DAMAGED_CLOSING = re.compile(r"</parameter|</arg_value|</[^<>\s]*>?\s*\Z")
# How a call begins in each of `READERS`. Llama's has no tag.
CALL_OPENING = re.compile(
    r"<\|?tool[_▁]call|\[TOOL_CALLS\]|<function_calls>|<\|python_tag\|>|\bto=functions\."
    rf"|<{BAR}tool▁call|\A\s*\{{\s*\"name\"\s*:.*\"(parameters|arguments)\"",
    re.DOTALL,
)
# Every call of `READERS` begins with one of these, except Llama's, which has to begin the reply, and gpt-oss's.
CALL_MARKERS = ("<tool_call", "<|tool_call", f"<{BAR}tool▁call", "[TOOL_CALLS]", "<function_calls>", "<|python_tag|>")


def is_malformed_call(message: Message) -> bool:
    """Return whether a reply begins a tool call that could not be parsed, and has stayed text."""
    is_a_plain_reply = message.get("role") == "assistant" and not message.get("tool_calls")
    return is_a_plain_reply and bool(CALL_OPENING.search(str(message.get("content"))))


def _read(opening: str, read_call: ReadCall, text: str, parameters: Parameters) -> tuple[str, list[ToolCall]]:
    calls: list[ToolCall] = []
    first, done = len(text), 0
    for match in re.finditer(opening, text, re.DOTALL):
        if match.start() >= done:  # else it is inside the arguments of the last
            with suppress(*MALFORMED):
                found, end = read_call(match, parameters)
                if all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in found):
                    calls, first, done = calls + found, min(first, match.start()), end
    return (text[:first].rstrip(), calls) if calls else (text, [])


def _json_after(match: re.Match[str]) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(match.string, match.end())


def _objects(match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    """Read `{"name": ..., "arguments": ...}`, or a list of them. Llama says `parameters`."""
    value, end = _json_after(match)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        key = "arguments" if "arguments" in call else "parameters"
        # Without a tag before it, `{"name": "Ann"}` may be an answer. Other keys may be arguments in the wrong place.
        is_a_call = match[0].strip() or call["name"] in parameters
        if key not in call and not (is_a_call and set(call) <= {"name", "id", "type"}):
            raise ValueError("it is no call")
        arguments = call.get(key)
        if arguments in (None, ""):
            arguments = {}
        calls.append(ToolCall(call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls, end


def _named_object(match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    if NO_ARGUMENTS.match(match.string, match.end()):
        return [ToolCall(match["name"], {})], match.end()
    arguments, end = _json_after(match)
    return [ToolCall(match["name"], arguments)], end


class ArgumentTags(NamedTuple):
    opening: str  # a pattern, whose group is the parameter's name
    closing: str
    margin: str  # what the template writes around a value


def _tagged(tags: ArgumentTags, match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    """Read arguments in tags. As in Qwen's parser, a value with no closing tag ends where the next begins."""
    schemas, arguments = parameters.get(match["name"], {}), {}
    before, *parts = re.split(tags.opening, match["body"])
    if before.strip():
        raise ValueError("something stands before the first argument")
    for key, part in zip(parts[::2], parts[1::2], strict=True):
        is_closed = part.rstrip().endswith(tags.closing)
        text = part.rstrip().removesuffix(tags.closing) if is_closed else part
        is_damaged = DAMAGED_OPENING.search(text) or (not is_closed and DAMAGED_CLOSING.search(text))
        if key in arguments or is_damaged:
            raise ValueError("the tags do not tell where this value ends")
        arguments[key] = _typed(text.removeprefix(tags.margin).removesuffix(tags.margin), schemas.get(key, []))
    return [ToolCall(match["name"], arguments)], match.end()


def _typed(text: str, options: list[Schema]) -> Any:
    """Convert a value to the type in the tool's schema, since 7 and "7" look alike in tags."""
    if any(one.get("const") == text for one in options):
        return text
    value = parsed_literal(text, allow_nan=False)  # a template may print Python's `False`
    found, types = JSON_TYPES[type(value)], [one.get("type") for one in options]
    fits = found in types or (found == "integer" and "number" in types)
    return value if "string" not in types or (fits and found != "string") else text


def _python(match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    """Read `f(a=1)` on each line, or `[f(a=1), g()]`."""
    source = match["body"].strip()
    lines: list[Any] = ast.parse(source).body
    nodes = [node for line in lines for node in getattr(line.value, "elts", [line.value])]
    if any(node.args for node in nodes):
        raise ValueError("a tool is called by keywords")
    calls = [ToolCall(one.func.id, {word.arg: _literal(source, word.value) for word in one.keywords}) for one in nodes]
    return calls, match.end()


def _literal(source: str, node: ast.expr) -> Any:
    """Read a value as JSON, which has `true` and other escapes, or else as Python."""
    with suppress(ValueError):
        return json.loads(ast.get_source_segment(source, node) or "")
    return json.loads(json.dumps(ast.literal_eval(node)))


_FUNCTION = r"<tool_call>\s*<function=(?P<name>[^\s>]+)>(?P<body>.*?)</function>\s*</tool_call>"
_PARAMETER = ArgumentTags(r"<parameter=([^\s>]+)>", "</parameter>", "\n")
_KEY_AND_VALUE = ArgumentTags(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>", "</arg_value>", "")
_DEEPSEEK = (
    rf"(<{BAR}tool▁calls▁begin{BAR}>)?<{BAR}tool▁call▁begin{BAR}>(function<{BAR}tool▁sep{BAR}>)?"
    rf"(?P<name>[^\s<]+)(<{BAR}tool▁sep{BAR}>|\s*```json\s*)"
)
_HARMONY = r"(<\|channel\|>\w+)? ?to=(functions\.)?(?P<name>[\w.-]+)(?:(?!<\|message\|>).){0,80}<\|message\|>\s*"
READERS: dict[str, Reader] = {
    "Hermes": partial(_read, r"<\|?tool_call\|?>\s*", _objects),
    "Llama": partial(_read, r"\A\s*(<\|python_tag\|>)?\s*", _objects),
    "Qwen3-Coder": partial(_read, _FUNCTION, partial(_tagged, _PARAMETER)),
    "GLM": partial(_read, r"<tool_call>(?P<name>[\w.-]+)(?P<body>.*?)</tool_call>", partial(_tagged, _KEY_AND_VALUE)),
    "gpt-oss": partial(_read, _HARMONY, _named_object),
    "DeepSeek": partial(_read, _DEEPSEEK, _named_object),
    "Mistral": partial(_read, r"\[TOOL_CALLS\](?P<name>[\w.-]+)(\[CALL_ID\]\w+)?\[ARGS\]", _named_object),
    "Mistral 7B": partial(_read, r"\[TOOL_CALLS\]\s*", _objects),
    "LFM2": partial(_read, r"<\|tool_call_start\|>(?P<body>.*?)<\|tool_call_end\|>", _python),
    "OLMo": partial(_read, r"<function_calls>(?P<body>.*?)</function_calls>", _python),
}
TAGGED = (READERS["Qwen3-Coder"], READERS["GLM"])
