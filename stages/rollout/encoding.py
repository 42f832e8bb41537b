"""A `Conversation` tokenizes with these functions. Each takes the `Chat`, since that may be in another process."""

from collections.abc import Sequence
from functools import lru_cache

from conf.redaction import map_texts
from stages.chat import Message, Prompt, Unrenderable
from stages.chat.continuation import Continuation
from stages.chat.reasoning import has_reasoning, left_open
from stages.chat.replies import PROBE_TOOLS, PROMPT_TAIL, Replies
from stages.chat.template import ASKED, CALL, TOOL, called_function
from stages.chat.tokens import Chat, encoded_prompts
from stages.images.references import ImageRef, without_images

RESULT = "RotaResult"


@lru_cache(maxsize=4)
def _helpers(chat: Chat) -> tuple[Continuation, Replies]:
    if not chat.template:
        raise Unrenderable("the model has no chat template (data.chat_template names one)")
    return Continuation(chat), Replies(chat)


def prompt_ids(chat: Chat, messages: Sequence[Message]) -> list[int]:
    if messages[0].get("tools"):
        require_tools(chat)
    return _helpers(chat)[0].prompt_ids(messages)


def as_in_the_data(chat: Chat, prompt: Prompt) -> tuple[list[int], str]:
    """Return the ids and the open reasoning tag that a batch of the data has for `prompt`."""
    (ids,), (opened,) = encoded_prompts(chat, [prompt])
    return ids, opened


def ids_after(chat: Chat, history: Sequence[Message], last_token: int, following: Sequence[Message]) -> list[int]:
    stop_token = last_token if last_token in chat.stop_ids else None
    return _helpers(chat)[0].ids_after(history, stop_token, following)


def read_reply(chat: Chat, context: list[int], sampled: list[int], tools: list[Message] | None) -> tuple[Message, str]:
    """Return the sampled turn as a message, and as the text that a reward sees."""
    return map_texts(without_images, _helpers(chat)[1].read(context, sampled, tools)), chat.decode(sampled)


def settled_reply(
    chat: Chat, context: list[int], sampled: list[int], has_tools: bool, stop: Sequence[str]
) -> tuple[str, str]:
    return _helpers(chat)[1].settled(context, sampled, has_tools, stop)


def require_image(chat: Chat, image: ImageRef) -> None:
    """Raise `BadImage` if the model's processor refuses an image of this size."""
    assert chat.images
    chat.images.processor.expansion(image.width, image.height)


def can_reason(chat: Chat) -> bool:
    return bool(chat.template and has_reasoning(chat.template.source))


def unread_arguments(chat: Chat, names: list[str]) -> list[str]:
    return [name for name in names if not (chat.template and chat.template.reads(name))]


def open_reasoning(chat: Chat, context: list[int]) -> str:
    tags = left_open(texts(chat, [context[-PROMPT_TAIL:]])[0])
    return tags.opening if tags else ""


def texts(chat: Chat, pieces: list[list[int]]) -> list[str]:
    """Decode each piece with its special tokens."""
    known = len(chat.tokenizer)
    return [without_images(chat.tokenizer.decode([token for token in piece if token < known])) for piece in pieces]


@lru_cache(maxsize=4)
def require_tools(chat: Chat) -> None:
    """Raise `Unrenderable` unless the template shows tools, their calls and their results."""
    continuation, replies = _helpers(chat)
    asked = {**ASKED[0], "tools": PROBE_TOOLS}
    chat.check([asked], [])
    replies.require_calls()
    result = {"role": "tool", "name": TOOL, "tool_call_id": CALL["id"], "content": RESULT}
    history = [asked, {"role": "assistant", "content": "", "tool_calls": [{**CALL, "function": called_function(CALL)}]}]
    if RESULT not in chat.tokenizer.decode(continuation.ids_after(history, None, [result])):
        raise Unrenderable("the model's chat template leaves out a tool's result (data.chat_template names another)")
