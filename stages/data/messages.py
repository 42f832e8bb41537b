"""A cell's value as text or as chat messages, whichever system wrote it."""

import json
import re
import unicodedata
from os.path import commonprefix
from typing import Any

from conf.schema.data import DataConfig
from stages.chat import Message, Response
from stages.chat.dialogues import trained_turns
from stages.chat.reasoning import FIELDS, reasoning_field
from stages.chat.template import RESERVED, called_function
from stages.data.rows import BadRow

Content = str | list[Message]

ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "bot", "ai", "model", "function_call"), "assistant"
)
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
TEXT_PARTS, REASONING_PARTS = (None, "text", "input_text", "output_text"), ("thinking", "reasoning")
DECOMPOSED = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")  # accents and syllables, as macOS stores them
TEMPLATED = re.compile(r"<\||<\uff5c|<s>|<bos>|<start_of_turn>|\[INST\]")
TRANSCRIPT_TURN = "\n\nAssistant:"


def as_content(value: Any, column: str) -> Content:
    if isinstance(value, dict):
        return [_message(value, column)]
    if isinstance(value, list):
        return [_message(item, column) for item in value] or ""
    return as_text(value, column)


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value if value.isascii() or not DECOMPOSED.search(value) else unicodedata.normalize("NFC", value)
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, bool | dict | list):
        raise BadRow(f"{column!r} holds {json.dumps(value)[:40]}, where text should be")
    return str(value)


def as_messages(content: Content) -> list[Message]:
    if isinstance(content, list):
        return content
    return [{"role": "user", "content": content}] if content else []


def without_answer(content: Content) -> tuple[Content, Response | None]:
    """A dialogue up to the assistant's last turn, if it ends with one, and that turn."""
    if isinstance(content, str) or content[-1]["role"] != "assistant":
        return content, None
    turn = {name: value for name, value in content[-1].items() if name == "content" or value not in ("", [], {})}
    return content[:-1] or "", turn if len(turn) > 2 else turn["content"]


def up_to_last_trained_turn(content: Content) -> Content:
    """What follows it could teach nothing."""
    turns = [] if isinstance(content, str) else trained_turns(content)
    return content[: turns[-1] + 1] if turns else content


def require_text_only(fields: dict[str, Any], owner: str) -> None:
    if name := next((name for name in MEDIA if fields.get(name) and fields[name] == fields[name]), None):  # not NaN
        raise BadRow(f"{owner} has {name!r}, and Rota trains on text only")


def split_pair(prompt: Content, chosen: Content, rejected: Content) -> tuple[Content, Response, Response]:
    """The sides may be the responses alone, or repeat the prompt, which is then what they share."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt:
            return prompt, chosen, rejected
        shared = commonprefix([chosen, rejected])  # noqa: RUF071
        turn = shared.rfind(TRANSCRIPT_TURN)
        end = turn + len(TRANSCRIPT_TURN) if turn >= 0 else len(shared[: max(shared.rfind(" "), 0)].rstrip())
        return chosen[:end], chosen[end:], rejected[end:]
    (first, preferred), (second, other) = split_exchange(prompt, chosen), split_exchange(prompt, rejected)
    if first != second:
        raise BadRow("its two dialogues differ before their last turn")
    return first, preferred, other


def split_exchange(prompt: Content, response: Content) -> tuple[Content, Response]:
    if isinstance(response, str):
        return (as_messages(prompt) or "") if isinstance(prompt, list) else prompt, response
    earlier, answer = without_answer(response)
    if answer is None:
        raise BadRow("its response does not end with a turn of the assistant")
    turns = as_messages(earlier)
    repeats_prompt = turns and turns[0]["role"] in ("system", "user")
    return (turns if repeats_prompt else as_messages(prompt) + turns) or "", answer


def with_settings(prompt: Content, row: dict[str, Any], settings: DataConfig) -> Content:
    """The prompt in the settings' template, with the row's or the settings' system message and tools."""
    if template := settings.prompt_template:
        if isinstance(prompt, str):
            prompt = template.replace("{prompt}", prompt)
        else:
            prompt = [*prompt[:-1], {**prompt[-1], "content": template.replace("{prompt}", prompt[-1]["content"])}]
    system = _system_text(row.get("system")) or settings.system_prompt or ""
    if isinstance(prompt, str) and (not (system or settings.as_chat) or not prompt or TEMPLATED.match(prompt)):
        return prompt
    messages = as_messages(prompt)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    of_row = {
        "tools": _tools(row.get("tools")),
        "chat_template_kwargs": _template_args(row.get("chat_template_kwargs")),
    }
    of_row = {name: value for name, value in of_row.items() if value}
    return [messages[0] | of_row, *messages[1:]] if of_row else messages


def without_nulls(value: Any) -> Any:
    """Parquet gives every row the keys of all rows."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _system_text(system: Any) -> str:
    if isinstance(system, list):  # as Anthropic's API takes it
        return _from_parts(system, "system")["content"]
    return as_text(system, "system") if isinstance(system, str) else ""


def _parsed(value: Any, name: str) -> Any:
    """Tables, and files that keep one type for a column, hold an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{name!r} is not JSON") from None


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    """Anything but schemas is an ordinary column, for the reward."""
    tools = _parsed(tools, "tools")
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        return None
    schemas = [_parsed(tool, "tools") for tool in tools]
    return schemas if all(isinstance(schema, dict) for schema in schemas) else None


def _template_args(args: Any) -> dict[str, Any]:
    args = _parsed(args, "chat_template_kwargs")
    if not args or args != args:
        return {}
    if not isinstance(args, dict):
        raise BadRow(f"'chat_template_kwargs' holds {json.dumps(args)[:40]}, where an object should be")
    if reserved := [name for name in args if name in RESERVED]:
        raise BadRow(f"'chat_template_kwargs' sets {reserved[0]!r}, which is not the template's to take")
    return {name: value for name, value in args.items() if value is not None}


def _message(item: Any, column: str) -> Message:
    role = item.get("role") or item.get("from") if isinstance(item, dict) else None
    if not isinstance(role, str):
        raise BadRow(f"{column!r} holds {json.dumps(item)[:40]}, where a message with a role and content should be")
    content = next((item[key] for key in ("content", "value", "refusal") if item.get(key) is not None), None)
    role = role.strip().lower()
    more = {
        key: value
        for key, value in item.items()
        if key not in ("role", "content", "from", "value") and value is not None
    }
    if more:
        require_text_only(more, f"a message in {column!r}")
        more |= _calls(more, column)
        more.pop("function_call", None)
        for name in FIELDS:
            if not isinstance(more.get(name, ""), str) and more[name]:
                raise BadRow(
                    f"a message in {column!r} has {json.dumps(more[name])[:40]} as {name!r}, where text should be"
                )
    if (content in (None, []) or content != content) and not (more.get("tool_calls") or reasoning_field(more)):
        raise BadRow(f"a message in {column!r} has no content")
    text = _from_parts(content, column) if isinstance(content, list) else {"content": as_text(content, column)}
    return {"role": ROLES.get(role, role), **text, **more}


def _calls(fields: dict[str, Any], column: str) -> dict[str, Any]:
    """OpenAI's older `function_call` is one of `tool_calls`."""
    calls = _parsed(fields.get("tool_calls") or fields.get("function_call"), "tool_calls")
    if not calls:
        return {}
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        is_object = isinstance(call, dict) and isinstance(call.get("function") or call, dict)
        if not is_object or not isinstance(name := called_function(call).get("name"), str):
            raise BadRow(f"a message in {column!r} has {json.dumps(call)[:40]}, where a call with a name should be")
        if not isinstance(_parsed(called_function(call).get("arguments") or {}, "arguments"), dict):
            raise BadRow(f"the 'arguments' of its call of {name[:40]!r} are not a JSON object")
    return {"tool_calls": [{key: value for key, value in call.items() if value is not None} for call in calls]}


def _from_parts(parts: list[Any], column: str) -> dict[str, str]:
    """A message's `content`, and its reasoning if some parts hold that."""
    fields = {"content": ""}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        if kind not in (*TEXT_PARTS, *REASONING_PARTS):
            raise BadRow(f"a message in {column!r} has a part of type {kind!r}, and Rota trains on text only")
        require_text_only(part, f"a message in {column!r}")
        text = next((part[key] for key in ("text", kind) if part.get(key) is not None), None)
        if text is None:
            raise BadRow(f"a message in {column!r} has a part with no 'text': {json.dumps(part)[:40]}")
        name = "content" if kind in TEXT_PARTS else FIELDS[0]
        fields[name] = fields.get(name, "") + as_text(text, column)
    return fields
