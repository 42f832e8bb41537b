"""These settings hold for each held-out set that is a task of lm-eval, and have the names of lm-eval's options."""

from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, changeable, setting

PREFIX = "lm_eval:"
TASK_FILES = (".yaml", ".yml")  # a TASK that ends so is a path


def benchmark_task(source: Any) -> str | None:
    """Return the TASK of a held-out source `lm_eval:TASK`, or None for a source of rows."""
    return source.removeprefix(PREFIX) if isinstance(source, str) and source.startswith(PREFIX) else None


@dataclass
class LmEvalConfig(ConfigSection):
    num_fewshot: int | None = setting(None, "Solved examples before each question. Default: the task's.", at_least=0)
    apply_chat_template: bool = setting(False, "Ask through the chat template, with each solved example as a turn.")
    gen_kwargs: dict[str, Any] = setting({}, "Arguments of generation that replace the task's and the model's own.")
    think_end_token: str | None = setting(None, "Only what a model generates after this text or token id is scored.")
    max_length: int | None = setting(
        None, "The most tokens that the model is shown. A longer prompt loses its start. Default: all.", at_least=2
    )
    include_path: str | None = changeable(None, "A folder of further task files, which can then be named.")
