"""These blocks keep a run's secrets out of the driver's log and errors, which Prefect and job schedulers store."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from conf.errors import Refusal
from conf.redaction import Redactor
from flows.process.errors import Halted, RunFailed, WorkerLost

log = logging.getLogger("rota")


@contextmanager
def scrubbed_log(redactor: Redactor) -> Iterator[None]:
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
