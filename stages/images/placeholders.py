"""These functions shorten, for a reader, the run of one special token that stands for an image."""

import re

SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>")
SHORTEST_RUN = 4
RUN = re.compile(rf"({SPECIAL_TOKEN.pattern})\1{{{SHORTEST_RUN - 1},}}")


def is_a_run(token: str, count: int) -> bool:
    return count >= SHORTEST_RUN and bool(SPECIAL_TOKEN.fullmatch(token))


def counted(token: str, count: int) -> str:
    return f"{token}[x{count}]"


def with_runs_counted(text: str) -> str:
    return RUN.sub(lambda run: counted(run[1], len(run[0]) // len(run[1])), text)
