"""An environment whose state is more than literals, and a reward that reads it as it would under TRL."""

import math
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from enum import Enum

import numpy as np


class Phase(Enum):
    OPEN = "open"


@dataclass(frozen=True)
class Move:
    total: int


class Game:
    def reset(self, **row):
        self.moves, self.phase, self.board = deque(), Phase.OPEN, np.eye(2)
        self.counts, self.best, self.lock = defaultdict(int), -math.inf, threading.Lock()
        self.notes = {"__class__": "float", "__value__": "1"}

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Another.
        """
        self.moves.append(Move(a + b))
        return a + b

    def _total(self):
        return sum(move.total for move in self.moves)


def total(environments, **kwargs):
    for game in environments:
        assert isinstance(game, Game)
        assert (game.phase, game.counts["none"], game.best, game.board.trace()) == (Phase.OPEN, 0, -math.inf, 2)
        assert (game.moves[0], game.notes["__class__"]) == (Move(3), "float")
    return [game._total() for game in environments]


def locked(environments, **kwargs):
    return [float(getattr(game, "lock", None) is None) for game in environments]
