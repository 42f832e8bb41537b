"""This module turns a multi-turn rollout into messages of which a reward model's own template loses nothing."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stages.chat import Message, Prompt, Unrenderable, as_turn
from stages.chat.reasoning import TAGS, reasoning_field
from stages.chat.template import called_function
from stages.chat.tokens import Chat
from stages.images.messages import with_given_images


def readable_conversation(chat: Chat, prompt: Prompt, turns: Sequence[Message], last_text: str) -> list[Message]:
    """Return the whole conversation. If the template has no place for calls or results, they become plain turns."""
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    messages.extend(turns or [as_turn("")])
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        messages[-1] = as_turn(str(last_text))  # with its reasoning, as a response of one turn has it
    if messages[-1]["role"] != "assistant":  # the policy had no room to answer, and a score is read at its turn's end
        messages.append(as_turn(""))
    messages = with_given_images(messages)
    if chat.template:
        with suppress(Unrenderable):
            if _shows_all(chat, messages):
                return messages
    return _as_plain_turns(messages)


def _shows_all(chat: Chat, messages: list[Message]) -> bool:
    """Check with probes that the template shows each text and call, since it may rightly escape the real ones."""
    probes, wanted = [], []
    for number, message in enumerate(messages):
        probe = dict(message)
        if message["content"]:
            probe["content"] = f"RotaText{number}x"
            wanted.append(probe["content"])
        if calls := message.get("tool_calls"):
            names = [(f"RotaCall{number}n{at}x", f"RotaValue{number}n{at}x") for at in range(len(calls))]
            functions = [{"name": name, "arguments": {"key": value}} for name, value in names]
            probe["tool_calls"] = [{**call, "function": one} for call, one in zip(calls, functions, strict=True)]
            wanted += [text for pair in names for text in pair]
        probes.append(probe)
    chat.finished_text(messages[:-1], messages[-1])
    shown = chat.finished_text(probes[:-1], probes[-1])
    return all(text in shown for text in wanted)


def _as_plain_turns(messages: list[Message]) -> list[Message]:
    """Write calls and results as text, and join the turns of one role: many templates want roles to alternate."""
    plain: list[Message] = []
    for message in messages:
        role = "user" if message["role"] == "tool" else message["role"]
        text = "\n".join(filter(None, _parts(message)))
        if plain and plain[-1]["role"] == role:
            plain[-1]["content"] += f"\n\n{text}"
        else:
            plain.append({"role": role, "content": text})
    return plain


def _parts(message: Message) -> Iterator[str]:
    if message["role"] == "tool":
        yield f"Result of {message.get('name') or 'the tool'}:"
    if name := reasoning_field(message):
        yield f"{TAGS[0].opening}{message[name]}{TAGS[0].closing}"
    yield message["content"]
    for call in map(called_function, message.get("tool_calls") or ()):
        yield f"Call of {call['name']}: {json.dumps(call['arguments'], ensure_ascii=False)}"
