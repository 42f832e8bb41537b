"""`watchdog.py PID SIGNALS_FD SIGNAL...` watches the driver from outside, where no library can block it.

The driver's last line on stdin is the advice to give if it ends without a word, as when Ray's C++ code exits.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

STOP_DEADLINE_S = 24  # Slurm and Prefect both send SIGKILL 30 s after SIGTERM
EXIT_S = 3


def watch(driver: int, signals: int, stop_signals: set[int]) -> None:
    received, sources = b"", [0, signals]
    cause, deadline = "The driver ended abruptly: it was killed, or Ray ended it because its raylet or GCS died.", None
    asked_to_exit = False
    while True:
        ready = select.select(sources, [], [], deadline and max(deadline - time.monotonic(), 0))[0]
        if 0 in ready:
            more = os.read(0, 4096)
            if not more:
                break
            received += more
        elif signals in ready:
            numbers = os.read(signals, 64)
            stops = stop_signals.intersection(numbers)
            if stops:
                cause = f"Stopped by {signal.Signals(min(stops)).name}, without waiting for the clean-up."
                deadline = time.monotonic() + STOP_DEADLINE_S
            if stops or not numbers:
                sources.remove(signals)
        elif not asked_to_exit:
            _say(cause, received)  # before the end, so that whoever waits for the driver has it by then
            received, asked_to_exit, deadline = b"", True, time.monotonic() + EXIT_S
            with suppress(OSError):
                os.write(1, b"!")
        else:
            if os.getppid() == driver:  # the driver is still there, so not even its exit thread runs
                os.kill(driver, signal.SIGKILL)
            return
    if not asked_to_exit:
        _say(cause, received)


def _say(cause: str, received: bytes) -> None:
    advice = received.removesuffix(b"\n").rpartition(b"\n")[2]
    if advice:
        with suppress(OSError):
            os.write(2, cause.encode() + b" " + advice + b"\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of the job
    watch(int(sys.argv[1]), int(sys.argv[2]), set(map(int, sys.argv[3:])))
