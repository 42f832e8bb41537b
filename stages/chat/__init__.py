"""From text and messages to token ids and back, by the model's own chat template. `tokens.py` is the way in."""

from collections.abc import Sequence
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
    """The text of a turn with reasoning or tool calls. It keeps the turn, for a model with another template."""

    turn: Message


def as_response(text: str) -> Response:
    return text.turn if isinstance(text, TurnText) else text


def as_turn(response: Response) -> Message:
    return {"role": "assistant", "content": response} if isinstance(response, str) else response


def is_switched_off(response: Response) -> str | None:
    """The field by which a turn asks not to be learnt."""
    return next((name for name in LOSS_SWITCHES if isinstance(response, dict) and response.get(name) == 0), None)


def content_of(response: Response) -> str:
    return str(as_turn(response)["content"])
