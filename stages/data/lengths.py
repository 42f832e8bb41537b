"""Finds the rows that are too long, and shortens them. The functions that take a tokenizer run beside it."""

import math
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass

from conf.errors import Refusal
from conf.schema import Config, DataConfig, ModelConfig
from stages.chat import ROW_FIELDS, Message, Response, Unrenderable, as_turn
from stages.chat.dialogues import encode_dialogue, trained_turns
from stages.chat.reasoning import has_reasoning, reasoning_field
from stages.chat.tokens import Chat, Exchange
from stages.data.layouts import Example
from stages.data.messages import Content, without_answer
from stages.data.rows import BadRow
from stages.data.tokenizer import Tokenizer
from stages.model_files.folders import model_config
from stages.model_files.metadata import positions, text_config
from stages.ops.registry import find_op

SLACK = 4  # tokens that no byte accounts for: BOS, EOS, a leading space


@dataclass(frozen=True)
class Limits:
    prompt: int
    whole: int  # a prompt with a given response
    origin: str  # for messages
    vocabulary: float  # the rows of the smallest embedding table
    scored: bool  # whether responses are encoded for a reward model
    all_turns: bool = False  # then `prompt` limits what comes before the first turn that is trained on


def token_models(config: Config) -> list[ModelConfig]:
    """The workflow's models that are handed token ids. A frozen reward model gets text."""
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    models = [config.models.get(stage.model or "") for stage in stages if stage.when and stage.op != "score"]
    return [model for model in models if model and model.path and not model.is_callable]


def find_limits(config: Config, owner: ModelConfig) -> Limits:
    """`owner` is the model whose tokenizer encodes the data."""
    longest, new = config.data.max_prompt_tokens, config.sampling.max_new_tokens
    stored = {str(model.path): model_config(model) for model in [owner, *token_models(config)]}
    most, path = min((positions(described), path) for path, described in stored.items())
    vocabulary = min(text_config(described).get("vocab_size") or math.inf for described in stored.values())
    updates = [op for stage in config.workflow.stages.values() if stage.when and (op := find_op(stage.op)).trains]
    encoding = vocabulary, bool(updates) and all(op.needs == "scores" for op in updates)
    if config.workflow.data != "prompts":
        whole = int(min(config.longest_sample, most))
        cause = "data.max_tokens" if config.data.max_tokens else "set data.max_tokens for another limit"
        if whole == most:
            cause = f"the positions of '{path}'"
        origin = f"{whole} tokens ({cause})"
        if config.data.max_tokens and longest == DataConfig.max_prompt_tokens:  # only the whole is limited
            longest = whole
        else:
            origin = f"data.max_prompt_tokens={longest}, or with a response {origin}"
        return Limits(min(longest, whole - 2), whole, origin, *encoding, all_turns=config.data.train_on == "all")
    if new >= most:
        raise Refusal(
            f"sampling.max_new_tokens={new} leaves no room for a prompt in the {most} positions of '{path}'. Lower it."
        )
    if longest + new <= most:
        return Limits(longest, longest + new, f"data.max_prompt_tokens={longest}", *encoding)
    origin = f"{most - new} tokens (the {most} positions of '{path}' less sampling.max_new_tokens={new})"
    return Limits(int(most - new), int(most), origin, *encoding)


class Screen:
    """Passes most rows without tokenising them, because a token covers at least one byte.

    A template treats plain turns alike, so one probe stands for all the rows that have the same roles.
    """

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._overheads: dict[tuple[str, ...], float] = {}
        self._unembedded: list[str] | None = None

    def surely_fits(self, example: Example) -> bool:
        prompt = example.prompt
        responses = [response for response in example.responses if isinstance(response, str)]
        if len(responses) < len(example.responses):
            return False
        size: float
        if isinstance(prompt, str):
            texts, size = [prompt], 0
        elif not self._is_plain(prompt, responses):
            return False
        else:
            roles = tuple(message["role"] for message in prompt)
            if roles not in self._overheads:
                self._overheads[roles] = self._tokenizer.apply(template_overhead, roles, bool(responses), self._limits)
            texts, size = [message["content"] for message in prompt], self._overheads[roles]
        if self._unembedded is None:
            self._unembedded = self._tokenizer.apply(Chat.tokens_beyond, self._limits.vocabulary)
        if any(token in text for token in self._unembedded for text in (*texts, *responses)):
            return False
        size += sum(_bytes(text) + SLACK for text in texts)
        response = max(map(_bytes, responses), default=0)
        return size <= self._limits.prompt and (not response or size + response + SLACK <= self._limits.whole)

    def _is_plain(self, prompt: list[Message], responses: list[str]) -> bool:
        earlier = [message["content"] for message in prompt] if self._limits.all_turns else []
        return all(len(message) <= 2 for message in prompt) and not any(map(has_reasoning, responses + earlier))


def _bytes(text: str) -> int:
    """Some tokenizers expand a character first, such as ㎡ to m2."""
    if text.isascii():
        return len(text)
    return max(len(form.encode(errors="replace")) for form in (text, unicodedata.normalize("NFKC", text)))


def template_overhead(chat: Chat, roles: tuple[str, ...], finished: bool, limits: Limits) -> float:
    """The bytes that the template adds to these turns; infinite where it refuses them or repeats their text."""

    def added(text: str) -> float:
        turns = [{"role": role, "content": text} for role in roles]
        if isinstance(token_counts(chat, [Example(turns, (text,) if finished else (), {})], limits)[0], BadRow):
            return math.inf
        whole = chat.prompt_text(turns) + ("".join(chat.response_text(turns, text)) if finished else "")
        longest = max(whole, chat.finished_text(turns, text), key=len) if limits.scored or limits.all_turns else whole
        texts = len(roles) + 1 if finished else len(roles)
        return len(longest.encode()) - len(text) * texts

    return added("x") if added('a "b"\n<c>') <= added("x") else math.inf


def token_counts(chat: Chat, examples: list[Example], limits: Limits) -> list[tuple[int, int] | BadRow]:
    """The tokens of each prompt, and of the prompt with its longer response. Or why the model cannot take it."""
    try:
        for example in examples:
            chat.check(example.prompt, example.responses)
        rows = _exchanges(chat, examples, limits)
    except Unrenderable as error:
        if len(examples) == 1:
            return [BadRow(error)]
        return [token_counts(chat, [example], limits)[0] for example in examples]
    counts: list[tuple[int, int] | BadRow] = []
    for row in rows:
        if (highest := max(max((*start, *end), default=0) for start, end in row)) >= limits.vocabulary:
            token = chat.tokenizer.convert_ids_to_tokens(highest)
            counts.append(
                BadRow(f"its token {token!r} has id {highest}, and the model's vocab_size is {limits.vocabulary}")
            )
        else:
            prompt = len(row[0][0]) if limits.all_turns else max(len(start) for start, _ in row)
            counts.append((prompt, max(len(start) + len(end) for start, end in row)))
    return counts


def _exchanges(chat: Chat, examples: list[Example], limits: Limits) -> list[list[Exchange]]:
    """For each example: its prompt alone, each side of its pair, or each sequence of its dialogue."""
    if limits.all_turns:
        return [[sequence[:2] for sequence in encode_dialogue(chat, one.prompt, *one.responses)] for one in examples]
    prompts = [example.prompt for example in examples]
    encode = chat.encode_scored if limits.scored else chat.encode_exchanges
    sides = [encode(prompts, side) for side in zip(*(one.responses for one in examples), strict=True)]
    sides = sides or [[(ids, []) for ids in chat.encode_prompts(prompts)]]
    return [list(row) for row in zip(*sides, strict=True)]


def shortened(chat: Chat, example: Example, limits: Limits) -> Example | BadRow:
    """A prompt loses its start and a response its end. The text is cut, so the template stays whole."""
    if limits.all_turns:
        example = _first_turns(chat, example, limits)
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
        if not (prompt := _without_start(chat, example.prompt, max(excess, overall if excess <= 0 else 0))):
            return BadRow(f"no text of it is left within {limits.origin}")
        example = example._replace(prompt=prompt)
    return counts


def _first_turns(chat: Chat, example: Example, limits: Limits) -> Example:
    """As many turns as fit, and at least one. So each that is trained on keeps all that led to it."""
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
    return up_to(turns[max(bisect_left(turns, True, key=is_too_long) - 1, 0)]) if turns else example


def _texts(response: Response) -> dict[str, str]:
    """What may be cut, in the order in which it is generated. A tool call stays whole."""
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


def _without_start(chat: Chat, prompt: Content, tokens: int) -> Content:
    if isinstance(prompt, str):
        kept = len(chat.tokenizer.decode(chat.ids(prompt)[tokens:]).lstrip("\ufffd"))
        return prompt[max(len(prompt) - kept, 1) :]
    asked = [at for at, message in enumerate(prompt) if message["role"] == "user"] or [len(prompt) - 1]
    if len(asked) > 1:  # the oldest exchange goes first
        first, *rest = prompt[: asked[0]] + prompt[asked[1] :]
        return [first | {name: prompt[0][name] for name in ROW_FIELDS if name in prompt[0]}, *rest]
    text = _without_start(chat, prompt[asked[0]]["content"], tokens)
    return text and [{**message, "content": text} if at == asked[0] else message for at, message in enumerate(prompt)]
