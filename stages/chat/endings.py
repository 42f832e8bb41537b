"""`Endings` finds the tokens that end the assistant's turn. Training teaches them, and generation stops at them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from stages.chat import Message
from stages.chat.template import ANSWER, ASKED, CALL, QUESTION, VALUE, Template

ANSWERED = [*ASKED, {"role": "assistant", "content": ANSWER}]


@dataclass(frozen=True)
class Ending:
    written: str  # what the template puts after the turn, which may go on past what a model generates
    taught: str  # what the model is trained to write in place of `written`, ending with `token`
    token: int | None


class Endings:
    """`declared` holds the stop tokens that the model's files name."""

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
