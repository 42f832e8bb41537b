"""This package turns text and messages into token ids and back, by the model's template. Start at `tokens.py`."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Prompt = str | Sequence[Message]
Response = str | Message  # a message where the assistant's turn holds more than text

# A row's tools and template arguments are stored on its first message.
ROW_FIELDS = ("tools", "chat_template_kwargs")
# These switch off one turn, in the files of OpenAI, Axolotl, ms-swift and LLaMA-Factory.
LOSS_SWITCHES = ("weight", "train", "training", "loss", "loss_weight")


class Unrenderable(ValueError):
    """The template cannot show a conversation, or would lose a part of it."""


class TurnText(str):
    """A `TurnText` is the text of a turn with reasoning or calls. It keeps the turn, for another model's template."""

    turn: Message


def as_response(text: str) -> Response:
    return text.turn if isinstance(text, TurnText) else text


def as_turn(response: Response) -> Message:
    return {"role": "assistant", "content": response} if isinstance(response, str) else response


def is_switched_off(response: Response) -> str | None:
    """Return the field by which a turn asks not to be learnt."""
    return next((name for name in LOSS_SWITCHES if isinstance(response, dict) and response.get(name) == 0), None)


def content_of(response: Response) -> str:
    return str(as_turn(response)["content"])


def row_fields(messages: Sequence[Message]) -> Message:
    return {name: messages[0][name] for name in ROW_FIELDS if name in messages[0]}


def bare_message(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in ROW_FIELDS}


def without_row_fields(prompt: Prompt) -> Prompt:
    return prompt if isinstance(prompt, str) else list(map(bare_message, prompt))


def parsed_literal(value: Any, allow_nan: bool = True) -> Any:
    """Return the JSON value that a text holds, as JSON or as a Python literal. Return anything else unchanged."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip()), allow_nan=allow_nan))
    return value
