"""A `Continuation` gives the tokens around sampled turns: the prompt, and what the template writes between turns.

Sampled tokens are never rendered again, since that would move their boundaries, change `false` to `False` and drop
earlier reasoning. The template is asked about a stand-in for the last turn, and only what follows that is kept.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial

from conf.redaction import map_texts
from stages.chat import Message, Unrenderable, row_fields
from stages.chat.reasoning import TAGS
from stages.chat.template import ANSWER, ASKED, VALUE, called_function
from stages.chat.tokens import Chat
from stages.chat.turns import Ending
from stages.images.references import images_in


class LiteralText:
    """`LiteralText` encodes text that is not the template's own, such as a tool's result, with no control token.

    Each control token's text is taken out before the template sees it, and put back spelt in ordinary tokens.
    """

    def __init__(self, chat: Chat, template_source: str) -> None:
        tokenizer = self._tokenizer = chat.tokenizer
        self._ids = chat.ids
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        known = template_source + "".join(tag for tags in TAGS for tag in tags)
        named = set(tokenizer.all_special_ids)
        marked = [index for index, token in added.items() if token.special or index in named]
        self.special = frozenset(marked) - {tokenizer.unk_token_id}
        self.control = self.special | {index for index, token in added.items() if token.content in known}

    def encode(
        self,
        render: Callable[[list[Message]], str],
        messages: Sequence[Message],
        barred: Callable[[Message], frozenset[int]],
    ) -> list[int]:
        """Return the ids of `render(messages)`, in which no text of a message gives one of its `barred` tokens."""
        taken: list[str] = []
        stand_in = f"RotaText{secrets.token_hex(8)}n"

        def without(tokens: frozenset[int], value: str) -> str:
            text, parts, done = value.encode(errors="replace").decode(), [], 0
            for start, end in self._spans(text, tokens):
                parts += [text[done:start], f"{stand_in}{len(taken)}x"]
                taken.append(text[start:end])
                done = end
            return "".join([*parts, text[done:]])

        rendered = render([map_texts(partial(without, barred(message)), message) for message in messages])
        ids: list[int] = []
        for number, part in enumerate(re.split(rf"{stand_in}(\d+)x", rendered)):
            ids += self._spelt(taken[int(part)]) if number % 2 else self._ids(part)
        return ids

    def _spans(self, text: str, tokens: frozenset[int]) -> list[tuple[int, int]]:
        """Ask the tokenizer where `tokens` are in the text, since it may normalize the text first."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [span for token, span in pairs if token in tokens]

    def _spelt(self, text: str) -> list[int]:
        ids = self._ids(text)
        if self.control.isdisjoint(ids):
            return ids
        middle = len(text) // 2
        return self._spelt(text[:middle]) + self._spelt(text[middle:]) if middle else []


class Continuation:
    def __init__(self, chat: Chat) -> None:
        assert chat.template
        self._chat, self._template, self._endings = chat, chat.template, chat.endings
        self._literal = LiteralText(chat, chat.template.source)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """Encode a prompt. Messages may name a tag such as <think> but no special token, and tool results neither."""
        control, special, render = self._literal.control, self._literal.special, self._template.prompt
        ids = self._literal.encode(render, messages, lambda one: control if one["role"] == "tool" else special)
        return self._chat.opening_ids + ids

    def ids_after(self, history: Sequence[Message], stop_token: int | None, following: Sequence[Message]) -> list[int]:
        """Return the ids between the last turn of `history` and the next. A turn that was cut has no `stop_token`."""
        asked = ASKED[0] | row_fields(history)
        # A template may number the images, as Qwen's does under `add_vision_id`.
        asked["content"] += "".join(image.text for message in history for image in images_in(message["content"]))
        stand_in = _stand_in(history[-1])
        has_calls = "tool_calls" in stand_in
        mark = VALUE if has_calls else ANSWER
        closed = self._template.finished([asked, stand_in]).partition(mark)[2]
        ending = self._endings.of_calls if has_calls else self._endings.of_answer
        if not closed.endswith(ending.written):
            ending = self._endings.of_answer

        def render(messages: list[Message]) -> str:
            _, found, rest = self._template.prompt([asked, *messages]).partition(mark)
            if not found:
                raise Unrenderable("the model's chat template leaves out the assistant's earlier turns")
            return rest.removeprefix(closed.removesuffix(ending.written))

        ids = self._literal.encode(render, [stand_in, *following], lambda _: self._literal.control)
        return ids if stop_token is None else ids[self._sampled_already(ids, ending, stop_token) :]

    def _sampled_already(self, ids: list[int], ending: Ending, stop_token: int) -> int:
        """Return how many of the first `ids` the stop token stands for. Qwen's newline after it is not one."""
        if not self._endings.markers_in(ending.written):  # GLM stops at the token that opens the next message
            head = ids[: len(self._chat.ids(ending.written)) + 1]
            return head.index(stop_token) + 1 if stop_token in head else 0
        head = ids[: len(self._chat.ids(ending.written))]
        if ending.token in head:
            return head.index(ending.token) + 1
        # gpt-oss ends its last turn with one token, and an earlier turn with another.
        return next((at + 1 for at, token in enumerate(head) if token in self._literal.control), 0)


def _stand_in(turn: Message) -> Message:
    """Return a probe for `turn`. Its calls keep their names and ids, by which some templates head a result."""
    calls = turn.get("tool_calls") or []
    if not calls:
        return {"role": "assistant", "content": ANSWER}
    values = ["earlier"] * (len(calls) - 1) + [VALUE]
    probes = [
        {**call, "function": {"name": called_function(call)["name"], "arguments": {"key": value}}}
        for call, value in zip(calls, values, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": probes}
