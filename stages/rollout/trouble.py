"""What a process with the user's code tells the driver of a failure that may be an outage."""

from typing import NamedTuple


class Trouble(NamedTuple):
    cause: str  # `away`, or `unclear` if the policy's call may have caused it
    retry_after_s: float = 0.0
    address: str = ""  # of the server, if the error names it
    was_answered: bool = False  # with an HTTP status
    has_lost_state: bool = False  # a session or a process has gone, so the call cannot just be made again


class ServerAway(Exception):
    """An MCP server has failed, and not one of its tools."""

    def __init__(self, message: str, trouble: Trouble) -> None:
        super().__init__(message)
        self.trouble = trouble
