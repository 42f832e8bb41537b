"""Before launch, this module checks a reward against its settings, the data's columns and the prompts' lengths."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from conf.errors import Refusal
from conf.schema import ModelConfig
from conf.schema.reward import JudgeConfig
from stages.chat import Prompt
from stages.chat.tokens import Chat
from stages.images.references import has_images
from stages.rewards import judging
from stages.rewards.functions import load_reward
from stages.rewards.reward import ColumnNeed, Sample, has_column, look_up

MOST_LISTED = 40
Row = dict[str, Any]
TEMPLATE_BYTES = 2000  # more than a template or a judge's instructions add to a text
SHORTEST_RESPONSE = "a"


def check_columns(
    name: str, settings: ModelConfig, sets: Mapping[str, Sequence[Row]], training: str | None = None
) -> None:
    """Refuse a reward that needs a column which the rows of a set lack. `sets` are by their names for a message.

    A mixture's reward meets rows without the column anyway, so a held-out set may then lack it altogether. With no
    `training` set, the held-out sets are that mixture.
    """
    mixture = sets[training] if training else [row for rows in sets.values() for row in rows]
    for need in load_reward(settings).needs() if settings.function else judging.needs(settings.judge):
        # A table has None where a row of a mixture lacks the column.
        filled = [any(look_up(row, column) is not None for column in need.columns) for row in mixture]
        if any(filled) and not all(filled):
            continue
        for source, rows in sets.items():
            if not any(has_column(row, column) for row in rows for column in need.columns):
                raise Refusal(_lacking(name, need, source, rows))


def check_settings(name: str, settings: ModelConfig, typed: Collection[str]) -> None:
    """Refuse a setting among the `typed` keys that this kind of function has no use for."""
    sight = f"models.{name}.see_images"
    if sight in typed and settings.function and not load_reward(settings).takes_images:
        raise Refusal(f"{sight} would do nothing: the reward '{settings.function}' reads only text.")
    key = f"models.{name}.call"
    if not (settings.function and {f"{key}.batch_size", f"{key}.concurrency", f"{key}.timeout_s"} & set(typed)):
        return
    reward = load_reward(settings)
    if f"{key}.timeout_s" in typed and reward.keeps_time:
        raise Refusal(f"{key}.timeout_s would do nothing: each test has the limit sandbox.timeout_s.")
    if f"{key}.batch_size" in typed and not reward.batched:
        raise Refusal(f"{key}.batch_size would do nothing: the function takes one sample at a time.")
    if f"{key}.concurrency" in typed and reward.runs == "in_turn":
        raise Refusal(f"{key}.concurrency would do nothing: the function is not async. Raise its num_cpu instead.")


def _lacking(name: str, need: ColumnNeed, source: str, rows: Iterable[Row]) -> str:
    wanted = " or ".join(map(repr, need.columns))
    seen = dict.fromkeys(column for row in rows for column in row)
    found = ", ".join(map(repr, list(seen)[:MOST_LISTED])) or "none"
    fix = need.fix.replace(" call.", f" models.{name}.call.")
    return (
        f"models.{name}: nothing fills {need.what}, since {source} has no column {wanted}. "
        f"Its columns beside the prompt: {found}.\n{fix}"
    )


def may_be_too_long(sample: Sample, judge: JudgeConfig, positions: float) -> bool:
    """Screen a sample without a tokenizer, by the rule that a token covers at least one byte, or is an image's."""
    shown = [sample.prompt, judge.rubric, sample.row if judge.columns else None]
    return has_images(shown) or 2 * len(ascii(shown)) + TEMPLATE_BYTES > positions


def least_tokens(chat: Chat, samples: list[Sample], judge: JudgeConfig) -> list[int]:
    """Return how many tokens the model reads for each sample's prompt, with the shortest response."""
    if not chat.images:
        samples = [sample.as_text_alone() for sample in samples]
    prompts: list[Prompt] = [sample.prompt for sample in samples]
    if judge.rubric:
        prompts = [judging.question(sample, judge) for sample in samples]
    return list(map(len, chat.encode_finished(prompts, [SHORTEST_RESPONSE] * len(prompts))))
