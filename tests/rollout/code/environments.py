import os
import random
import signal

import numpy as np

SHARED = np.random.default_rng()


class Counter:
    """In TRL's style."""

    def __init__(self):
        self.own = random.Random(0)

    def reset(self, number=0, breaks=None, **_):
        if breaks == "reset" or os.environ.get("ALL_BREAK"):
            raise OSError("no sandbox")
        self.total, self._breaks = 0, breaks
        self.draws = {1: (self.own.random(), SHARED.random())}
        return f" Draw {random.randrange(10**6)}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One.
            b: Another.
        """
        if self._breaks == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        self.total += a + b
        return self.total

    async def get_reward(self):
        return "much" if self._breaks == "reward" else self.total


class Unrewarded:
    def reset(self, **_):
        return "Always the same."


class Columns:
    def reset(self, **row):
        return " " + " ".join(row)


BY_NAME = {"counter": Counter, "columns": Columns}


class FiveSteps:
    """In Gymnasium's style."""

    def __init__(self, steps=5):
        self.left = steps

    def reset(self, seed=None):
        return f"Seed {seed}.", {}

    def step(self, action):
        self.left -= 1
        return f"{self.left} left", len(action), not self.left, False, {}


def total_and_results(completions, environments, **_):
    """A reward in TRL's style."""
    results = [sum(message["role"] == "tool" for message in completion) for completion in completions]
    return [100 * count + 1000 * environment.total for count, environment in zip(results, environments, strict=True)]


def count_results(prompt, response, row, messages=()):
    return sum(message["role"] == "tool" for message in messages)
