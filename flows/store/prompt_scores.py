"""`scores/` also holds each prompt of an episode with the score of each response, whether or not it was kept."""

import json
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from flows.store import durable
from stages.images.references import images_in, without_images

LONGEST_EXCERPT = 200
MOST_IMAGES = 4  # beside an excerpt


class Draw(NamedTuple):
    """A `Draw` is one prompt in one episode."""

    key: str  # the same in every episode and run
    group_id: int
    excerpt: str
    scores: list[float | None]  # None where the reward failed. A response that no reward applies to has no entry
    task: str = ""
    images: str = ""  # the references of the prompt's first images


def draw_of(sample: dict[str, Any], scores: list[float | None]) -> Draw:
    """Return the `Draw` of the group that `sample` belongs to. `sample` is as `samples/` holds it."""
    text, task = excerpt(sample.get("prompt", "")), sample.get("task", "")
    images = "".join(image.text for image in islice(images_in(sample.get("prompt")), MOST_IMAGES))
    return Draw(prompt_key(sample), sample.get("group_id", 0), text, scores, task, images)


def prompt_key(sample: dict[str, Any]) -> str:
    """Return a digest of the prompt, its row and its task, since an environment's rows may all have one prompt."""
    parts = [sample.get("prompt"), sample.get("row") or {}, *([sample["task"]] if "task" in sample else [])]
    return xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def draws_file(run_path: Path, phase: str, episode: int) -> Path:
    return run_path / "scores" / f"{phase}-{episode:06d}.prompts.json"


def write_draws(run_path: Path, phase: str, episode: int, draws: list[Draw]) -> None:
    durable.write_file(draws_file(run_path, phase, episode), json.dumps(draws, separators=(",", ":")))


def read_draws(file: Path) -> list[Draw] | None:
    """Return the draws in `file`, or None if it is missing or damaged."""
    try:
        return [Draw(*draw) for draw in json.loads(file.read_bytes())]
    except (OSError, ValueError, TypeError):
        return None


def excerpt(content: Any, longest: int = LONGEST_EXCERPT) -> str:
    """Return both ends of a text or of the last message, since instructions that all prompts share may fill either."""
    if isinstance(content, list) and content:
        content = content[-1].get("content") or ""
    text = without_images(str(content))
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"
