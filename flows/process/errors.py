"""These errors end a run after it has started. These helpers make errors and log lines safe to show and to store."""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from conf.errors import Refusal
from conf.redaction import Redactor

TRACEBACK = "Traceback (most recent call last):"
log = logging.getLogger("rota")


class RunFailed(Exception):
    """The run has a fault that a retry would not fix. The message is complete, so no traceback is shown."""


class ClusterLost(RunFailed):
    """Ray itself is gone or silent, so no worker can be started again."""


class NotFinite(RunFailed):
    """A model's logits, or all of an update's gradients, are NaN or infinite."""


class Collapsed(RunFailed):
    """The run's learning has collapsed, and `health.on_collapse` does not let it go on."""


class Stopped(BaseException):
    """A signal asked the run to stop."""


class Halted(Exception):
    """A step gave up because the run is ending, or another step has failed."""


class WorkerLost(Exception):
    """Processes died or passed their deadline. Starting them again may help."""

    def __init__(self, message: str, worker_groups: Iterable[str] = (), models: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.worker_groups = set(worker_groups)
        self.models = set(models)  # lost on their own, such as an SGLang server, while their worker group lives

    @staticmethod
    def merged(losses: Sequence["WorkerLost"]) -> "WorkerLost":
        worker_groups = [worker_group for lost in losses for worker_group in lost.worker_groups]
        return WorkerLost(str(losses[0]), worker_groups, [model for lost in losses for model in lost.models])


def gist(error: BaseException) -> str:
    """Return an error's message without the worker's traceback, which comes first, or any that the message quotes."""
    text = str(error)
    summary = re.search(r"\n\n(?=[^\n]* failed(?: in the driver)?: )", text)
    if summary and text.startswith(TRACEBACK):
        text = text[summary.end() :]
    text = re.sub(rf'{re.escape(TRACEBACK)}\n|^  File ".*\n?(?:    .*\n?)*', "", text, flags=re.MULTILINE)
    return "\n".join(line for line in text.splitlines() if line.strip())


def printable(text: str) -> str:
    """Escape control characters, so that users' and models' text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


@contextmanager
def scrubbed_log(redactor: Redactor) -> Iterator[None]:
    """Keep a run's secrets out of the driver's log, which Prefect and job schedulers store."""

    def scrub(record: logging.LogRecord) -> bool:
        record.msg, record.args = redactor.scrub(record.getMessage()), ()
        return True

    log.addFilter(scrub)
    try:
        yield
    finally:
        log.removeFilter(scrub)


@contextmanager
def scrubbed_errors(redactor: Redactor) -> Iterator[None]:
    """Let an error pass as it is, unless it or one of its causes shows a secret."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        scrubbed = redactor.scrub(trace)
        if scrubbed == trace:
            raise
        if isinstance(error, Refusal | RunFailed | WorkerLost | Halted):
            error.args = (redactor.scrub(str(error)),)
            raise error from None
        raise RunFailed(scrubbed) from None  # another library's error may build its text from anything
