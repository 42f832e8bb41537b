"""A `Tokenizer` keeps the model's own tokenizer in a process that cannot import torch.

transformers imports torch wherever it is installed, which costs the driver seconds and a quarter of a gigabyte.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar, TypeVar, cast

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.chat.tokens import Chat
from stages.model_files.folders import model_folder
from stages.processes.imports import collector_paused
from stages.processes.local import CappedStderr, LocalRunner
from stages.processes.session import Channel, Job, SessionEnded

Result = TypeVar("Result")
DEADLINE_S = 600
_numbers = count()


class Tokenizer:
    def __init__(self, model: ModelConfig, options: TemplateOptions) -> None:
        self._folder = str(model_folder(model, weights=False))
        local = ModelConfig(self._folder, trust_remote_code=model.trust_remote_code, see_images=model.see_images)
        self._recipe = local, options
        self._here = load_chat(*self._recipe) if "torch" in sys.modules else None
        if self._here is None:
            self._process, self._number = _TokenizerProcess.shared(), next(_numbers)
            weakref.finalize(self, self._process.unused.append, self._number)

    def apply(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(chat, *args)`. The function must be defined at the top of a module."""
        if self._here is not None:
            return function(self._here, *args)
        try:
            result, error = self._process.call(self._number, self._recipe, function, args)
        except TimeoutError:
            raise TimeoutError(f"The tokenizer of '{self._folder}' gave no answer in {DEADLINE_S} s.") from None
        except SessionEnded:
            raise Refusal(f"The tokenizer of '{self._folder}' was ended, most likely for lack of memory.") from None
        if error:
            raise error
        return cast(Result, result)


class _TokenizerProcess:
    """A `_TokenizerProcess` serves all tokenizers that exist at one time, so transformers is imported once."""

    _living: ClassVar[weakref.WeakSet["_TokenizerProcess"]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.unused: deque[int] = deque()  # the tokenizers that the process can drop
        self._lock = threading.Lock()
        job = Job(f"{__name__}:TokenizerServer", (), is_trusted=True)
        self._runner = LocalRunner(job, CappedStderr("The tokenizer").write)
        weakref.finalize(self, self._runner.close)
        self._open()  # it imports while the files are read
        self._living.add(self)

    @classmethod
    def shared(cls) -> "_TokenizerProcess":
        return next(iter(cls._living), None) or cls()

    def call(self, *request: Any) -> Any:
        with self._lock:
            if self._session.has_ended:
                self._session.close()
                self._open()
            unused = [self.unused.popleft() for _ in range(len(self.unused))]
            return self._session.call((unused, *request), DEADLINE_S)

    def _open(self) -> None:
        self._session = self._runner.open()
        weakref.finalize(self, self._session.close)  # the newest finalizer runs first, so before the runner's


class TokenizerServer:
    def __init__(self) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        self._chats: dict[int, Chat] = {}
        with collector_paused(), suppress(Exception):  # the first call reports it
            from transformers import AutoTokenizer  # noqa: F401

    def serve(self, channel: Channel) -> None:
        reply: tuple[Any, Exception | None]
        while True:
            unused, number, recipe, function, args = channel.receive()
            for other in unused:
                self._chats.pop(other, None)
            try:
                if number not in self._chats:
                    self._chats[number] = load_chat(*recipe)
                reply = function(self._chats[number], *args), None
            except Exception as error:
                reply = None, error
            channel.send(reply, as_pickle=True)
