"""A `ReplyWriter` writes a turn as the events of an API's stream, and builds the whole reply from the same pieces."""

import json
from abc import ABC, abstractmethod
from typing import Literal

from stages.chat.reasoning import FIELDS
from stages.rollout.apis.request import Json
from stages.rollout.conversation import Progress, Turn

Kind = Literal["reasoning", "content"]


class StreamBroken(Exception):
    """A turn does not begin with the text that was streamed of it."""


class ReplyWriter(ABC):
    """`advance` and `finish` return server-sent events. After `finish`, `reply` is the body of an unstreamed reply."""

    KEEP_ALIVE = ": sampling\n\n"

    def __init__(self, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self.reply: Json = {}
        self._written: dict[Kind, str] = {}

    def advance(self, progress: Progress) -> str:
        events = [] if self._written else self._begin(progress.prompt_tokens)
        texts: dict[Kind, str] = {"reasoning": progress.reasoning, "content": progress.content}
        for kind, text in texts.items():
            written = self._written.setdefault(kind, "")
            if len(text) > len(written) and text.startswith(written):
                events += self._add(kind, text[len(written) :])
                self._written[kind] = text
        return "".join(events) or self.KEEP_ALIVE

    def finish(self, turn: Turn) -> str:
        reasoning, content = turn.message.get(FIELDS[0], ""), turn.message["content"]
        events = self.advance(Progress(turn.prompt_tokens, reasoning, content)).removesuffix(self.KEEP_ALIVE)
        if self._written != {"reasoning": reasoning, "content": content}:
            raise StreamBroken("The tokenizer decodes the whole turn to another text than it did its beginning.")
        return events + "".join(self._end(turn))

    @abstractmethod
    def failure(self, message: str) -> str:
        """Return the event that ends a stream whose turn has failed."""

    @abstractmethod
    def _begin(self, prompt_tokens: int) -> list[str]: ...

    @abstractmethod
    def _add(self, kind: Kind, text: str) -> list[str]: ...

    @abstractmethod
    def _end(self, turn: Turn) -> list[str]:
        """Return the events of the turn's calls, which are known only at its end, and those that close the stream."""


def named_event(name: str, /, **fields: object) -> str:
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n"


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def ends_early(turn: Turn) -> bool:
    """Return whether a sampled turn was cut. The notice of a limit is not, or a harness would ask again."""
    return turn.is_cut and turn.completion_tokens > 0


def openai_error(status: int, message: str, code: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
