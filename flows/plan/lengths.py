"""The lengths that times are predicted for. A response ends at each token with the same chance, or at its limit."""

import math
from dataclasses import dataclass
from functools import cached_property

from conf.errors import Refusal
from conf.schema import Config


@dataclass(frozen=True)
class Lengths:
    """In tokens. `prompt` and `response` are means."""

    prompt: float
    response: float
    limit: int  # of a response
    assumed: tuple[str, ...] = ()  # the settings that would replace a guess

    @cached_property
    def end_chance(self) -> float:
        """The one at which responses have their mean."""
        if self.response >= self.limit:
            return 0.0
        low, high = 0.0, 1 / self.response
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if mean_length(middle, self.limit) > self.response else (low, middle)
        return high

    def longest(self, responses: float) -> float:
        """What the longest of so many is expected to have."""
        if not self.end_chance:
            return self.limit
        return max(self.response, min(self.limit, (math.log(max(responses, 1)) + 0.58) / self.end_chance))

    @cached_property
    def context(self) -> float:
        """How many tokens come before a response's token, on average. Long responses have more of the tokens."""
        ends = self.end_chance * self.limit
        if ends < 1e-3:
            return self.prompt + self.response / 2
        return self.prompt + (1 - math.exp(-ends) * (1 + ends)) / self.end_chance**2 / self.response


@dataclass(frozen=True)
class Seen:
    """What a run has shown of its data."""

    data: str  # its `runtime.data_path`
    prompt: float | None
    end_chance: float | None  # None where its responses were made to reach their limit


def mean_length(end_chance: float, limit: int) -> float:
    return -math.expm1(-end_chance * limit) / end_chance if end_chance else limit


def length_limits(config: Config) -> tuple[int, int]:
    """Of a prompt and of a response."""
    whole = config.data.max_tokens
    return (whole, whole) if whole else (config.data.max_prompt_tokens, config.sampling.max_new_tokens)


def expected_lengths(config: Config, seen: Seen | None = None, share: float = 0.5) -> Lengths:
    """As the settings state them, or as a run on the same data had them. What is left is `share` of its limit."""
    prompt_limit, limit = length_limits(config)
    prompt, response = config.plan.prompt_tokens, config.plan.response_tokens
    for key, mean, most in (("prompt", prompt, prompt_limit), ("response", response, limit)):
        if mean and mean > most:
            raise Refusal(f"plan.{key}_tokens is {mean:g}, but no {key} has more than {most} tokens. It is their mean.")
    if config.sampling.ignore_eos and config.workflow.data == "prompts":
        response = response or limit
    if seen and seen.data == str(config.runtime.data_path):
        prompt = prompt or (seen.prompt and min(seen.prompt, prompt_limit))
        if not response and seen.end_chance is not None:
            response = mean_length(seen.end_chance, limit)
    if config.data.max_tokens:  # the two share one limit
        share /= 2
    assumed = tuple(f"plan.{key}_tokens" for key, mean in (("prompt", prompt), ("response", response)) if not mean)
    return Lengths(prompt or share * prompt_limit, response or share * limit, limit, assumed)
