"""This module arranges samples as plain text for reading: by prompt, by reward, or before and after training."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flows.store.samples import piece_text
from stages.images.messages import with_given_images
from stages.images.references import ImageRef, images_in, without_images

Sample = dict[str, Any]
LONGEST_FIELD = 300
MOST_FIELDS = 8
NOT_VALUES = ("sample_id", "group_id", "chosen", "prompt", "response")
ANSWER_WORDS = ("ground_truth", "answer", "label", "solution", "completion")


@dataclass(frozen=True)
class Response:
    text: str
    notes: list[str]  # its rewards, and whatever else is known of it
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # of several turns: each text, and if it is trained on
    images: list[ImageRef] = field(default_factory=list)  # that its rollout was shown, beside those of its `Exchange`


@dataclass(frozen=True)
class Exchange:
    prompt: str
    data: list[str]  # the other columns of the prompt's row, among them the ground truth
    responses: list[Response]
    images: list[ImageRef] = field(default_factory=list)  # of the prompt and the row. The texts have a word for each


def by_prompt(samples: list[Sample], longest: int) -> list[Exchange]:
    return [_exchange(group, longest) for group in _groups(samples).values()]


def extremes_by_prompt(samples: list[Sample], longest: int) -> list[Exchange]:
    """Return each prompt with at most two responses: of a larger group, the best and the worst."""
    exchanges = []
    for group in _groups(samples).values():
        ranked = _ranked(group)
        if len(group) > 2 and len(ranked) >= 2:
            labels = [f"best of {len(group)}", f"worst of {len(group)}"]
            exchanges.append(_exchange([ranked[0], ranked[-1]], longest, labels))
        else:
            exchanges.append(_exchange(group[:2], longest))
    return exchanges


def best_and_worst(samples: list[Sample], count: int, longest: int) -> tuple[list[Exchange], list[Exchange]]:
    ranked = [_exchange([sample], longest) for sample in _ranked(samples)]
    count = min(count, len(ranked) // 2)
    return ranked[:count], ranked[::-1][:count]


def before_and_after(before: list[Sample], after: list[Sample], longest: int) -> list[Exchange]:
    """Return the first sampled response to each prompt in both lists. Given responses, as in SFT, do not change."""
    later = {prompt_text(group[0].get("prompt", "")): group[0] for group in _groups(after).values()}
    return [
        _exchange([first, later[prompt]], longest, ["before", "after"])
        for first, *_ in _groups(before).values()
        if "finish_reason" in first and (prompt := prompt_text(first.get("prompt", ""))) in later
    ]


def prompt_text(prompt: Any) -> str:
    if isinstance(prompt, list):
        return "\n".join(f"{message.get('role')}: {_message_text(message)}" for message in prompt)
    return str(prompt)


def images_of(*contents: Any) -> list[ImageRef]:
    """Return each image of prompts or of a rollout's messages once, less any that the policy has only spelt."""
    given = [with_given_images(content) if isinstance(content, list) else content for content in contents]
    return list(dict.fromkeys(images_in(given)))


def _message_text(message: dict[str, Any]) -> str:
    return " ".join(as_text(message[key]) for key in ("content", "tool_calls") if message.get(key))


def _groups(samples: list[Sample]) -> dict[Any, list[Sample]]:
    groups: dict[Any, list[Sample]] = {}
    for number, sample in enumerate(samples):
        groups.setdefault(sample.get("group_id", number), []).append(sample)
    return groups


def _ranked(samples: list[Sample]) -> list[Sample]:
    scored = [sample for sample in samples if isinstance(sample.get("score"), int | float)]
    return sorted(scored, key=lambda sample: -sample["score"])


def _exchange(samples: list[Sample], longest: int, labels: list[str] | None = None) -> Exchange:
    fields = sorted(_fields(samples[0].get("row") or {}), key=lambda named: not named[0].endswith(ANSWER_WORDS))
    prompt, labels = samples[0].get("prompt", ""), labels or [""] * len(samples)
    responses = [_response(*pair, images_of(prompt), longest) for pair in zip(samples, labels, strict=True)]
    data = [_cut(f"{name}: {as_text(value)}", LONGEST_FIELD) for name, value in fields[:MOST_FIELDS]]
    return Exchange(_cut(prompt_text(prompt), longest), data, responses, images_of(prompt, samples[0].get("row")))


def _response(sample: Sample, label: str, shown: list[ImageRef], longest: int) -> Response:
    pieces = [(_cut(piece_text(piece), longest), bool(piece["trained"])) for piece in sample.get("transcript") or ()]
    text = _cut(as_text(sample.get("response", "")), longest)
    images = [image for image in images_of(sample.get("prompt")) if image not in shown]  # an environment's own
    images += images_of(sample.get("rollout_messages"))
    return Response(text, [*filter(None, [label]), *notes_of(sample)], pieces, images)


def notes_of(sample: Sample) -> Iterator[str]:
    if "chosen" in sample:
        yield "chosen" if sample["chosen"] else "rejected"
    for name in sorted(name for name in sample if name.startswith("score")):
        label = "reward" if name == "score" else f"from {name.removeprefix('score_')}"
        yield f"{label} {sample[name]:.3f}" if isinstance(sample[name], int | float) else f"{label} missing"
    for name, value in sample.items():
        if isinstance(value, int | float) and not name.startswith("score") and name not in NOT_VALUES:
            yield f"{name} {value:.4g}"
    for name, value in _fields(sample.get("extras") or {})[:MOST_FIELDS]:
        yield _cut(f"{name}: {as_text(value)}", LONGEST_FIELD)


def _fields(row: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in flattened(row) if value is not None]


def flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str, longest: int) -> str:
    text = without_images(text).encode(errors="replace").decode()
    return text if len(text) <= longest else text[:longest] + " [...]"
