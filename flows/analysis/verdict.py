"""What the doctor and a run's report end in."""

from collections.abc import Sequence
from dataclasses import dataclass

MOST_NAMED = 6


@dataclass(frozen=True)
class Verdict:
    kind: str  # such as `slow_device`, `slow_link` or `uneven_data`; docs/troubleshooting.md lists them
    finding: str
    next_step: str
    fault: bool = True  # False for what costs time or is worth knowing while nothing is broken
    hosts: tuple[str, ...] = ()
    rank: int | None = None

    @property
    def title(self) -> str:
        return f"{'Fault' if self.fault else 'Note'}: {self.kind.replace('_', ' ')}"

    def __str__(self) -> str:
        return f"{self.title}. {self.finding}\n  Next: {self.next_step}"


def listed(names: Sequence[object]) -> str:
    shown = [str(name) for name in names[:MOST_NAMED]]
    shown += [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
