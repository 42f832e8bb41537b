"""The settings' `${oc.env:NAME}` are noted as they are read, so that a secret is known by where it came from."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from conf.errors import Refusal
from conf.redaction import SHORTEST_SECRET, Redactor

_noted: ContextVar[dict[str, str] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_variables() -> Iterator[dict[str, str]]:
    """Yield a dict that gains each variable that OmegaConf reads, unless its value is a number or is short.

    OmegaConf has one table of resolvers for a process. Outside this block, `oc.env` does just what it did before.
    """
    OmegaConf.register_new_resolver("oc.env", _read_variable, replace=True)
    variables: dict[str, str] = {}
    token = _noted.set(variables)
    try:
        yield variables
    except Refusal as refusal:
        if not variables:
            raise
        raise Refusal(Redactor(variables).scrub(str(refusal))) from None  # it may quote a value that does not fit
    finally:
        _noted.reset(token)


def _read_variable(name: str, *default: Any) -> str | None:
    value, noted = oc.env(name, *default), _noted.get()
    if noted is not None and name in os.environ and value and len(value) >= SHORTEST_SECRET and not _is_a_number(value):
        noted[name] = value
    return value


def _is_a_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
