"""A `Chat` is a tokenizer with its template and stop tokens. The data, samplers, rewards and export all use it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from stages.chat import Message, Prompt, Response, Unrenderable, as_turn
from stages.chat.images import ImageTokens
from stages.chat.reasoning import TAGS, left_open, reasoning_field
from stages.chat.template import ASKED, QUESTION, Template, TemplateOptions
from stages.chat.turns import ANSWERED, Endings, TurnRenderer, lost_part
from stages.images.references import without_images

Exchange = tuple[list[int], list[int]]  # a prompt's ids and a response's. Neither is empty
CHARACTERS_A_CALL = 2**18  # the tokenizer holds hundreds of bytes for each


class Chat:
    """`declared_stops` come from the model's configuration. With no template, messages are joined as text.

    Without `images`, the model reads a word in the place of each image.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: TemplateOptions | None = None,
        declared_stops: Iterable[int] = (),
        images: ImageTokens | None = None,
        has_a_processor: bool = False,
    ) -> None:
        self.options = options = options or TemplateOptions()
        tokenizer.chat_template = options.text or tokenizer.chat_template
        self.tokenizer, self.images, self._has_a_processor = tokenizer, images, has_a_processor
        self.notes: set[str] = set()  # what the user should know about the rows so far
        self._declared = {token for token in (tokenizer.eos_token_id, *declared_stops) if token is not None}
        self.template = Template(tokenizer, options, images) if tokenizer.chat_template else None
        if self.template:
            self.endings = Endings(self.template, tokenizer, self._declared)
            self._turns = TurnRenderer(self.template, self.endings, self.notes)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Return every token that ends a response, in training and in generation."""
        taught = [self.endings.of_answer.token, self.endings.of_calls.token] if self.template else []
        return sorted(self._declared | {token for token in taught if token is not None})

    @cached_property
    def opening_ids(self) -> list[int]:
        """Return the BOS that a vision-language model's processor adds where its template writes none, as LLaVA's."""
        if not (self._has_a_processor and self.template):
            return []
        bos = [self.tokenizer.bos_token_id]
        is_written = self.ids(self.template.probe(self.template.prompt, ASKED))[:1] == bos
        return bos if self.tokenizer(QUESTION)["input_ids"][:1] == bos and not is_written else []

    def check(self, prompt: Prompt, responses: Sequence[Response]) -> None:
        """Raise `Unrenderable` if a part of the prompt would be lost. A response is checked as it is encoded."""
        if self.template and not isinstance(prompt, str):
            self._turns.check_prompt(prompt)
            self._turns.note_unread_fields([*prompt, *map(as_turn, responses)])
        elif not isinstance(prompt, str):
            for message in prompt:
                _text_alone(message)

    def prompt_text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.template.prompt(prompt) if self.template else "\n\n".join(one["content"] for one in prompt)

    def response_text(self, prompt: Prompt, response: Response, rendered: str = "") -> tuple[str, str]:
        """Return what follows the prompt's text: the response, and the end of its turn if the template has one."""
        if isinstance(prompt, str) or not self.template:
            return ("" if isinstance(prompt, str) else "\n\n") + _text_alone(as_turn(response)), ""
        return self._turns.response_text(prompt, rendered or self.template.prompt(prompt), as_turn(response))

    def encode_prompts(self, prompts: Sequence[Prompt], rendered: list[str] | None = None) -> list[list[int]]:
        """Encode prompts for generation. `rendered` is each one's `prompt_text`, if the caller has it already."""
        texts = rendered or [self.prompt_text(prompt) for prompt in prompts]
        eos, encoded = self.tokenizer.eos_token, self._encode(prompts, texts)
        for text, ids in zip(texts, encoded, strict=True):
            # A tokenizer that appends EOS would have the model go on after the end of a document.
            if len(ids) > 1 and ids[-1] == self.tokenizer.eos_token_id and not text.rstrip().endswith(eos):
                ids.pop()
        return encoded

    def encode_exchanges(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> list[Exchange]:
        """Encode for training a policy: the prompt that generation would see, and the response up to a stop token."""
        texts = [self.prompt_text(prompt) for prompt in prompts]
        rests = ["".join(self.response_text(*row)) for row in zip(prompts, responses, texts, strict=True)]
        joined = self._encode(prompts, [text + rest for text, rest in zip(texts, rests, strict=True)])
        exchanges = []
        for prompt, rest, start, ids in zip(prompts, rests, self.encode_prompts(prompts, texts), joined, strict=True):
            if not self._is_templated(prompt):
                exchanges.append(_split(start, self._with_eos(ids)))
            elif ids[: len(start)] == start:
                exchanges.append((start, ids[len(start) :]))
            else:  # a token spans the two, and generation could not give it
                exchanges.append((start, self.ids(rest)))
        return exchanges

    def encode_finished(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> list[list[int]]:
        """Encode for a frozen reward model: each exchange as transformers encodes it."""
        return self._encode(prompts, [self.finished_text(*pair) for pair in zip(prompts, responses, strict=True)])

    def encode_scored(
        self, prompts: Sequence[Prompt], responses: Sequence[Response], whole_turn: bool = True
    ) -> list[Exchange]:
        """Encode for a reward model that is trained here: the finished exchange up to its last end token, or else EOS.

        With `whole_turn`, a response that the template would shorten is encoded as for a policy.
        """
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        texts = [self.finished_text(*pair) for pair in zip(prompts, responses, strict=True)]
        starts, finished = self.encode_prompts(prompts), self._encode(prompts, texts)
        exchanges = []
        for prompt, response, text, start, ids in zip(prompts, responses, texts, starts, finished, strict=True):
            templated = self._is_templated(prompt)
            if whole_turn and templated and lost_part(as_turn(response), text):
                exchanges += self.encode_exchanges([prompt], [response])
                continue
            last = next((at for at in reversed(range(_shared(start, ids), len(ids))) if ids[at] in special), None)
            ends_turn = templated and last is not None and not self.tokenizer.decode(ids[last + 1 :]).strip()
            exchanges.append(_split(start, ids[: (last or 0) + 1] if ends_turn else self._with_eos(ids)))
        return exchanges

    def tokens_beyond(self, vocabulary: float) -> list[str]:
        """Return the added tokens that an embedding table of this size has no row for."""
        return [token.content for index, token in self.tokenizer.added_tokens_decoder.items() if index >= vocabulary]

    def ids(self, text: str) -> list[int]:
        return self._tokenized([text], add_special_tokens=False)[0]

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        return [self.tokenizer.decode([index]) for index in ids]

    def stop_texts(self) -> list[str]:
        return self.token_texts(self.stop_ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Return a response as rewards see it. An id that the tokenizer lacks gives no text."""
        known, hidden = len(self.tokenizer), self.structure
        return without_images(self.tokenizer.decode([index for index in ids if index < known and index not in hidden]))

    @cached_property
    def structure(self) -> set[int]:
        """Return the special tokens that only frame a turn. Others, such as a special `<think>`, are text."""
        special = {index: token for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        named = {getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk", "sep", "cls")}
        frame = self.template.probe(self.template.finished, ANSWERED).partition(QUESTION)[2] if self.template else ""
        framing = {index for index in self.ids(frame) if index in special}
        reasoning = {index for index in framing for tags in TAGS if special[index].content in "".join(tags)}
        return (named | framing - reasoning | set(self.stop_ids)) - {None}

    def finished_text(self, prompt: Prompt, response: Response) -> str:
        if isinstance(prompt, str) or not self.template:
            return self.prompt_text(prompt) + self.response_text(prompt, response)[0]
        return self.template.finished([*prompt, as_turn(response)])

    def _encode(self, prompts: Sequence[Prompt], texts: list[str]) -> list[list[int]]:
        """Tokenize the texts. A templated one, or one that starts with BOS, already has its special tokens."""
        bos = self.tokenizer.bos_token
        encoded: list[list[int]] = [[] for _ in texts]
        calls: dict[tuple[int, bool], list[int]] = {}
        for row, characters in enumerate(accumulate(map(len, texts))):
            has_special_tokens = self._is_templated(prompts[row]) or bool(bos and texts[row].startswith(bos))
            calls.setdefault((characters // CHARACTERS_A_CALL, has_special_tokens), []).append(row)
        for (_, has_special_tokens), rows in calls.items():
            for row, ids in zip(
                rows, self._tokenized([texts[row] for row in rows], not has_special_tokens), strict=True
            ):
                encoded[row] = self.opening_ids + ids if self._is_templated(prompts[row]) else ids
        return encoded

    def _tokenized(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        expanded = list(map(self.images.expanded if self.images else without_images, texts))
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
        rows = self.tokenizer(expanded, **options)["input_ids"]
        return list(map(self.images.marked, texts, rows) if self.images else rows)

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or (ids[-1:] == [eos] and len(ids) > 1) else [*ids, eos]

    def _is_templated(self, prompt: Prompt) -> bool:
        return not isinstance(prompt, str) and self.template is not None


def _shared(start: list[int], ids: list[int]) -> int:
    return next((at for at, (one, other) in enumerate(zip(start, ids, strict=False)) if one != other), len(start))


def _split(start: list[int], ids: list[int]) -> Exchange:
    """Split `ids` after the prompt. A token that spans both is the response's, and the prompt gets at least one."""
    split = max(1, min(_shared(start, ids), len(ids) - 1))
    return ids[:split], ids[split:]


def _text_alone(message: Message) -> str:
    for name in (reasoning_field(message), "tool_calls", "tools", "chat_template_kwargs"):
        if name and message.get(name):
            needs = "messages and a chat template (data.chat_template names one)"
            raise Unrenderable(f"it has {name!r}, which needs {needs}")
    return str(message["content"])


def encoded_prompts(chat: Chat, prompts: list[Prompt]) -> tuple[list[list[int]], list[str]]:
    """Return each prompt's ids, and the reasoning tag that it leaves open, if any."""
    texts = [chat.prompt_text(prompt) for prompt in prompts]
    return chat.encode_prompts(prompts, texts), [tags.opening if tags else "" for tags in map(left_open, texts)]
