"""Settles each judge's settings as they load: its rubric as text, and the model that it stands for."""

import os
import unicodedata
from pathlib import Path

from conf.errors import Refusal, suggest
from conf.schema import Config, ModelConfig
from conf.schema.reward import OPENAI_KEY, JudgeConfig
from conf.text_files import decoded

MAX_RUBRIC_BYTES = 2**20
MOST_VERDICTS = 101  # for a model of the run, which weighs each of them
TEXT_SUFFIXES = (".txt", ".md")


def settle_judges(config: Config) -> None:
    for name, model in config.models.items():
        # What `--cfg job` printed before that key had to be named has it for every model, judge or not.
        if model.judge not in (JudgeConfig(), JudgeConfig(api_key_env=OPENAI_KEY)):
            _settle(f"models.{name}", model, config)


def _settle(key: str, model: ModelConfig, config: Config) -> None:
    judge = model.judge
    judge.rubric = _rubric_text(judge.rubric or "", f"{key}.judge.rubric")
    if not judge.rubric.strip():
        raise Refusal(f"{key} is set up as a judge. Set {key}.judge.rubric to what it judges by, as text or a file.")
    if model.function:
        raise Refusal(f"{key} has both a judge and a function. Remove one, as with {key}.function=null.")
    if judge.min_score >= judge.max_score:
        raise Refusal(f"{key}.judge.min_score is {judge.min_score}; it must be below max_score, {judge.max_score}.")
    if model.url:
        return
    if judge.max_score - judge.min_score >= MOST_VERDICTS:
        raise Refusal(f"{key}.judge: a model of the run weighs every score of its scale, and takes {MOST_VERDICTS}.")
    if judge.model:
        if judge.model not in config.models:
            raise Refusal(
                f"{key}.judge.model is '{judge.model}', which is no model of the run. "
                f"{suggest(judge.model, config.models)} For an endpoint's model, set {key}.url too."
            )
        model.path = config.models[judge.model].path


def _rubric_text(given: str, key: str) -> str:
    """The run stores the text, so it needs the file no more."""
    file = Path(os.path.expanduser(given))
    looks_like_a_file = len(given.split()) == 1 and ("/" in given or given.lower().endswith(TEXT_SUFFIXES))
    if not (looks_like_a_file or os.path.isfile(file)):
        return given
    try:
        if file.stat().st_size > MAX_RUBRIC_BYTES:
            raise Refusal(f"{key}: '{file}' has over {MAX_RUBRIC_BYTES:,} bytes, which is the limit.")
        content = file.read_bytes()
    except OSError as error:
        raise Refusal(f"{key}: '{file}' cannot be read: {error.strerror}.") from None
    text = decoded(content, f"{key}: '{file}'")
    return "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).splitlines()).strip()
