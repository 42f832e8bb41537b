"""A cell's value as text or as chat messages, whichever system wrote it."""

import json
import re
import unicodedata
from os.path import commonprefix
from typing import Any

from conf.schema.data import DataConfig
from stages.data.rows import BadRow

Message = dict[str, Any]
Content = str | list[Message]

ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "function_call": "assistant", "observation": "tool"}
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
    return content if isinstance(content, list) else [{"role": "user", "content": content}] * bool(content)


def without_answer(content: Content) -> tuple[Content, str | None]:
    """A dialogue up to the assistant's last turn, if it ends with one, and that turn."""
    if isinstance(content, str) or content[-1]["role"] != "assistant":
        return content, None
    return content[:-1] or "", content[-1]["content"]


def split_pair(prompt: Content, chosen: Content, rejected: Content) -> tuple[Content, str, str]:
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


def split_exchange(prompt: Content, response: Content) -> tuple[Content, str]:
    if isinstance(response, str):
        return (as_messages(prompt) or "") if isinstance(prompt, list) else prompt, response
    earlier, answer = without_answer(response)
    if answer is None:
        raise BadRow("its response does not end with a turn of the assistant")
    turns = as_messages(earlier)
    repeats_prompt = turns and turns[0]["role"] in ("system", "user")
    return (turns if repeats_prompt else as_messages(prompt) + turns) or "", answer


def dressed(prompt: Content, row: dict[str, Any], settings: DataConfig) -> Content:
    """The prompt in the settings' template, with the row's or the settings' system message and tools."""
    if template := settings.prompt_template:
        if isinstance(prompt, str):
            prompt = template.replace("{prompt}", prompt)
        else:
            prompt = [*prompt[:-1], {**prompt[-1], "content": template.replace("{prompt}", prompt[-1]["content"])}]
    system = as_text(row["system"], "system") if isinstance(row.get("system"), str) else ""
    system = system or settings.system_prompt or ""
    if isinstance(prompt, str) and (not (system or settings.as_chat) or not prompt or TEMPLATED.match(prompt)):
        return prompt
    messages = as_messages(prompt)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if tools := _tools(row.get("tools")):
        messages = [{**messages[0], "tools": tools}, *messages[1:]]
    return messages


def without_nulls(value: Any) -> Any:
    """Parquet gives every row the keys of all rows."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _tools(tools: Any) -> Any:
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools.startswith("[") else tools
    except (ValueError, RecursionError):
        raise BadRow("'tools' is not JSON") from None
    return without_nulls(tools) if isinstance(tools, list) and all(isinstance(one, dict) for one in tools) else None


def _message(item: Any, column: str) -> Message:
    role = item.get("role") or item.get("from") if isinstance(item, dict) else None
    if not isinstance(role, str):
        raise BadRow(f"{column!r} holds {json.dumps(item)[:40]}, where a message with a role and content should be")
    content = item.get("content", item.get("value"))
    if content is None and not item.get("tool_calls"):
        raise BadRow(f"a message in {column!r} has no content")
    if isinstance(content, list):
        content = "".join(_part(part, column) for part in content)
    role = role.strip().lower()
    message = {"role": ROLES.get(role, role), "content": as_text(content, column)}
    if len(item) > 2:
        message |= without_nulls({key: item[key] for key in item if key not in ("role", "content", "from", "value")})
    return message


def _part(part: Any, column: str) -> str:
    if isinstance(part, dict) and part.get("type") not in (None, "text", "input_text", "output_text"):
        raise BadRow(f"a message in {column!r} has a part of type {part['type']!r}, and Rota trains on text only")
    return as_text(part.get("text") if isinstance(part, dict) else part, column)
