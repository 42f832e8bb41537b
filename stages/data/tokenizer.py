"""The model's own tokenizer, kept in a process that cannot import torch.

transformers imports torch wherever it is installed, which costs the driver seconds and a quarter of a gigabyte.
"""

import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.model_files.folders import model_folder

Result = TypeVar("Result")
DEADLINE_S = 600
CHILD = "import sys; sys.modules['torch'] = None; from stages.data.tokenizer import serve; serve(*sys.argv[1:])"


class Tokenizer:
    def __init__(self, model: ModelConfig, options: TemplateOptions) -> None:
        self._folder, self._lock = str(model_folder(model, weights=False)), threading.Lock()
        self._recipe = ModelConfig(self._folder, trust_remote_code=model.trust_remote_code), options
        self._child: subprocess.Popen[bytes] | None = None
        self._here = load_chat(*self._recipe) if "torch" in sys.modules else None
        if self._here is None:
            self._start()  # it loads while the files are read

    def apply(self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(chat, *args)`, for a function at the top of a module."""
        if self._here is not None:
            return function(self._here, *args)
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            try:
                self._connection.send((function, args))
                if not self._connection.poll(DEADLINE_S):
                    raise TimeoutError(f"The tokenizer of '{self._folder}' gave no answer in {DEADLINE_S} s.")
                result, error = self._connection.recv()
            except (EOFError, ConnectionError):
                self._stop()
                raise Refusal(f"The tokenizer of '{self._folder}' was ended, most likely for lack of memory.") from None
            except BaseException:  # a late answer must not be taken for the next one
                self._stop()
                raise
        if error:
            raise error
        return cast(Result, result)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        quiet = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", CHILD, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, **quiet},
                start_new_session=True,  # Ctrl-C is the driver's to handle; the child ends when its pipe closes
            )
        self._stop = weakref.finalize(self, _end, self._child)
        self._connection.send(self._recipe)


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait(DEADLINE_S)


def serve(descriptor: str) -> None:
    connection = Connection(int(descriptor))
    loaded = cache(partial(load_chat, *connection.recv()))
    with suppress(Exception):  # the first call reports it
        loaded()
    reply: tuple[Any, Exception | None]
    with suppress(EOFError, OSError):
        while True:
            function, args = connection.recv()
            try:
                reply = function(loaded(), *args), None
            except Exception as error:
                reply = None, error
            connection.send(reply)
