"""These programs run inside a sandbox, where Rota is not installed. Each is one file on the standard library."""

from functools import cache
from pathlib import Path


@cache
def source_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
