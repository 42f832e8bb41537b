"""Times are predicted for `Lengths` in which a response ends at each token with one chance, or at its limit."""

import math
from dataclasses import dataclass
from functools import cached_property

from conf.errors import Refusal
from conf.schema import Config
from conf.tasks import training_paths


@dataclass(frozen=True)
class Lengths:
    """`prompt` and `response` are mean numbers of tokens."""

    prompt: float
    response: float
    limit: int  # of a response
    assumed: tuple[str, ...] = ()  # the settings that would replace a guess

    @cached_property
    def end_chance(self) -> float:
        """Return the chance of ending at a token that gives responses their mean length."""
        if self.response >= self.limit:
            return 0.0
        low, high = 0.0, 1 / self.response
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if mean_length(middle, self.limit) > self.response else (low, middle)
        return high

    def longest(self, responses: float) -> float:
        """Return the expected length of the longest of so many `responses`."""
        if not self.end_chance:
            return self.limit
        return max(self.response, min(self.limit, (math.log(max(responses, 1)) + 0.58) / self.end_chance))

    @cached_property
    def context(self) -> float:
        """Return the mean number of tokens before a response token. Long responses weigh more, having more tokens."""
        ends = self.end_chance * self.limit
        if ends < 1e-3:
            return self.prompt + self.response / 2
        return self.prompt + (1 - math.exp(-ends) * (1 + ends)) / self.end_chance**2 / self.response


@dataclass(frozen=True)
class Seen:
    """`Seen` holds what a finished run has shown of its data's lengths."""

    data: str  # its `runtime.data_path`
    prompt: float | None
    end_chance: float | None  # None where its responses were made to reach their limit


def mean_length(end_chance: float, limit: int) -> float:
    return -math.expm1(-end_chance * limit) / end_chance if end_chance else limit


def length_limits(config: Config) -> tuple[int, int]:
    """Return the most tokens of a prompt and of a response."""
    if config.workflow.data == "prompts":
        return config.longest_prompt, config.max_new_tokens
    return config.longest_sample, config.longest_sample


def expected_lengths(config: Config, seen: Seen | None = None, share: float = 0.5) -> Lengths:
    """Take the means from the settings, a run on the same data, or the data. What is left is `share` of its limit."""
    prompt_limit, limit = length_limits(config)
    prompt, response = config.plan.prompt_tokens, config.plan.response_tokens
    for key, mean, most in (("prompt", prompt, prompt_limit), ("response", response, limit)):
        if mean and mean > most:
            raise Refusal(f"plan.{key}_tokens is {mean:g}, but no {key} has more than {most} tokens. It is their mean.")
    if all(alone.sampling.ignore_eos for alone in config.by_task.values()) and config.workflow.data == "prompts":
        response = response or limit
    if seen and seen.data == str(training_paths(config)):
        prompt = prompt or (seen.prompt and min(seen.prompt, prompt_limit))
        if not response and seen.end_chance is not None:
            response = mean_length(seen.end_chance, limit)
    if config.row_lengths and not config.rollouts_give_rewards:
        prompt, response = prompt or config.row_lengths.mean_prompt, response or config.row_lengths.mean_response
    if config.workflow.data != "prompts":  # the two share one limit
        share /= 2
    assumed = tuple(f"plan.{key}_tokens" for key, mean in (("prompt", prompt), ("response", response)) if not mean)
    return Lengths(prompt or share * prompt_limit, response or share * limit, limit, assumed)


def lengths_are_assumed(config: Config) -> bool:
    """Return whether neither a limit nor the data says how long a row may be."""
    return not (config.row_limit or config.row_lengths)


def room_in_words(config: Config) -> str:
    """Say how long a row the plan has room for, and why."""
    is_prompts = config.workflow.data == "prompts"
    what, tokens = ("prompts", config.longest_prompt) if is_prompts else ("rows", config.longest_sample)
    if config.row_limit == tokens:
        why = f"the limit of {limit_key(config)}"
    elif config.row_lengths and tokens == measured_tokens(config):
        row = config.row_lengths.longest_row
        why = f"as measured in the data ({row})" if row else "as measured in the data"
    elif config.row_lengths:
        why = "which is assumed, since the data does not show all that a prompt will hold"
    else:
        why = "which is assumed, since the data or its tokenizer is not at hand. A launch measures the rows"
    room = f"Room for {what} of {tokens:,} tokens, {why}."
    if config.has_images:
        how = "measured" if config.row_lengths and config.row_lengths.image_tokens else "assumed"
        room += f" A row's images take up to {config.most_image_tokens:,} tokens, as {how}."
    if not config.runtime.benchmarks:
        return room
    if config.row_lengths and config.row_lengths.benchmark_sample:
        return f"{room} Room for lm-eval's requests of {config.row_lengths.benchmark_sample:,} tokens."
    return f"{room} A launch adds room for lm-eval's requests."


def limit_key(config: Config) -> str:
    return "data.max_prompt_tokens" if config.workflow.data == "prompts" else "data.max_tokens"


def measured_tokens(config: Config) -> int:
    """Return the tokens of the data's longest row, as `limit_key` counts them."""
    assert config.row_lengths
    return config.row_lengths.prompt if config.workflow.data == "prompts" else config.row_lengths.sample
