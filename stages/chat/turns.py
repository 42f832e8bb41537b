"""A `TurnRenderer` finds the text that a model must generate for a turn, and checks that the template loses nothing.

A template is not an append-only function of the messages: it may hide reasoning, move the system message, or open a
turn in another way for generation. So the finished exchange is used only where it does continue the generation prompt.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from stages.chat import LOSS_SWITCHES, ROW_FIELDS, Message, Unrenderable, row_fields
from stages.chat.reasoning import FIELDS, TAGS, has_reasoning, left_open, reasoning_field, split_reasoning
from stages.chat.template import ANSWER, ASKED, CALL, QUESTION, VALUE, Template, called_function

ANSWERED = [*ASKED, {"role": "assistant", "content": ANSWER}]
ROLES = ("system", "developer", "user", "assistant", "tool")
OF_TOOLS = ("functions", "function_calls", "tool_defs")  # fields that only some templates read
BUILT = (
    "The chat template does not write some responses as generation would: it hides their reasoning, or opens their "
    "turn in another way. They are trained on as generation prompt + response + end of turn; flows.data shows them."
)
REASONING_OFF = (
    "Some responses reason, although the generation prompt has closed the reasoning. "
    "If the model has a switch, such as enable_thinking, set it in data.template_args."
)


@dataclass(frozen=True)
class Ending:
    written: str  # what the template puts after the turn, which may go on past what a model generates
    taught: str  # what the model is trained to write in place of `written`, ending with `token`
    token: int | None


class Endings:
    """`Endings` finds the tokens that end the assistant's turn. Training teaches them, and generation stops at them.

    `declared` holds the stop tokens that the model's files name.
    """

    def __init__(self, template: Template, tokenizer: Any, declared: Collection[int]) -> None:
        self._template, self._tokenizer, self._declared = template, tokenizer, declared
        added: dict[int, Any] = tokenizer.added_tokens_decoder
        self._markers = {index: str(token.content) for index, token in added.items() if token.content.strip()}

    @cached_property
    def of_answer(self) -> Ending:
        written = self._after(ANSWER, ANSWERED)
        before_next = self._after(ANSWER, [*ANSWERED, *ASKED])
        markers = self.markers_in(written)
        if not markers:
            return self._unmarked(written, before_next)
        if written == self._template.probe(self._template.prompt, ASKED).partition(QUESTION)[2]:
            markers = markers[:1]  # the template opens another turn of the assistant, asked to or not
        # What follows only a conversation's last turn, such as Phi's EOS, is not the end of a turn.
        pairs = zip(markers, self.markers_in(before_next), strict=False)
        markers = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)] or markers
        token = next((marker for marker in markers if marker in self._declared), markers[-1])
        start, text, _ = written.partition(self._markers[token])
        return Ending(written, start + text, token)

    @cached_property
    def of_calls(self) -> Ending:
        answer = self.of_answer
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        written = self._after(VALUE, [*ASKED, calling])
        if not self.markers_in(answer.written):
            result = {"role": "tool", "name": CALL["function"]["name"], "content": QUESTION}  # type: ignore[index]
            before_result = self._after(VALUE, [*ASKED, calling, result]).removeprefix(written.rstrip())
            return self._unmarked(answer.written, before_result)
        if not written or written.endswith(answer.written):
            return answer
        # A token that closes each of several calls does not end the turn.
        last = self.markers_in(written)[-1:]
        twice = self._after(VALUE, [*ASKED, {**calling, "tool_calls": [CALL, CALL]}])
        text = self._markers[last[0]] if last else ""
        if last and written.rstrip().endswith(text) and twice.count(text) < 2:
            return Ending(written[written.rindex(text) :], text, last[0])
        return Ending("", answer.taught, answer.token)

    def markers_in(self, text: str) -> list[int]:
        """Return the special and other added tokens of a text."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [index for index in ids if index in self._markers]

    def _unmarked(self, written: str, before_next: str) -> Ending:
        """Return the ending of a turn that no token closes. GLM stops at the next turn's opening, and others at EOS."""
        opens_next = self.markers_in(before_next)[:1]
        token = opens_next[0] if opens_next and opens_next[0] in self._declared else self._tokenizer.eos_token_id
        return Ending(written, written + ("" if token is None else self._tokenizer.convert_ids_to_tokens(token)), token)

    def _after(self, text: str, messages: list[Message]) -> str:
        return self._template.probe(self._template.finished, messages).partition(text)[2]


class TurnRenderer:
    def __init__(self, template: Template, endings: Endings, notes: set[str]) -> None:
        self._template, self._endings, self._notes = template, endings, notes

    def response_text(self, messages: Sequence[Message], prompt: str, turn: Message) -> tuple[str, str]:
        """Return the turn's text and its ending, as they follow `prompt`, the generation prompt of `messages`."""
        body = next(self._as_rendered(messages, prompt, turn), None)
        if body is None:
            body = self._built(messages, prompt, turn)
        require_arguments(turn, body)
        ending = self._endings.of_calls if turn.get("tool_calls") else self._endings.of_answer
        if not body.endswith(ending.written):
            ending = self._endings.of_answer
        return body.removesuffix(ending.written), ending.taught

    def check_prompt(self, messages: Sequence[Message]) -> None:
        """Refuse messages that the template leaves out. Probes stand in for texts, which it may rightly edit."""
        rendered = self._template.prompt(messages)
        probes = [_as_probe(message, number) for number, message in enumerate(messages)]
        shown = self._template.probe(self._template.prompt, probes)
        if not shown:
            return
        for probe in probes:
            if calls := probe.get("tool_calls"):
                if not all(call["function"]["name"] in shown for call in calls):
                    raise _no_place_for("tool_calls")
            elif probe["content"] not in shown:
                raise _template_fault(f"leaves out its {probe['role']!r} message")
        tools = [called_function(tool).get("name") for tool in messages[0].get("tools") or ()]
        if not all(str(name) in shown for name in tools if name):
            raise _no_place_for("tools")
        for message in messages:
            require_arguments(message, rendered)

    def note_unread_fields(self, messages: Sequence[Message]) -> None:
        known = ("role", "content", "tool_calls", "tool_call_id", "id", *LOSS_SWITCHES, *FIELDS, *ROW_FIELDS)
        for name in {name for message in messages for name in message if name not in known}:
            if not self._template.reads(name):
                if name in OF_TOOLS and any(message.get(name) for message in messages):
                    raise _no_place_for(name)
                self._notes.add(f"Messages have the field {name[:40]!r}, which the chat template does not read.")
        for role in {message["role"] for message in messages} - set(ROLES):
            if not self._template.reads(role):
                self._notes.add(f"Messages have the role {role[:40]!r}, which the chat template does not know.")
        for name in messages[0].get("chat_template_kwargs", ()):
            if not self._template.reads(name):
                self._notes.add(f"Rows have chat_template_kwargs.{name[:40]}, which the chat template does not read.")

    def _as_rendered(self, messages: Sequence[Message], prompt: str, turn: Message) -> Iterator[str]:
        """Yield the template's own text of the turn: after these messages, or else after a single question."""
        self._template.finished([*messages, turn])  # what it refuses is refused with its own reason
        reasoning, answer = split_reasoning(turn["content"])
        apart = [{**turn, "content": answer, FIELDS[0]: reasoning}] if reasoning and not reasoning_field(turn) else []
        opened = left_open(prompt)
        for context in (messages, _short(messages)):
            start = prompt if context is messages else self._template.probe(self._template.prompt, context)
            for form in (turn, *apart):
                finished = self._template.probe(self._template.finished, [*context, form])
                body = finished[len(start) :]
                opens_twice = opened and opened.opening in body and not reasoning_field(form)
                continues = start and finished.startswith(start) and left_open(start) == opened
                if continues and not opens_twice and not lost_part(turn, body):
                    yield body

    def _built(self, messages: Sequence[Message], prompt: str, turn: Message) -> str:
        """Put the turn's reasoning and text into what the template writes from the start of an answer on."""

        def finished(turn: Message) -> str:
            return self._template.probe(self._template.finished, [*_short(messages), turn])

        head, found, _ = finished({"role": "assistant", "content": ANSWER}).partition(ANSWER)
        if not found:
            raise _no_place_for("content")
        bare = {name: value for name, value in turn.items() if name not in FIELDS}
        bare["content"] = ANSWER if turn["content"] or not turn.get("tool_calls") else ""
        text = finished(bare)
        if not text.startswith(head) or lost_part(bare, text[len(head) :]):
            raise _no_place_for("tool_calls", "beside text" if bare["content"] else "")
        reasoning, content = self._reasoning_and_content(prompt, turn, head)
        self._notes.add(BUILT)
        return reasoning + text[len(head) :].replace(ANSWER, content, 1)

    def _reasoning_and_content(self, prompt: str, turn: Message, head: str) -> tuple[str, str]:
        """Return both so that the response closes the reasoning that its prompt opened, and does not reopen it."""
        name, content = reasoning_field(turn), str(turn["content"])
        reasoning = turn[name] if name else ""
        if opened := left_open(prompt):
            if content.lstrip().startswith(opened.opening):
                content = content.lstrip().removeprefix(opened.opening)
                return reasoning, content.lstrip() if prompt[-1].isspace() else content
            if opened.closing in content:
                return reasoning, content
            _, closes, gap = head.rpartition(opened.closing)
            return reasoning + opened.closing + (gap if closes and not gap.strip() else "\n\n"), content
        closed = any(prompt.rstrip().endswith(tags.closing) for tags in TAGS)
        if not name:
            if closed and has_reasoning(content):
                self._notes.add(REASONING_OFF)
            return "", content
        if closed:
            raise Unrenderable(
                f"it has {name!r}, but the generation prompt has closed the reasoning "
                "(set the model's switch, such as enable_thinking, in data.template_args)"
            )
        if TAGS[0].closing not in self._template.source:
            raise _no_place_for(name)
        return f"{TAGS[0].opening}\n{reasoning}\n{TAGS[0].closing}\n\n", content


def lost_part(turn: Message, text: str) -> bool:
    """Return whether a part of the turn is not in `text`. A template may trim the parts, or change their tags."""
    name = reasoning_field(turn)
    parts = [*split_reasoning(turn["content"]), turn[name] if name else ""]
    parts += [called_function(call)["name"] for call in turn.get("tool_calls") or ()]
    return not all(part.strip() in text for part in parts)


def require_calls(turn: Message, text: str) -> None:
    if not all(called_function(call)["name"] in text for call in turn.get("tool_calls") or ()):
        raise _no_place_for("tool_calls")
    require_arguments(turn, text)


def require_arguments(turn: Message, text: str) -> None:
    """Refuse a turn whose calls have arguments that are not in `text`."""
    for function in map(called_function, turn.get("tool_calls") or ()):
        arguments = function.get("arguments") or {}
        if not all(word in text for word in _words(json.loads(arguments) if isinstance(arguments, str) else arguments)):
            raise _template_fault(f"leaves out arguments of its call of {function['name'][:40]!r}")


def _words(value: Any) -> Iterator[str]:
    """Yield a plain word of each name and value, which survives however a template quotes or escapes them."""
    if isinstance(value, dict):
        for name, item in value.items():
            if item is not None:
                yield from _words([name, item])
    elif isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        word = re.search("[A-Za-z0-9]+", str(value))
        yield word[0] if word else ""


def _short(messages: Sequence[Message]) -> list[Message]:
    return [ASKED[0] | row_fields(messages)]


def _as_probe(message: Message, number: int) -> Message:
    """Return a probe for `message`. A call's name and argument are the same, so either one finds it."""
    function = {"name": f"RotaCall{number}x", "arguments": {"key": f"RotaCall{number}x"}}
    calls = [{**CALL, **call, "function": function} for call in message.get("tool_calls") or ()]
    return {**message, "content": f"RotaMessage{number}x" if message["content"] else "", "tool_calls": calls}


def _no_place_for(field: str, where: str = "") -> Unrenderable:
    place = f"no place {where}".strip()
    return _template_fault(f"has {place} for its {field!r}")


def _template_fault(what: str) -> Unrenderable:
    return Unrenderable(f"the model's chat template {what} (data.chat_template names another)")
