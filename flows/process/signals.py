"""A signal ends a run by an exception if Python gets to raise one, and by a deadline in any case.

Everything stored is whole at any moment, and the workers end with the driver, so the deadline is safe.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flows.process.errors import Stopped, printable

_watching: list["Watchdog"] = []


class Watchdog:
    """A `Watchdog` hears of signals through Python's wakeup descriptor, even while the main thread is in C code."""

    def __init__(self, signals: Sequence[int]) -> None:
        reading, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        script = Path(__file__).with_name("watchdog.py")
        self._process: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", script, *(str(int(number)) for number in (os.getpid(), reading, *signals))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[reading],
            start_new_session=True,
        )
        os.close(reading)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup) if _on_main_thread() else None
        threading.Thread(target=self._exit_when_asked, daemon=True).start()
        _watching.append(self)

    def advise(self, advice: str) -> None:
        """Set what the user is told if this process ends without a message of its own. An empty text says nothing."""
        with suppress(OSError):
            self._process.stdin.write(printable(advice).replace("\n", " ").encode() + b"\n")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._let_go()

    def _let_go(self) -> None:
        _watching.remove(self)
        if self._earlier_wakeup is not None:
            signal.set_wakeup_fd(self._earlier_wakeup)
        os.close(self._wakeup)
        self._process.stdin.close()

    def _exit_when_asked(self) -> None:
        with self._process.stdout as pipe:
            if pipe.read(1):
                os._exit(1)


@contextmanager
def stopped_by(*signals: signal.Signals) -> Iterator[Watchdog]:
    """Make each signal raise `Stopped`, after the program's own handler. Only the main thread can take signals."""
    earlier: dict[int, Any] = {number: signal.getsignal(number) for number in signals if _on_main_thread()}
    driver = os.getpid()

    def stop(number: int, frame: Any) -> None:
        if os.getpid() != driver:  # a library's forked helper
            os._exit(128 + number)
        for other in earlier:
            signal.signal(other, lambda *_: None)  # a second signal must not interrupt the clean-up
        if callable(earlier[number]) and earlier[number] is not signal.default_int_handler:
            earlier[number](number, frame)
        raise Stopped(f"Stopped by {signal.Signals(number).name}.")

    watchdog = Watchdog(signals)
    try:
        for number in earlier:
            signal.signal(number, stop)
        yield watchdog
    finally:
        watchdog.close()
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _leave_to_the_parent() -> None:
    """Detach a forked child from the watchdog, since its signals are not for the run."""
    for watchdog in reversed(list(_watching)):
        watchdog._let_go()


os.register_at_fork(after_in_child=_leave_to_the_parent)
