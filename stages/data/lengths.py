"""This module finds and shortens the rows that are too long. Functions that take a `Chat` run beside the tokenizer."""

import json
import math
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass

from conf.errors import Refusal
from conf.schema import Config, ModelConfig
from stages.chat import Message, Response, Unrenderable, as_turn, row_fields
from stages.chat.dialogues import encode_dialogue, trained_turns
from stages.chat.reasoning import has_reasoning, reasoning_field
from stages.chat.tokens import Chat, Exchange
from stages.data.layouts import Example
from stages.data.messages import Content, without_answer
from stages.data.rows import BadRow
from stages.data.tokenizer import Tokenizer
from stages.images.references import ImageRef, has_images, split_at_images
from stages.model_files.folders import model_config
from stages.model_files.metadata import positions, text_config
from stages.ops.registry import find_op

SLACK = 4  # tokens that no byte accounts for: BOS, EOS, a leading space
MAX_ROW_TOKENS = 2**21  # whatever the model's positions, since tokenizing takes about 400 bytes a token
PIECE = 2**16  # characters. A much longer text is counted in pieces before it is tokenized whole
MANY_MESSAGES = 64  # encoding a dialogue turn by turn takes the square of their number
Counts = tuple[int, int]  # the tokens of a prompt, and of the prompt with its longer response


@dataclass(frozen=True)
class RowLimits:
    prompt: int
    whole: int  # the most tokens in a prompt and its response together
    origin: str  # where the limits come from, in words
    vocabulary: float  # the rows of the smallest embedding table
    scored: bool  # whether responses are encoded for a reward model
    overlong: str  # what happens to a longer row: drop, truncate or refuse
    sizes_the_plan: bool  # if so, the plan has room for these limits, and the rows' own lengths matter little
    dropped_beyond: float = math.inf  # a longer prompt is dropped, although other long rows are refused

    def admit(self, counts: Counts) -> bool:
        return counts[0] <= self.prompt and counts[1] <= self.whole


def token_models(config: Config) -> list[ModelConfig]:
    """Return the workflow's models that are handed token ids. A frozen reward model gets text."""
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    readers = [stage.model for stage in stages if stage.when and stage.model and find_op(stage.op).role != "reward"]
    models = map(config.models.get, readers)
    return [model for model in models if model and model.path and not model.is_callable]


def find_limits(config: Config, owner: ModelConfig, held_out: bool) -> RowLimits:
    """Return the limits on a row. `owner` is the model whose tokenizer encodes the data."""
    settings, trains = config.data, bool(config.workflow.stages)
    longest, whole, overlong = settings.max_prompt_tokens, settings.max_tokens, settings.overlong
    if overlong == "auto" and held_out and trains:  # the limits are for training, and an evaluation takes every row
        longest = whole = None
    is_limited = bool(longest if config.workflow.data == "prompts" else whole)
    dropped_beyond = math.inf
    if overlong == "auto":
        overlong = "drop" if is_limited and trains else "refuse"
        if longest and trains:
            dropped_beyond = longest

    stored = {str(model.path): model_config(model) for model in [owner, *token_models(config)]}
    most, path = min((positions(described), path) for path, described in stored.items())
    room = f"positions of '{path}'" if most <= MAX_ROW_TOKENS else "that Rota takes in one row"
    most = int(min(most, MAX_ROW_TOKENS))
    vocabulary = min(text_config(described).get("vocab_size") or math.inf for described in stored.values())
    ops = [find_op(stage.op) for stage in config.workflow.stages.values() if stage.when]
    updates = [op for op in ops if op.trains]
    scored = bool(updates) and all(op.needs == "scores" for op in updates)

    new = config.sampling.max_new_tokens
    if config.workflow.data != "prompts":
        cause = "data.max_tokens" if whole and whole < most else f"the {most} {room}"
        whole = min(whole or most, most)
        origin = f"{whole} tokens ({cause})"
        if longest:
            origin = f"data.max_prompt_tokens={longest}, or with a response {origin}"
        longest = min(longest or whole, whole - 2)
    elif new >= most:
        raise Refusal(f"sampling.max_new_tokens={new} leaves no room for a prompt in the {most} {room}. Lower it.")
    elif longest and longest + new <= most:
        whole, origin = longest + new, f"data.max_prompt_tokens={longest}"
    else:
        longest, whole = most - new, most
        origin = f"{longest} tokens (the {most} {room} less sampling.max_new_tokens={new})"
    return RowLimits(longest, whole, origin, vocabulary, scored, overlong, is_limited, dropped_beyond)


class Screen:
    """A `Screen` bounds the tokens of most rows without tokenizing them, because a token covers at least one byte.

    A template treats plain turns alike, so one probe stands for all the rows that have the same roles.
    """

    def __init__(self, tokenizer: Tokenizer, limits: RowLimits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._overheads: dict[tuple[tuple[str, ...], tuple[bool, bool]], float] = {}
        self._unembedded: list[str] | None = None

    def at_most(self, example: Example) -> Counts | None:
        """Return counts that the example does not exceed, or None if only tokenizing can tell."""
        prompt = example.prompt
        responses = [response for response in example.responses if isinstance(response, str)]
        if len(responses) < len(example.responses) or has_images(prompt):
            return None
        overhead: float
        if isinstance(prompt, str):
            texts, overhead = [prompt], 0
        elif not _is_plain(prompt, responses, example.every_turn):
            return None
        else:
            form = tuple(message["role"] for message in prompt), (example.every_turn, example.by_any_marks)
            if form not in self._overheads:
                self._overheads[form] = self._tokenizer.apply(template_overhead, *form, bool(responses), self._limits)
            texts, overhead = [message["content"] for message in prompt], self._overheads[form]
        if self._unembedded is None:
            self._unembedded = self._tokenizer.apply(Chat.tokens_beyond, self._limits.vocabulary)
        if math.isinf(overhead) or any(token in text for token in self._unembedded for text in (*texts, *responses)):
            return None
        size = int(overhead) + sum(_bytes(text) + SLACK for text in texts)
        return size, size + max((_bytes(response) + SLACK for response in responses), default=0)


def _is_plain(prompt: list[Message], responses: list[str], every_turn: bool) -> bool:
    earlier = [message["content"] for message in prompt] if every_turn else []
    return all(len(message) <= 2 for message in prompt) and not any(map(has_reasoning, responses + earlier))


def _bytes(text: str) -> int:
    """Return the text's bytes, also after normalization: some tokenizers first expand ㎡ to m2."""
    if text.isascii():
        return len(text)
    return max(len(form.encode(errors="replace")) for form in (text, unicodedata.normalize("NFKC", text)))


def template_overhead(
    chat: Chat, roles: tuple[str, ...], trained: tuple[bool, bool], finished: bool, limits: RowLimits
) -> float:
    """Return the bytes that the template adds to these turns, or infinity if it refuses or repeats them."""

    def added(text: str) -> float:
        turns = [{"role": role, "content": text} for role in roles]
        example = Example(turns, (text,) if finished else (), {}, *trained)
        if isinstance(token_counts(chat, [example], limits)[0], BadRow):
            return math.inf
        whole = chat.prompt_text(turns) + ("".join(chat.response_text(turns, text)) if finished else "")
        longest = max(whole, chat.finished_text(turns, text), key=len) if limits.scored or any(trained) else whole
        texts = len(roles) + 1 if finished else len(roles)
        return len(longest.encode()) - len(text) * texts

    return added("x") if added('a "b"\n<c>') <= added("x") else math.inf


def token_counts(chat: Chat, examples: list[Example], limits: RowLimits) -> list[Counts | BadRow]:
    """Return each example's counts, or why the model cannot take it. Counting may stop once it is over the limits."""
    try:
        excesses = [_counts_if_far_over(chat, example, limits) for example in examples]
        others = [example for example, excess in zip(examples, excesses, strict=True) if not excess]
        for example in others:
            chat.check(example.prompt, example.responses)
        rows = _exchanges(chat, others, limits)
    except Unrenderable as error:
        if len(examples) == 1:
            return [BadRow(error)]
        return [token_counts(chat, [example], limits)[0] for example in examples]
    counts = (_counts_of(chat, row, example.every_turn, limits) for row, example in zip(rows, others, strict=True))
    return [excess or next(counts) for excess in excesses]


def _counts_of(chat: Chat, row: list[Exchange], every_turn: bool, limits: RowLimits) -> Counts | BadRow:
    """Count a row's tokens. With `every_turn`, the prompt is what comes before the first turn that is trained on."""
    highest = max(max((*start, *end), default=0) for start, end in row)
    if highest >= limits.vocabulary:
        token = chat.tokenizer.convert_ids_to_tokens(highest)
        return BadRow(f"its token {token!r} has id {highest}, and the model's vocab_size is {limits.vocabulary}")
    prompt = len(row[0][0]) if every_turn else max(len(start) for start, _ in row)
    return prompt, max(len(start) + len(end) for start, end in row)


def image_tokens(chat: Chat, rows: list[list[ImageRef]]) -> list[int]:
    """Return the tokens of each row's images. For a model that reads a word in its place, an image counts as one."""
    return [sum(map(chat.images.count, images)) if chat.images else len(images) for images in rows]


class AtLeast(int):
    """`AtLeast` is a count of tokens that was stopped early."""


def _counts_if_far_over(chat: Chat, example: Example, limits: RowLimits) -> Counts | None:
    """Find a huge example too long without tokenizing it whole, which would take gigabytes."""
    if not isinstance(example.prompt, str) and len(example.prompt) > limits.whole:  # a message takes a token
        return 1 if example.every_turn else len(example.prompt), AtLeast(len(example.prompt))
    has_many_turns = example.every_turn and not isinstance(example.prompt, str) and len(example.prompt) > MANY_MESSAGES
    if not has_many_turns and len(json.dumps(example[:2], ensure_ascii=False)) < 4 * PIECE:
        return None
    turns = [as_turn(response) for response in example.responses]
    if example.every_turn and not isinstance(example.prompt, str):  # a later prompt may leave out their reasoning
        turns += [example.prompt[at] for at in trained_turns(example.prompt)]
    texts = ["".join(_texts(turn).values()) + str(turn.get("tool_calls") or "") for turn in turns]
    prompt = _fewest_tokens(chat, chat.prompt_text(example.prompt), limits.whole)
    whole = max([prompt, *(_fewest_tokens(chat, text, limits.whole) for text in texts)])
    if whole <= limits.whole:
        return None
    return 1 if example.every_turn else prompt, AtLeast(whole)


def _fewest_tokens(chat: Chat, text: str, enough: int) -> int:
    """Count by the piece, until there are more than `enough`. Each cut may have added a few."""
    tokens = 0
    for start in range(0, len(text), PIECE):
        tokens += max(len(chat.ids(text[start : start + PIECE])) - 4 * SLACK, 0)
        if tokens > enough:
            break
    return tokens


def _exchanges(chat: Chat, examples: list[Example], limits: RowLimits) -> list[list[Exchange]]:
    """Encode each example: its prompt alone, each side of its pair, or each sequence of its dialogue."""
    single = [example for example in examples if not example.every_turn]
    prompts = [example.prompt for example in single]
    encode = chat.encode_scored if limits.scored else chat.encode_exchanges
    sides = [encode(prompts, side) for side in zip(*(one.responses for one in single), strict=True)]
    rows = zip(*sides or [[(ids, []) for ids in chat.encode_prompts(prompts)]], strict=True)
    return [
        [sequence[:2] for sequence in encode_dialogue(chat, one.prompt, one.responses[0], one.by_any_marks)]
        if one.every_turn
        else list(next(rows))
        for one in examples
    ]


def shortened(chat: Chat, example: Example, limits: RowLimits) -> Example | BadRow:
    """Cut the start of the prompt and the end of each response. Only text is cut: template and images stay whole."""
    if example.every_turn:
        example = _first_turns(chat, example, limits)
    example = _roughly_cut(chat, example, limits)
    while not isinstance(counts := token_counts(chat, [example], limits)[0], BadRow):
        excess, overall = counts[0] - limits.prompt, counts[1] - limits.whole
        if excess <= 0 and overall <= 0:
            return example
        if excess <= 0 and counts[1] - counts[0] > overall + 1:
            longest = max(len(chat.ids("".join(_texts(response).values()))) for response in example.responses)
            keep = min(counts[1] - counts[0] - overall - 1, longest - 1)
            responses = tuple(_response_start(chat, response, keep) for response in example.responses)
            if keep > 0 and all(responses) and responses != example.responses:
                example = example._replace(responses=responses)
                continue
        prompt = _without_start(chat, example.prompt, excess if excess > 0 else overall)
        if not prompt:
            return BadRow(f"no text of it is left within {limits.origin}")
        example = example._replace(prompt=prompt)
    return counts


def _roughly_cut(chat: Chat, example: Example, limits: RowLimits) -> Example:
    """Cut what is huge down to a little over the limit, so that the exact cut has less to tokenize."""

    def cut(text: str, keep_the_end: bool) -> str:
        size = PIECE
        while size < len(text):
            part = text[-size:] if keep_the_end else text[:size]
            if _fewest_tokens(chat, part, limits.whole) > limits.whole:
                return part
            size *= 2
        return text

    def cut_message(message: Message) -> Message:
        pieces = split_at_images(message["content"])
        kept = [cut(piece, keep_the_end=True) if isinstance(piece, str) else piece.text for piece in pieces]
        return message | {"content": "".join(kept)}

    def cut_response(response: Response) -> Response:
        kept = {name: cut(text, keep_the_end=False) for name, text in _texts(response).items()}
        return kept["content"] if isinstance(response, str) else response | kept

    prompt = example.prompt
    if isinstance(prompt, str):
        prompt = cut(prompt, keep_the_end=True)
    else:
        prompt = _without_surplus_exchanges(chat, list(map(cut_message, prompt)), limits)
    return example._replace(prompt=prompt, responses=tuple(map(cut_response, example.responses)))


def _without_surplus_exchanges(chat: Chat, prompt: list[Message], limits: RowLimits) -> list[Message]:
    """Remove at once the oldest exchanges, as long as the prompt is over the limit without them too."""
    asked = [at for at, message in enumerate(prompt) if message["role"] == "user"]
    if has_images(prompt):  # later turns may ask about an image of the first
        return prompt

    def may_fit(exchanges: int) -> bool:
        if len(asked) - exchanges > limits.whole:
            return False
        text = chat.prompt_text(_without_exchanges(prompt, asked, exchanges))
        return _fewest_tokens(chat, text, limits.whole) <= limits.whole

    try:
        surplus = bisect_left(range(1, len(asked)), True, key=may_fit)
    except Unrenderable:
        return prompt
    return _without_exchanges(prompt, asked, surplus) if surplus else prompt


def _without_exchanges(prompt: list[Message], asked: list[int], exchanges: int) -> list[Message]:
    """Remove the oldest exchanges. `asked` holds the places of the user's messages."""
    first, *rest = prompt[: asked[0]] + prompt[asked[exchanges] :]
    return [first | row_fields(prompt), *rest]


def _first_turns(chat: Chat, example: Example, limits: RowLimits) -> Example:
    """Keep as many first turns as fit, and at least one, so that each trained turn keeps all that led to it."""
    if isinstance(example.prompt, str):
        return example
    messages = [*example.prompt, as_turn(example.responses[0])]

    def up_to(turn: int) -> Example:
        prompt, answer = without_answer(messages[: turn + 1])
        return example._replace(prompt=prompt, responses=(answer or "",))

    def is_too_long(turn: int) -> bool:
        counts = token_counts(chat, [up_to(turn)], limits)[0]
        return not isinstance(counts, BadRow) and counts[1] > limits.whole

    asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
    turns = [turn for turn in trained_turns(messages) if turn > asked]
    turns = turns[: limits.whole // 2]  # a turn takes a token and its stop
    return up_to(turns[max(bisect_left(turns, True, key=is_too_long) - 1, 0)]) if turns else example


def _texts(response: Response) -> dict[str, str]:
    """Return the texts that may be cut, in the order in which they are generated. A tool call stays whole."""
    turn = as_turn(response)
    return {name: turn[name] for name in (reasoning_field(turn), "content") if name}


def _response_start(chat: Chat, response: Response, tokens: int) -> Response:
    kept = {}
    for name, text in _texts(response).items():
        kept[name] = _start_of(chat, text, max(tokens, 0))
        tokens -= len(chat.ids(text))
    return kept["content"] if isinstance(response, str) else response | kept


def _start_of(chat: Chat, text: str, tokens: int) -> str:
    ids = chat.ids(text)
    if len(ids) <= tokens:
        return text
    return text[: min(len(chat.tokenizer.decode(ids[:tokens]).rstrip("\ufffd")), len(text) - 1)]


def _without_first_text(chat: Chat, content: str, tokens: int) -> str:
    """Cut the first stretch of text among a message's images. Return "" if no text would be left."""
    pieces = split_at_images(content)
    texts = [at for at, piece in enumerate(pieces) if isinstance(piece, str)]
    kept = [piece if isinstance(piece, str) else piece.text for piece in pieces]
    for at in texts[:1]:
        kept[at] = str(_without_start(chat, kept[at], tokens))
    return "".join(kept) if any(kept[at] for at in texts) else ""


def _without_start(chat: Chat, prompt: Content, tokens: int) -> Content:
    if isinstance(prompt, str) and has_images(prompt):
        return _without_first_text(chat, prompt, tokens)
    if isinstance(prompt, str):
        kept = len(chat.tokenizer.decode(chat.ids(prompt)[tokens:]).lstrip("\ufffd"))
        return prompt[max(len(prompt) - kept, 1) :]
    asked = [at for at, message in enumerate(prompt) if message["role"] == "user"] or [len(prompt) - 1]
    if len(asked) > 1 and not has_images(prompt[asked[0] : asked[1]]):  # the oldest exchange goes first
        return _without_exchanges(prompt, asked, 1)
    text = _without_start(chat, prompt[asked[0]]["content"], tokens)
    if not text:
        return ""
    return [{**message, "content": text} if at == asked[0] else message for at, message in enumerate(prompt)]
