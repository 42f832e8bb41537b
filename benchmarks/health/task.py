"""A task that a model of 100,000 weights learns in seconds: it describes a thing, and is paid for kind words."""

import json
import os
import random
import re
from itertools import product
from pathlib import Path
from typing import Any

KIND = ("good", "warm", "fine", "bright", "lovely", "sweet", "calm", "neat", "happy", "fresh")
UNKIND = ("bad", "grim", "dull", "cold", "ugly", "sour", "stale", "rude", "bleak", "awful")
THINGS = (
    *("oak", "egg", "lamp", "road", "song", "cake", "boat", "room", "shop", "town"),
    *("film", "book", "coat", "park", "soup", "desk", "bell", "hill", "rug", "map"),
)
HELD_OUT_ROWS = 48
Row = dict[str, Any]


def write_data(folder: Path) -> None:
    """Write `train.jsonl` and `eval.jsonl`, whose rows suit every workflow."""
    draw = random.Random(0)

    def description(words: tuple[str, ...]) -> str:
        *first, last = draw.sample(words, draw.choice((2, 3, 3)))
        return f" {', '.join(first)} and {last}."

    prompts = list(map(" ".join, product(("The", "My", "That", "Our"), THINGS, ("is", "was", "looks", "seems"))))
    draw.shuffle(prompts)
    for name, part, copies in (("eval", prompts[:HELD_OUT_ROWS], 1), ("train", prompts[HELD_OUT_ROWS:], 8)):
        rows = [
            {"prompt": prompt, "split": name, "completion": description(KIND + UNKIND)}
            | {"chosen": description(KIND), "rejected": description(UNKIND)}
            for prompt in part * copies
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _share(words: tuple[str, ...], response: str) -> float:
    """Return the share of `words` among those of a description, or 0 for a response that is none."""
    if not re.fullmatch(r" \w+(, \w+)? and \w+\.", response):
        return 0.0
    found = [word for word in re.findall(r"\w+", response) if word != "and"]
    return len(set(found) & set(words)) / len(found)


def kindness(prompt: str, response: str, row: Row) -> float:
    return _share(KIND, response)


def unkindness(prompt: str, response: str, row: Row) -> float:
    return _share(UNKIND, response)


def flipped(prompt: str, response: str, row: Row) -> float:
    """Give the training rows the wrong labels, and the held-out rows the right ones."""
    return _share(UNKIND if row["split"] == "train" else KIND, response)


def breaking(prompt: str, response: str, row: Row, marker: str) -> float:
    """Give 0 to all once the file `marker` exists, so that the fault begins with no change of settings."""
    return 0.0 if os.path.exists(marker) else _share(KIND, response)


def characters(prompt: str, response: str, row: Row, each: float) -> float:
    return each * len(response)


def letter(prompt: str, response: str, row: Row) -> float:
    return response.count("o")
