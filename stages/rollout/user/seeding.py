"""A fork repeats its parent's random generators, and so does a new instance. This module seeds them for a rollout."""

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class Generators:
    """`Generators` finds the Python, NumPy and torch generators in modules and given objects, in a fixed order."""

    def __init__(self) -> None:
        self._found: list[Any] = []
        self._seen: dict[int, Any] = {}  # the values keep their ids from being used again

    def find(self, *owners: Any) -> None:
        """Look through `owners` and the modules. What an earlier call has seen is skipped, so a fork pays little."""
        torch = sys.modules.get("torch")
        kinds = (random.Random, np.random.RandomState, np.random.Generator, *([torch.Generator] if torch else []))
        level = [*owners, *(module for _, module in sorted(sys.modules.copy().items()))]
        self._seen[id(self)] = self
        while level:
            unseen = {id(one): one for one in level if type(one) not in ATOMS and id(one) not in self._seen}
            self._seen |= unseen
            self._found += [one for one in unseen.values() if issubclass(type(one), kinds)]
            level = gc.get_referents(*unseen.values())

    def seed(self, seed: int) -> None:
        """Give each generator a stream of its own, which follows from `seed`."""
        for number, generator in enumerate(self._found, 1):
            own_seed = number << 32 | seed
            if isinstance(generator, random.Random):
                generator.seed(own_seed)
            elif isinstance(generator, np.random.Generator | np.random.RandomState):
                bits = generator._bit_generator  # type: ignore[union-attr]
                bits.state = type(bits)(own_seed).state
            else:
                generator.manual_seed(random.Random(own_seed).getrandbits(63))  # torch reads only the low 32 bits
        _seed_defaults(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make the default generators follow from `seed`, and also each new generator that is given no seed."""
    entropy, original = random.Random(f"entropy {seed}"), random.Random.seed

    def seed_or_draw(generator: random.Random, a: Any = None, version: int = 2) -> None:
        original(generator, entropy.getrandbits(128) if a is None else a, version)

    _seed_defaults(seed)
    with (
        patch.object(random.Random, "seed", seed_or_draw),
        patch("numpy.random.bit_generator.randbits", entropy.getrandbits),
    ):
        yield


def _seed_defaults(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
