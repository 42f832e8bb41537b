"""A `Scratch` is a node-local temporary folder. The next one removes any that a killed process left behind."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from conf.errors import Refusal

PREFIX = "rota-tmp-"
UNCLAIMED_S = 60  # a younger folder's owner may be about to lock it


class Scratch:
    def __init__(self, parent: str | None = None) -> None:
        root = Path(parent or tempfile.gettempdir())
        try:
            root.mkdir(parents=True, exist_ok=True)
            _sweep(root)
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=root))
        except OSError as error:
            cause = f"The scratch folder '{root}' cannot be written: {error.strerror}."
            raise Refusal(f"{cause} Set runtime.scratch_dir.") from error
        self._lock = FileLock(self.path / "owner.lock", thread_local=False)
        self._lock.acquire(timeout=10)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()


def _sweep(root: Path) -> None:
    for folder in root.glob(f"{PREFIX}*"):
        with suppress(OSError, Timeout):
            status = folder.lstat()
            if status.st_uid == os.getuid() and not folder.is_symlink() and time.time() - status.st_mtime > UNCLAIMED_S:
                with FileLock(folder / "owner.lock", timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
