"""This module reads a cell's value as text or as chat messages, whichever system wrote it."""

import json
import re
import unicodedata
from itertools import chain
from os.path import commonprefix
from typing import Any

from conf.schema.data import DataConfig
from stages.chat import LOSS_SWITCHES, Message, Response, is_switched_off, parsed_literal
from stages.chat.dialogues import trained_turns
from stages.chat.reasoning import FIELDS, TAGS, reasoning_field
from stages.chat.template import RESERVED, SCHEMA_KEYS, called_function
from stages.data.images import MARKER, is_image_part
from stages.data.rows import BadRow

Content = str | list[Message]

ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant")
ROLES |= dict.fromkeys(("observation", "tool_response", "function_response", "function"), "tool")
CALLING_ROLES = ("function_call", "tool_call")  # in ShareGPT and ms-swift, the content of such a turn is its calls
ROLE_AND_TEXT = ("role", "content", "from", "value")
TOOL_COLUMNS = ("tools", "functions", "tool_defs", "tool_definitions", "available_tools")
WRAPPED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
MEDIA = ("video", "videos", "audio", "audios")
TEXT_PARTS, REASONING_PARTS = (None, "text", "input_text", "output_text"), ("thinking", "reasoning")
DECOMPOSED = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")  # accents and syllables, as macOS stores them
TEMPLATED = re.compile(r"<\||<\uff5c|<s>|<bos>|<start_of_turn>|\[INST\]")
TRANSCRIPT_TURN = "\n\nAssistant:"


def as_content(value: Any, column: str) -> Content:
    if isinstance(value, dict):
        return [_message(value, column)]
    if isinstance(value, list):
        return _messages(value, column) or ""
    return as_text(value, column)


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value if value.isascii() or not DECOMPOSED.search(value) else unicodedata.normalize("NFC", value)
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, bool | dict | list):
        raise BadRow(f"{column!r} holds {_shown(value)}, where text should be")
    return str(value)


def as_messages(content: Content) -> list[Message]:
    if isinstance(content, list):
        return content
    return [{"role": "user", "content": content}] if content else []


def without_answer(content: Content) -> tuple[Content, Response | None]:
    """Split a dialogue into what comes before the assistant's final turn, and that turn if there is one."""
    if isinstance(content, str) or content[-1]["role"] != "assistant":
        return content, None
    turn = {name: value for name, value in content[-1].items() if name == "content" or value not in ("", [], {})}
    return content[:-1] or "", turn if len(turn) > 2 else turn["content"]


def up_to_last_trained_turn(content: Content) -> Content:
    """Drop the messages after the last trained turn, which could teach nothing."""
    turns = [] if isinstance(content, str) else trained_turns(content)
    return content[: turns[-1] + 1] if turns else content


def require_no_audio_or_video(fields: dict[str, Any], owner: str) -> None:
    for name in MEDIA:
        if fields.get(name) and fields[name] == fields[name]:  # not NaN
            raise BadRow(f"{owner} has {name!r}, and Rota trains only on text and images")


def split_pair(prompt: Content, chosen: Content, rejected: Content) -> tuple[Content, Response, Response]:
    """Return a pair's prompt and responses. Sides that repeat the prompt are split where they begin to differ."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt:
            return prompt, chosen, rejected
        shared = commonprefix([chosen, rejected])  # noqa: RUF071
        turn = shared.rfind(TRANSCRIPT_TURN)
        end = turn + len(TRANSCRIPT_TURN) if turn >= 0 else len(shared.rpartition(" ")[0].rstrip())
        return chosen[:end], chosen[end:], rejected[end:]
    (first, preferred), (second, other) = split_exchange(prompt, chosen), split_exchange(prompt, rejected)
    if first != second:
        raise BadRow("its two dialogues differ before their last turn")
    return first, preferred, other


def split_exchange(prompt: Content, response: Content) -> tuple[Content, Response]:
    if isinstance(response, str):
        return prompt or "", response
    earlier, answer = without_answer(response)
    if answer is None:
        raise BadRow("its response does not end with a turn of the assistant")
    turns = as_messages(earlier)
    repeats_prompt = turns and turns[0]["role"] in ("system", "user")
    return (turns if repeats_prompt else as_messages(prompt) + turns) or "", answer


def with_settings(prompt: Content, row: dict[str, Any], settings: DataConfig) -> Content:
    """Return the prompt in `data.prompt_template`, with the row's or the settings' system message and tools."""
    if template := settings.prompt_template:
        if isinstance(prompt, str):
            prompt = _filled(template, prompt, row)
        else:
            prompt = [*prompt[:-1], {**prompt[-1], "content": _filled(template, prompt[-1]["content"], row)}]
    system = _system_text(row.get("system") or row.get("system_prompt")) or settings.system_prompt or ""
    tools = _tools(row, strictly=isinstance(prompt, str))
    is_chat = system or tools or settings.as_chat
    if isinstance(prompt, str) and (not is_chat or not prompt or TEMPLATED.match(prompt)):
        return prompt
    messages = as_messages(prompt)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    of_row = {
        "tools": tools or _tools({"tools": messages[0].get("tools")}, strictly=False),
        "chat_template_kwargs": _template_args(row.get("chat_template_kwargs")),
    }
    of_row = {name: value for name, value in of_row.items() if value}
    return [messages[0] | of_row, *messages[1:]] if of_row else messages


def _filled(template: str, prompt: str, row: dict[str, Any]) -> str:
    """Return the template with its `{prompt}` and each `{row.COLUMN}`, in which dots lead into objects and lists."""

    def value_of(field: re.Match[str]) -> str:
        value: Any = row
        for key in (field["column"] or "").split(".")[1:]:
            items = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
            value = items.get(key, items.get(key.lower())) if isinstance(items, dict) else None
        if value is None:
            raise BadRow(f"it has nothing for {field[0]} of data.prompt_template")
        return str(value) if field["column"] else prompt

    return re.sub(r"\{(prompt|row(?P<column>(\.[\w-]+)+))\}", value_of, template)


def _system_text(system: Any) -> str:
    if isinstance(system, list):  # as Anthropic's API takes it
        return str(_from_parts(system, "system")["content"])
    return as_text(system, "system") if isinstance(system, str) else ""


def _parsed(value: Any, name: str) -> Any:
    """Parse an object that is held as JSON text, as in tables and in files with one type for each column."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{name!r} is not JSON") from None


def _tools(fields: dict[str, Any], strictly: bool) -> list[dict[str, Any]]:
    """Return the schemas of a row's tools. Anything else under those names is an ordinary column, for the reward.

    With `strictly`, and under other names than `tools`, an object must look like a function's schema.
    """
    found: list[dict[str, Any]] = []
    for name in (name for name in TOOL_COLUMNS if fields.get(name)):
        try:
            given = _parsed(fields[name], name)
            schemas = [_parsed(tool, name) for tool in (given if isinstance(given, list) else [given])]
        except BadRow:
            if strictly:
                continue
            raise
        is_lenient = name == "tools" and not strictly
        if all(isinstance(schema, dict) and (is_lenient or _is_a_function(schema)) for schema in schemas):
            found += [schema for schema in schemas if schema not in found]
    return found


def _is_a_function(schema: dict[str, Any]) -> bool:
    return isinstance(schema.get("function"), dict) or ("name" in schema and not set(schema).isdisjoint(SCHEMA_KEYS))


def _template_args(args: Any) -> dict[str, Any]:
    args = _parsed(args, "chat_template_kwargs")
    if not args or args != args:
        return {}
    if not isinstance(args, dict):
        raise BadRow(f"'chat_template_kwargs' holds {_shown(args)}, where an object should be")
    if reserved := [name for name in args if name in RESERVED]:
        raise BadRow(f"'chat_template_kwargs' sets {reserved[0]!r}, which is not the template's to take")
    return {name: value for name, value in args.items() if value is not None}


def _messages(items: list[Any], column: str) -> list[Message]:
    """Read a list of messages. As in ms-swift, a turn with only calls joins the assistant's turn before it."""
    messages: list[Message] = []
    for item in chain.from_iterable(map(_turns_in, items)):
        message = _message(item, column)
        if not (messages and messages[-1]["role"] == "assistant" and _role(item, column) in CALLING_ROLES):
            messages.append(message)
            continue
        before = messages.pop()
        if bool(is_switched_off(before)) != bool(is_switched_off(message)):
            raise BadRow(f"a turn in {column!r} is switched off only in part: its text and its calls are one turn")
        calls = [*before.get("tool_calls", ()), *message["tool_calls"]]
        messages.append(message | before | {"content": before["content"] + message["content"], "tool_calls": calls})
    return messages


def _turns_in(item: Any) -> list[Any]:
    """Return an item's turns. ms-swift's form of ShareGPT has a whole exchange in each item."""
    if isinstance(item, dict) and item.keys() == {"human", "assistant"}:
        return [{"role": role, "content": item[role]} for role in ("human", "assistant")]
    return [item]


def _role(item: Any, column: str) -> str:
    role = item.get("role") or item.get("from") if isinstance(item, dict) else None
    if not isinstance(role, str):
        raise BadRow(f"{column!r} holds {_shown(item)}, where a message with a role and content should be")
    role = role.strip().lower()
    spelt = role.replace("-", "_")
    return spelt if spelt in CALLING_ROLES else ROLES.get(spelt, role)


def _message(item: Any, column: str) -> Message:
    role = _role(item, column)
    content = next((item[key] for key in ("content", "value", "refusal") if item.get(key) is not None), None)
    more = {key: value for key, value in item.items() if key not in ROLE_AND_TEXT and value is not None}
    if role in CALLING_ROLES:
        role = "assistant"
        if not (more.get("tool_calls") or more.get("function_call")):
            content, more["tool_calls"] = _text_and_calls(content, column)
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list) and content:
        parts = _from_parts(content, column)
        content, more = parts.pop("content"), parts | more
    if more:
        require_no_audio_or_video(more, f"a message in {column!r}")
        if more.get("image"):
            raise BadRow(f"a message in {column!r} has 'image', where a part or a list 'images' should be")
        more |= _calls(more, column)
        more.pop("function_call", None)
        for name in FIELDS:
            if not isinstance(more.get(name, ""), str) and more[name]:
                raise BadRow(f"a message in {column!r} has {_shown(more[name])} as {name!r}, where text should be")
    if (content in (None, []) or content != content) and not (more.get("tool_calls") or reasoning_field(more)):
        raise BadRow(f"a message in {column!r} has no content")
    return {"role": role, "content": as_text(None if content == [] else content, column), **more}


def require_whole_weights(turns: list[Message]) -> None:
    """Refuse a turn that asks to count more or less than the others."""
    for turn in turns:
        for name in (*LOSS_SWITCHES, "loss_scale"):
            if turn.get(name, 1) not in ((0, 1) if name in LOSS_SWITCHES else (1,)):
                rule = "a turn counts whole or, with 'weight' 0, not at all"
                raise BadRow(f"a turn has {_shown(turn[name])} as its {name!r}, and {rule}")


def _text_and_calls(content: Any, column: str) -> tuple[str, list[Any]]:
    """Read a turn that is a call or a list of calls. As in LLaMA-Factory, reasoning or text may come before them."""
    text, written = "", [content]
    if isinstance(content, str) and content.lstrip()[:1] not in ("{", "["):
        reasoning, closing, rest = content.partition(TAGS[0].closing)
        text, rest = (reasoning + closing, rest) if closing else ("", content)
        if written := WRAPPED_CALL.findall(rest):
            text = (text + WRAPPED_CALL.sub("", rest)).rstrip()
        written = written or [rest]
    calls = []
    for value in map(parsed_literal, written):
        calls += value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        shown = json.dumps(content)[:60]
        raise BadRow(f"a function_call or tool_call in {column!r} holds {shown}, where calls in JSON should be")
    return text, [call if "function" in call else _as_tool_call(call) for call in calls]


def _as_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in call.items() if name not in ("id", "type")}
    return {"id": call.get("id"), "type": "function", "function": function}


def _calls(fields: dict[str, Any], column: str) -> dict[str, Any]:
    """Return a message's checked `tool_calls`, which include OpenAI's older `function_call`."""
    calls = _parsed(fields.get("tool_calls") or fields.get("function_call"), "tool_calls")
    if not calls:
        return {}
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        is_object = isinstance(call, dict) and isinstance(call.get("function") or call, dict)
        function = called_function(call) if is_object else {}
        name = function.get("name")
        if not isinstance(name, str):
            raise BadRow(f"a message in {column!r} has {_shown(call)}, where a call with a name should be")
        misplaced = [key for key in ("parameters", "args", "input") if function.get(key)]
        if misplaced and not function.get("arguments"):
            raise BadRow(f"its call of {name[:40]!r} has {misplaced[0]!r}, where 'arguments' should be")
        if not isinstance(_parsed(function.get("arguments") or {}, "arguments"), dict):
            raise BadRow(f"the 'arguments' of its call of {name[:40]!r} are not a JSON object")
    return {"tool_calls": [{key: value for key, value in call.items() if value is not None} for call in calls]}


def _from_parts(parts: list[Any], column: str) -> dict[str, Any]:
    """Return a message's `content`, and its reasoning and calls if some parts hold those."""
    fields: dict[str, Any] = {"content": ""}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        if kind == "tool_call":
            fields["tool_calls"] = fields.get("tool_calls", []) + _text_and_calls(part.get("value"), column)[1]
            continue
        if is_image_part(part):  # one that held its image has become a reference
            fields["content"] += MARKER
            continue
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise BadRow(
                f"a message in {column!r} has a part of type {kind!r}, and Rota trains only on text and images"
            )
        require_no_audio_or_video(part, f"a message in {column!r}")
        text = next((part[key] for key in ("text", kind, "value") if part.get(key) is not None), None)
        if text is None:
            raise BadRow(f"a message in {column!r} has a part with no 'text': {_shown(part)}")
        name = "content" if kind in TEXT_PARTS else FIELDS[0]
        fields[name] = fields.get(name, "") + as_text(text, column)
    return fields


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
