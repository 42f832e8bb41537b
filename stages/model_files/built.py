"""This module caches the folders that Rota derives from models, and runs torch for a process that has none."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from filelock import FileLock

from conf.errors import Refusal
from stages.processes.managed import child_environment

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
        return
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((function, args)),
        capture_output=True,
        env=child_environment(CUDA_VISIBLE_DEVICES=""),
        timeout=DEADLINE_S,
    )
    if done.returncode:
        text = done.stderr.decode(errors="replace").strip()
        _, refused, message = text.rpartition("\0")
        raise Refusal(message if refused else f"{function} ended with status {done.returncode}:\n{text[-2000:]}")


if __name__ == "__main__":
    try:
        function, args = pickle.load(sys.stdin.buffer)
        resolve_name(function)(*args)
    except Refusal as refusal:
        sys.exit(f"\0{refusal}")
