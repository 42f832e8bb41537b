"""A `Tokenizer` keeps the model's own tokenizer in a process that cannot import torch.

transformers imports torch wherever it is installed, which costs the driver seconds and a quarter of a gigabyte.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar, cast

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.model_files.folders import model_folder
from stages.processes.local import CappedStderr, LocalRunner
from stages.processes.session import Channel, Job, SessionEnded

Result = TypeVar("Result")
DEADLINE_S = 600


class Tokenizer:
    def __init__(self, model: ModelConfig, options: TemplateOptions) -> None:
        self._folder, self._lock = str(model_folder(model, weights=False)), threading.Lock()
        recipe = ModelConfig(self._folder, trust_remote_code=model.trust_remote_code), options
        self._here = load_chat(*recipe) if "torch" in sys.modules else None
        if self._here is None:
            job = Job(f"{__name__}:TokenizerServer", recipe, is_trusted=True)
            self._runner = LocalRunner(job, CappedStderr("The tokenizer").write)
            weakref.finalize(self, self._runner.close)
            self._open()  # it loads while the files are read

    def apply(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(chat, *args)`. The function must be defined at the top of a module."""
        if self._here is not None:
            return function(self._here, *args)
        with self._lock:
            if self._session.has_ended:
                self._session.close()
                self._open()
            try:
                result, error = self._session.call((function, args), DEADLINE_S)
            except TimeoutError:
                raise TimeoutError(f"The tokenizer of '{self._folder}' gave no answer in {DEADLINE_S} s.") from None
            except SessionEnded:
                raise Refusal(f"The tokenizer of '{self._folder}' was ended, most likely for lack of memory.") from None
        if error:
            raise error
        return cast(Result, result)

    def _open(self) -> None:
        self._session = self._runner.open()
        weakref.finalize(self, self._session.close)  # the newest finalizer runs first, so before the runner's


class TokenizerServer:
    def __init__(self, model: ModelConfig, options: TemplateOptions) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        self._chat = cache(partial(load_chat, model, options))
        with suppress(Exception):  # the first call reports it
            self._chat()

    def serve(self, channel: Channel) -> None:
        reply: tuple[Any, Exception | None]
        while True:
            function, args = channel.receive()
            try:
                reply = function(self._chat(), *args), None
            except Exception as error:
                reply = None, error
            channel.send(reply, as_pickle=True)
