"""The tokens around a rollout's sampled turns: its prompt, and what the template writes between two turns.

Sampled tokens are never rendered again, since that would move their boundaries, change `false` to `False` and drop
earlier reasoning. The template is asked about a stand-in for the last turn, and only what follows that is kept.
"""

from collections.abc import Sequence

from stages.chat import ROW_FIELDS, Message, Unrenderable
from stages.chat.endings import Ending
from stages.chat.literal_text import LiteralText
from stages.chat.template import ANSWER, ASKED, VALUE, called_function
from stages.chat.tokens import Chat


class Continuation:
    def __init__(self, chat: Chat) -> None:
        assert chat.template
        self._chat, self._template, self._endings = chat, chat.template, chat.endings
        self._literal = LiteralText(chat.tokenizer, chat.template.source)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """An instruction may name a tag such as <think>. It may not hold a special token, nor a tool's result any."""
        literal = self._literal
        return literal.encode(
            self._template.prompt, messages, lambda one: literal.control if one["role"] == "tool" else literal.special
        )

    def ids_after(self, history: Sequence[Message], stop_token: int | None, following: Sequence[Message]) -> list[int]:
        """From the end of `history`, a sampled turn, to the start of the next. A cut turn has no `stop_token`."""
        asked = {**ASKED[0], **{name: history[0][name] for name in ROW_FIELDS if name in history[0]}}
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
        """How many of the first `ids` the stop token stands for. Qwen's newline after it is not among them."""
        if not self._endings.markers_in(ending.written):  # GLM stops at the token that opens the next message
            head = ids[: len(self._chat.ids(ending.written)) + 1]
            return head.index(stop_token) + 1 if stop_token in head else 0
        head = ids[: len(self._chat.ids(ending.written))]
        if ending.token in head:
            return head.index(ending.token) + 1
        # gpt-oss ends its last turn with one token, and an earlier turn with another.
        return next((at + 1 for at, token in enumerate(head) if token in self._literal.control), 0)


def _stand_in(turn: Message) -> Message:
    """Its calls keep their names and ids, by which some templates head a result."""
    calls = turn.get("tool_calls") or []
    if not calls:
        return {"role": "assistant", "content": ANSWER}
    values = ["earlier"] * (len(calls) - 1) + [VALUE]
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {**call, "function": {"name": called_function(call)["name"], "arguments": {"key": value}}}
            for call, value in zip(calls, values, strict=True)
        ],
    }
