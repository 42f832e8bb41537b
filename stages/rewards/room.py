"""This module finds the prompts that a reward model or a frozen judge could not read with any response."""

from conf.schema.reward import JudgeConfig
from stages.chat import Prompt
from stages.chat.tokens import Chat
from stages.rewards import judging
from stages.rewards.samples import Sample

TEMPLATE_BYTES = 2000  # more than a template or a judge's instructions add to a text
SHORTEST_RESPONSE = "a"


def may_be_too_long(sample: Sample, judge: JudgeConfig, positions: float) -> bool:
    """Screen a sample without a tokenizer, by the rule that a token covers at least one byte."""
    shown = [sample.prompt, judge.rubric, sample.row if judge.columns else None]
    return 2 * len(ascii(shown)) + TEMPLATE_BYTES > positions


def least_tokens(chat: Chat, samples: list[Sample], judge: JudgeConfig) -> list[int]:
    """Return how many tokens the model reads for each sample's prompt, with the shortest response."""
    prompts: list[Prompt] = [sample.prompt for sample in samples]
    if judge.rubric:
        prompts = [judging.question(sample, judge) for sample in samples]
    return list(map(len, chat.encode_finished(prompts, [SHORTEST_RESPONSE] * len(prompts))))
