"""`LiteralText` encodes text that is not the template's own, such as a tool's result, with no control token."""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial

from conf.redaction import map_texts
from stages.chat import Message
from stages.chat.reasoning import TAGS
from stages.chat.tokens import Chat


class LiteralText:
    """Each control token's text is taken out before the template sees it, and put back spelt in ordinary tokens."""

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
