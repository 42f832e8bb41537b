"""These settings say how rows are read from users' files."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from conf.schema.setting import ConfigSection, changeable, setting

AS_A_FLOAT = re.compile(r"-?[0-9]{1,15}(\.0+|(\.[0-9]+)?E\+[0-9]{2})")
ASSUMED_PROMPT_TOKENS = 1024  # what a plan has room for while neither a limit nor the data says more


@dataclass
class DataConfig(ConfigSection):
    # Reading. A resumed run may change these, because the rows that they lead to are compared.
    format: str = changeable("auto", "How a text file is read.", choices=("auto", "json", "table", "text"))
    encoding: str | None = changeable(
        None, "A text file's encoding, such as cp1252. Default: UTF-8, or as its byte-order mark says."
    )
    header: bool | None = changeable(None, "Whether a table names its columns. Default: detected.")
    bad_rows: str = changeable("refuse", "What happens to an unusable row.", choices=("refuse", "skip"))
    prompt_key: str | None = changeable(
        None, "The prompt's column: a name, `outer.inner` or a number from 1. Default: by layout."
    )
    response_key: str | None = changeable(None, "The column of a completion. Default: by layout.")
    chosen_key: str = changeable("chosen", "The column of a pair's preferred response.")
    rejected_key: str = changeable("rejected", "The column of a pair's other response.")
    image_key: str | None = changeable(
        None, "The column of a row's images. Default: `image` or `images`. Empty for none."
    )
    fetch_images: bool = changeable(False, "Fetch the images that the data names by an http or https address.")
    pair_by: str | None = changeable(None, "Make a pair of the rows that agree in this column.")
    prefer: str | None = changeable(
        None, "Which row of a pair is chosen: `COLUMN` for the highest number, or `COLUMN:VALUE`."
    )
    preview: str = changeable("text", "What `flows.data` prints: a summary, or every row.", choices=("text", "jsonl"))

    # Prompts and the chat template
    prompt_template: str | None = setting(
        None, "Text around each prompt, which stands in it as `{prompt}`. `{row.NAME}` is another column."
    )
    as_chat: bool = setting(False, "Make a text prompt a user's message, so that it goes through the chat template.")
    system_prompt: str | None = setting(None, "A system message for prompts that have none. Implies `as_chat`.")
    chat_template: str | None = changeable(None, "A Jinja file in place of the model's template. The run keeps a copy.")
    template_args: dict[str, Any] = setting(
        {}, "Keywords for the template, such as `enable_thinking`. A row's `chat_template_kwargs` win."
    )
    template_time: str | None = setting(
        None, "What a template takes for now, such as 2025-01-31. Default: when the run began."
    )
    processor_args: dict[str, Any] = setting({}, "Keywords for the model's image processor, such as `max_pixels`.")
    train_on: str = setting(
        "auto",
        "The assistant's turns that SFT trains on. `auto` is each, whole, but for those in a prompt's own column.",
        choices=("auto", "all", "last"),
    )

    # Lengths
    max_prompt_tokens: int | None = setting(
        None, "The longest prompt, after the chat template. Default: what the model's positions allow.", at_least=1
    )
    max_tokens: int | None = setting(
        None,
        "The longest row. Default: `max_prompt_tokens` plus `sampling.max_new_tokens`, if you set both.",
        at_least=3,
    )
    overlong: str = setting(
        "auto",
        "What happens to a row over a limit. `auto` drops only training rows over a limit that you set.",
        choices=("auto", "drop", "truncate", "refuse"),
    )

    # Order and amount
    where: dict[str, Any] = setting({}, "From columns to a value or a list: only the rows that match are used.")
    mix: list[float] = setting([], "The shares of the sources in `runtime.data_path`. Default: as their sizes.")
    shuffle: bool = setting(True, "Draw a new order for each pass over the data.")
    curriculum: str = setting(
        "none", "`pass_rate` lets a prompt rest while all its responses pass, or none.", choices=("none", "pass_rate")
    )
    curriculum_revisit: int = setting(
        16, "A resting prompt comes back within this many passes over the others.", at_least=2, at_most=255
    )
    limit: int | None = setting(None, "Use only the first rows of the training data.", at_least=1)
    eval_limit: int | None = setting(None, "Use only the first rows of the held-out data.", at_least=1)


def wanted_cells(where: Mapping[str, Any], prefix: str = "") -> dict[str, set[str]]:
    """Return the texts that a `data.where` allows in each column. Dots in a column's name lead to nested keys."""
    wanted: dict[str, set[str]] = {}
    for column, value in where.items():
        if isinstance(value, dict):
            wanted |= wanted_cells(value, f"{prefix}{column}.")
        else:
            wanted[f"{prefix}{column}"] = set(map(cell_text, value if isinstance(value, list) else [value]))
    return wanted


def cell_text(value: Any) -> str:
    """Return a value as `data.where` compares it: as text, since a table's cells have no types."""
    text = value.strip() if isinstance(value, str) else json.dumps(value, default=str)
    if AS_A_FLOAT.fullmatch(text) and float(text).is_integer():  # a spreadsheet writes 3 as 3.0
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text


@dataclass(frozen=True)
class RowLengths:
    """`RowLengths` are the tokens of a run's rows, as measured when they were read. The plan is sized by them."""

    prompt: int = 1  # no row's prompt is longer
    sample: int = 3  # no prompt with its given response is longer
    response: int = 1  # no row has more after its prompt
    longest_row: str | None = None  # its file and line
    mean_prompt: float | None = None
    mean_response: float | None = None
    image_tokens: int = 0  # no row's images have more tokens
    mean_image_tokens: float = 0.0
    image_bytes: float = 0.0  # of the image files that the run will copy
    expects_images: bool = False  # whether the models are loaded for images that the data does not show
    benchmark_sample: int = 0  # no request of lm-eval's is longer with its answer
    benchmark_response: int = 0  # and no answer is longer
