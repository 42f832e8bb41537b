"""The ways in which models write a tool call. Each reader gives the text before the calls, and the calls.

A call that is malformed stays text, as in TRL. `replies.py` finds the reader that suits a template.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


Parameters = dict[str, dict[str, Any]]  # from a tool's name to the JSON schema of each of its parameters
Reader = Callable[[str, Parameters], tuple[str, list[ToolCall]]]
ReadCall = Callable[[re.Match[str], Parameters], tuple[list[ToolCall], int]]  # gives where they end too
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
BAR = "\uff5c"  # DeepSeek's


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
    """`{"name": ..., "arguments": ...}`, or a list of them. Llama says `parameters`."""
    value, end = _json_after(match)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        arguments = call["arguments" if "arguments" in call else "parameters"]
        calls.append(ToolCall(call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls, end


def _named_object(match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    arguments, end = _json_after(match)
    return [ToolCall(match["name"], arguments)], end


def _tagged(argument: str, match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    schemas, found = parameters.get(match["name"], {}), re.findall(argument, match["body"], re.DOTALL)
    return [ToolCall(match["name"], {key: _typed(text, schemas.get(key, {})) for key, text in found})], match.end()


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """In tags, 7 and "7" look alike, and only the tool's schema tells them apart."""
    options = [schema, *schema.get("anyOf", ())]
    if any("string" in option.get("type", ()) for option in options):
        return text
    for parse in (json.loads, ast.literal_eval):  # a template may print Python's `False`
        with suppress(*MALFORMED):
            return json.loads(json.dumps(parse(text.strip())))
    return text


def _python(match: re.Match[str], parameters: Parameters) -> tuple[list[ToolCall], int]:
    """`f(a=1)` on each line, or `[f(a=1), g()]`."""
    lines: list[Any] = ast.parse(match["body"].strip()).body
    nodes = [node for line in lines for node in getattr(line.value, "elts", [line.value])]
    if any(node.args for node in nodes):
        raise ValueError("a tool is called by keywords")
    calls = [ToolCall(node.func.id, {word.arg: _literal(word.value) for word in node.keywords}) for node in nodes]
    return calls, match.end()


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id if isinstance(node, ast.Name) else json.dumps(ast.literal_eval(node)))


_FUNCTION = r"<tool_call>\s*<function=(?P<name>[^\s>]+)>(?P<body>.*?)</function>\s*</tool_call>"
_PARAMETER = r"<parameter=([^\s>]+)>\n?(.*?)\n?</parameter>"
_KEY_AND_VALUE = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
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
