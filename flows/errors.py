"""How a run that has started can end early."""

from collections.abc import Iterable


class RunFailed(Exception):
    """A fault that trying again would not mend. The message is complete, so no traceback is shown."""


class Stopped(BaseException):
    """A signal asked the run to stop."""


class Lost(Exception):
    """Processes died or passed their deadline. Starting them again may mend it."""

    def __init__(self, message: str, teams: Iterable[str] = (), models: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.teams = set(teams)
        self.models = set(models)  # lost on their own, such as an SGLang server, while their team lives
