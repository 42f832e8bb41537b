"""How a run that has started can end early."""

from collections.abc import Iterable, Sequence


class RunFailed(Exception):
    """A fault that trying again would not mend. The message is complete, so no traceback is shown."""


class Stopped(BaseException):
    """A signal asked the run to stop."""


class Halted(Exception):
    """A step gave up because the run is ending, or another step has failed."""


class Lost(Exception):
    """Processes died or passed their deadline. Starting them again may mend it."""

    def __init__(self, message: str, teams: Iterable[str] = (), models: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.teams = set(teams)
        self.models = set(models)  # lost on their own, such as an SGLang server, while their team lives

    @staticmethod
    def merged(losses: Sequence["Lost"]) -> "Lost":
        teams = [team for lost in losses for team in lost.teams]
        return Lost(str(losses[0]), teams, [model for lost in losses for model in lost.models])


def gist(error: Exception) -> str:
    """Its message without the worker's traceback, which comes first and ends in an empty line."""
    return str(error).rpartition("\n\n")[2]
