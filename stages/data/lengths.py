"""Finds the rows that are too long, and shortens them. The functions that take a tokenizer run beside it."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from conf.errors import Refusal
from conf.schema import Config
from stages.chat import encode, encode_exchanges, render
from stages.data.layouts import Example
from stages.data.messages import Content
from stages.data.rows import BadRow
from stages.model_files import model_config

SLACK = 4  # tokens that no byte accounts for: BOS, EOS, a leading space
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)


@dataclass(frozen=True)
class Limits:
    prompt: int
    whole: int  # a prompt with a given response
    origin: str  # for messages


def token_models(config: Config) -> list[str]:
    """The paths of the workflow's models that are handed token ids. A frozen reward model gets text."""
    stages = [*config.workflow.stages.values(), *config.workflow.eval.values()]
    models = [config.models.get(stage.model or "") for stage in stages if stage.when and stage.op != "score"]
    return list(dict.fromkeys(model.path for model in models if model and model.path and not model.is_callable))


def find_limits(config: Config, tokenizer_path: str) -> Limits:
    longest, new = config.data.max_prompt_tokens, config.sampling.max_new_tokens
    positions, path = min((_positions(path), path) for path in [tokenizer_path, *token_models(config)])
    if config.workflow.data != "prompts":
        whole = int(min(longest + new, positions))
        cause = f"the positions of '{path}'" if whole == positions else "that plus sampling.max_new_tokens"
        origin = f"data.max_prompt_tokens={longest}, or with a response {whole} tokens ({cause})"
        return Limits(min(longest, whole - 2), whole, origin)
    if new >= positions:
        raise Refusal(
            f"sampling.max_new_tokens={new} leaves no room for a prompt in the {positions} positions of '{path}'. "
            "Lower it."
        )
    if longest + new <= positions:
        return Limits(longest, longest + new, f"data.max_prompt_tokens={longest}")
    origin = f"{positions - new} tokens (the {positions} positions of '{path}' less sampling.max_new_tokens={new})"
    return Limits(int(positions - new), int(positions), origin)


def _positions(path: str) -> float:
    config = model_config(path)
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or math.inf
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return max(positions, int(scaling.get("factor", 0) * scaling.get("original_max_position_embeddings", 0)))


class Screen:
    """Passes most rows without tokenising them, because a token covers at least one byte."""

    def __init__(self, tokenizer: Any, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._overheads: dict[tuple[str, ...], float] = {}

    def surely_fits(self, example: Example) -> bool:
        prompt = example.prompt
        size: float
        if isinstance(prompt, str):
            size = _bytes(prompt) + SLACK
        elif any(len(message) > 2 for message in prompt):  # tools and their calls
            return False
        else:
            roles = tuple(message["role"] for message in prompt)
            if roles not in self._overheads:
                self._overheads[roles] = self._tokenizer.apply(template_overhead, roles, bool(example.responses))
            size = self._overheads[roles] + sum(_bytes(message["content"]) + SLACK for message in prompt)
        response = max(map(_bytes, example.responses), default=0)
        return size <= self._limits.prompt and (not response or size + response + SLACK <= self._limits.whole)


def _bytes(text: str) -> int:
    """Some tokenizers expand a character first, such as ㎡ to m2."""
    if text.isascii():
        return len(text)
    return max(len(form.encode(errors="replace")) for form in (text, unicodedata.normalize("NFKC", text)))


def template_overhead(tokenizer: Any, roles: tuple[str, ...], finished: bool) -> float:
    """The bytes that the template adds to these turns; infinite where it refuses them or repeats their text."""

    def added(text: str) -> int:
        turns = [{"role": role, "content": text} for role in roles]
        sizes = [len(render(tokenizer, turns).encode())]
        sizes += [len(render(tokenizer, turns, text).encode()) - len(text)] if finished else []
        return max(sizes) - len(text) * len(roles)

    try:
        return added("x") if added('a "b"\n<c>') <= added("x") else math.inf
    except TEMPLATE_ERRORS:
        return math.inf


def token_counts(tokenizer: Any, examples: list[Example]) -> list[tuple[int, int] | BadRow]:
    """The tokens of each prompt, and of the prompt with its longer response."""
    try:
        if not examples[0].responses:
            return [(len(ids), len(ids)) for ids in encode(tokenizer, [example.prompt for example in examples])]
        prompts = [example.prompt for example in examples]
        sides = [
            encode_exchanges(tokenizer, prompts, side)
            for side in zip(*(one.responses for one in examples), strict=True)
        ]
        return [
            (max(len(start) for start, _ in row), max(len(start) + len(end) for start, end in row))
            for row in zip(*sides, strict=True)
        ]
    except TEMPLATE_ERRORS as error:
        if len(examples) == 1:
            return [BadRow(f"the model's chat template refuses it: {error}")]
        return [token_counts(tokenizer, [example])[0] for example in examples]


def shortened(tokenizer: Any, example: Example, limits: Limits) -> Example | BadRow:
    """A prompt loses its start and a response its end. The text is cut, so the template stays whole."""
    while not isinstance(counts := token_counts(tokenizer, [example])[0], BadRow):
        excess, overall = counts[0] - limits.prompt, counts[1] - limits.whole
        if excess <= 0 and overall <= 0:
            return example
        if excess <= 0 and counts[1] - counts[0] > overall + 1:
            keep = counts[1] - counts[0] - overall - 1
            longest = max(example.responses, key=lambda text: len(_ids(tokenizer, text)))
            keep = min(keep, len(_ids(tokenizer, longest)) - 1)
            responses = tuple(_start_of(tokenizer, text, keep) for text in example.responses)
            if all(responses) and responses != example.responses:
                example = example._replace(responses=responses)
                continue
        if not (prompt := _without_start(tokenizer, example.prompt, max(excess, overall if excess <= 0 else 0))):
            return BadRow(f"no text of it is left within {limits.origin}")
        example = example._replace(prompt=prompt)
    return counts


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _start_of(tokenizer: Any, text: str, tokens: int) -> str:
    ids = _ids(tokenizer, text)
    if len(ids) <= tokens:
        return text
    return text[: min(len(tokenizer.decode(ids[:tokens]).rstrip("\ufffd")), len(text) - 1)]


def _without_start(tokenizer: Any, prompt: Content, tokens: int) -> Content:
    if isinstance(prompt, str):
        kept = len(tokenizer.decode(_ids(tokenizer, prompt)[tokens:]).lstrip("\ufffd"))
        return prompt[max(len(prompt) - kept, 1) :]
    asked = [at for at, message in enumerate(prompt) if message["role"] == "user"] or [len(prompt) - 1]
    if len(asked) > 1:  # the oldest exchange goes first
        return prompt[: asked[0]] + prompt[asked[1] :]
    text = _without_start(tokenizer, prompt[asked[0]]["content"], tokens)
    return text and [{**message, "content": text} if at == asked[0] else message for at, message in enumerate(prompt)]
