"""An `Outage` tells the driver that a reward could not be reached. Only a sample's own failure gives NaN."""

from dataclasses import dataclass, field
from typing import Any

Answers = dict[str, Any]  # each `Answer.stored()`, by its sample's key


@dataclass
class Outage:
    reason: str
    answers: Answers = field(default_factory=dict)  # of the chunk's other samples, which need not be asked for again
    retry_after_s: float = 0.0
