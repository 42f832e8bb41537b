"""A program that was written against a release must keep working."""

import json

import pytest

from stages import Batch
from tests.support import public_surface
from tests.support.public_surface import STORED, broken, surface


@pytest.mark.slow
def test_nothing_public_is_removed_renamed_or_given_another_default():
    """To record what is new: python -m tests.support.public_surface"""
    lines = broken(json.loads(STORED.read_text()), surface(with_imported=True))
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda batch, size=1, *, exact=False, more=None: 0, False),
        (lambda batch, size=1, more=None, *, exact=False: 0, False),
        (lambda batch, size=2, *, exact=False: 0, True),
        (lambda rows, size=1, *, exact=False: 0, True),
        (lambda batch, more=None, size=1, *, exact=False: 0, True),
        (lambda batch, size=1, *, more, exact=False: 0, True),
        (lambda batch, size=1: 0, True),
    ],
)
def test_only_a_new_optional_parameter_is_no_break(changed, breaks):
    stored = dict(public_surface._signature("f", lambda batch, size=1, *, exact=False: 0))
    assert bool(broken(stored, dict(public_surface._signature("f", changed)))) == breaks


def test_a_method_that_is_gone_is_named(monkeypatch):
    stored = dict(public_surface._class("Batch", Batch))
    monkeypatch.delattr(Batch, "groups")
    assert "Batch.groups: is gone" in broken(stored, dict(public_surface._class("Batch", Batch)))
