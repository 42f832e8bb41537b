"""Reports what a real GPU would have refused."""

import os
import traceback

import torch

from tests.pretend_gpu.machine import FOLDER, PretendMachine

NOT_THE_CALLER = (str(FOLDER), os.path.dirname(torch.__file__) + os.sep)


class PretendGpuFault(RuntimeError):
    """CUDA raises a RuntimeError for each of these."""


def calling_line():
    callers = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(NOT_THE_CALLER)]
    return f"{callers[-1].filename}:{callers[-1].lineno}"


def fault(message):
    """Log the fault with the line that caused it, and raise it."""
    message = f"{message} ({calling_line()})"
    with open(PretendMachine.current().fault_log, "a") as log:
        log.write(message + "\n")
    raise PretendGpuFault(message)
