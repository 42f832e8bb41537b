"""Tells a reward that cannot be reached from one that fails on a sample. Only the second gives NaN."""

from dataclasses import dataclass, field
from typing import Any

from stages.processes.failures import Cause, diagnose

Answers = dict[str, Any]  # each `Answer.stored()`, by its sample's key


class ServiceError(Exception):
    def __init__(self, message: str, cause: Cause, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.cause, self.retry_after_s = cause, retry_after_s


@dataclass
class Outage:
    """What a chunk gives in place of an outcome, when a reward was not reached for some of its samples."""

    reason: str
    answers: Answers = field(default_factory=dict)  # of its other samples, which need not be asked for again
    retry_after_s: float = 0.0


def cause_of(error: BaseException) -> Cause:
    return error.cause if isinstance(error, ServiceError) else diagnose(error).cause
