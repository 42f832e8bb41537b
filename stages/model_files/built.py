"""This module caches the folders that Rota derives from models, and runs torch for a process that has none."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from filelock import FileLock

from conf.errors import Refusal
from stages.processes.imports import collector_paused
from stages.processes.local import LocalRunner
from stages.processes.session import Channel, Job, Session, SessionEnded

DEADLINE_S = 4 * 3600  # merging an adapter into a 70B model reads and writes 280 GB


def built(name: str, recipe: Any, write: Callable[[Path], None]) -> Path:
    """Return the folder for `recipe`. The first process to ask writes it, and all of this user's then share it."""
    home = Path(tempfile.gettempdir()) / f"rota-models-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    folder = home / f"{name}-{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]}"
    if folder.is_dir():
        return folder
    with FileLock(f"{folder}.lock", timeout=DEADLINE_S):
        if not folder.is_dir():
            temporary = folder.with_suffix(".part")
            shutil.rmtree(temporary, ignore_errors=True)  # left by a process that was killed
            temporary.mkdir()
            write(temporary)
            temporary.rename(folder)
    return folder


def stamps(*folders: Path) -> list[Any]:
    """Return a value for a recipe that changes whenever a file in `folders` does."""
    files = sorted(file.resolve() for folder in folders for file in folder.iterdir() if file.is_file())
    return [[str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in files]


def with_torch(function: str, *args: Any) -> None:
    """Call `module:name`. A child does it to spare the driver torch, and on ranks where transformers saves nothing."""
    if "torch" in sys.modules and os.environ.get("RANK", "0") == "0":
        resolve_name(function)(*args)
    elif kept := _kept.get():
        kept.call(function, args)
    else:
        with closing(_TorchProcess()) as process:
            process.call(function, args)


@contextmanager
def one_torch_process() -> Iterator[Callable[[], None]]:
    """Make `with_torch` keep its child, so that torch is imported once. Yield a function that ends the child early."""
    with closing(_TorchProcess()) as process:
        token = _kept.set(process)
        try:
            yield process.close
        finally:
            _kept.reset(token)


class _TorchProcess:
    """A `_TorchProcess` starts at its first call, and again at the first after `close`."""

    def __init__(self) -> None:
        self._stack, self._last_words = ExitStack(), b""
        self._session: Session | None = None

    def call(self, function: str, args: tuple[Any, ...]) -> None:
        if not self._session or self._session.has_ended:
            runner = LocalRunner(Job(f"{__name__}:TorchServer", ()), self._keep)
            self._stack.callback(runner.close)
            self._session = self._stack.enter_context(closing(runner.open()))
        try:
            refusal = self._session.call((function, args), DEADLINE_S)
        except SessionEnded as ended:
            self.close()
            text = self._last_words.decode(errors="replace").strip()
            raise Refusal(f"{function} failed, and {ended}:\n{text}") from None
        if refusal is not None:
            raise Refusal(refusal)

    def close(self) -> None:
        self._stack.close()

    def _keep(self, output: bytes) -> None:
        self._last_words = (self._last_words + output)[-2000:]


_kept: ContextVar[_TorchProcess | None] = ContextVar("kept", default=None)


class TorchServer:
    def serve(self, channel: Channel) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        while True:
            name, args = channel.receive()
            with collector_paused():
                function = resolve_name(name)
            try:
                function(*args)
            except Refusal as refusal:
                channel.send(str(refusal))
            else:
                channel.send(None)
