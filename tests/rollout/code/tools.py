import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    if record := os.environ.get("CALLS_FILE"):
        with open(record, "a") as file:
            file.write("add\n")
    return a + b


async def shout(text: str, times: int = 1) -> str:
    """Shouts.

    Args:
        text: What.
        times: How often.
    """
    await asyncio.sleep(3600 if text == "never" else 0)
    return text.upper() * times


def misbehave(how: str, file: str = "") -> str:
    """Fails.

    Args:
        how: In which way.
        file: Where to put a process id.
    """
    if file:
        Path(file).write_text(str(subprocess.Popen(["sleep", "3600"], start_new_session=True).pid))
    if how == "deaf":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if how in ("hang", "deaf"):
        time.sleep(3600)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        raise SystemExit(3)
    raise KeyError(how)


def wait_for(file: str) -> str:
    """Waits.

    Args:
        file: For what.
    """
    while not Path(file).exists():
        time.sleep(0.01)
    return "there"


ALL = [add, shout, misbehave, wait_for]


def undocumented(a: int) -> int:
    return a
