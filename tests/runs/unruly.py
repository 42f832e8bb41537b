"""A user's environment, agent, rewards, stage and loss, each of which fails in its own way."""

import time
import zlib

from stages import stage


def fate(text, choices):
    return zlib.crc32(text.encode()) % choices


class Unruly:
    """In Gymnasium's style. An action may raise, hang, or lead on towards the limit of turns."""

    def __init__(self, shift):
        self.shift = shift

    def reset(self, seed=None):
        return "Act.", {}

    def step(self, action):
        outcome = fate(action, 16)
        if outcome < 4:
            raise ValueError(f"cannot read {action!r}")
        if outcome == 4:
            time.sleep(600)
        return "Again.", self.shift + outcome % 3, outcome > 8, False, {}


def costly_agent(row, base_url, api_key):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    choice = client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Go."}]).choices[0]
    if choice.finish_reason == "length":
        raise ValueError("no answer")
    return -1.0


def by_the_row(solution_str, ground_truth, extra_info=None):
    """In verl's style."""
    if ground_truth == "raise":
        raise ValueError("unreadable")
    return {"score": float(ground_truth), "acc": True}


def fails_on_the_hard_row_later(completions, answer, trainer_state, **_):
    """In TRL's style."""
    if trainer_state.episode and "hard" in answer:
        raise ValueError("crashed")
    return [-10.0 if one == "hard" else -1.0 for one in answer]


def applies_to_nothing(completions, **_):
    return [None] * len(completions)


@stage()
def shouts(batch, context):
    raise ValueError("Oh" + "!" * 2**24)


def shouting_loss(logprobs):
    raise ValueError("Oh" + "!" * 2**24)
