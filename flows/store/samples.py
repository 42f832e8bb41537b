"""`samples/` holds a readable part of each episode, as JSON lines."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from conf.redaction import Redactor
from flows.store import durable
from flows.store.prompt_scores import Draw, draw_of, write_draws
from flows.store.row_scores import token_totals, write_row_scores
from flows.store.sample_index import SignsOf, index_file, index_of, write_index
from flows.store.token_values import write_token_values
from stages.batch import TASK, Batch
from stages.images.placeholders import with_runs_counted
from stages.images.references import REFERENCE, without_images
from stages.ops.failures import is_failure, is_not_applicable

OF_TURNS = ("rollout_messages", "rollout_error", "transcript")
SHOWN = ("sample_id", "group_id", TASK, "prompt", "response", "chosen", "finish_reason", "extras", *OF_TURNS)
LINE_ENDS = {point: f"\\u{point:04x}" for point in (0x85, 0x2028, 0x2029)}
LONGEST_VALUE = 2000  # characters of one of the data's columns, which may hold whole test suites


def sample_file(run_path: Path, phase: str, episode: int) -> Path:
    return run_path / "samples" / f"{phase}-{episode:06d}.jsonl"


def write_samples(
    run_path: Path,
    phase: str,
    episode: int,
    batch: Batch,
    limit: int,
    redactor: Redactor,
    counted_as: float,
    signs_of: SignsOf | None = None,
) -> None:
    """Write `limit` samples. `counted_as` is what a sample with no reward adds to `reward_mean`."""
    scores = [name for name in batch.columns if name.startswith("score") and isinstance(batch[name], np.ndarray)]
    kept = batch.select(_first_of_each_task(batch, limit))
    columns = {name: kept[name] for name in (*SHOWN, *scores, "response_ids") if name in kept}
    values = {name: column if isinstance(column, tuple) else column.tolist() for name, column in columns.items()}
    if phase != "train":
        values |= {name: own for name, own in _row_values(kept).items() if name not in values}
        write_row_scores(run_path, phase, episode, _with_failures_at(counted_as, batch))
    if "score" in scores and "finish_reason" in batch:
        write_draws(run_path, phase, episode, _draws(batch, redactor))
    if "open_reasoning" in kept:  # rewards read it, so `flows.rescore` needs it
        values["open_reasoning"] = kept["open_reasoning"]
    if "row" in kept:
        values["row"] = [shortened_row(redactor.scrub(row)) for row in kept["row"]]
    values |= {name: redactor.scrub(values[name]) for name in SHOWN if name in values}
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    for failed in np.flatnonzero(is_failure(kept["score"])) if "score" in scores else ():
        _show_failure(rows[failed], counted_as)
    if rows:
        write_token_values(run_path, phase, episode, kept, withheld=_have_secrets(kept, rows))
        # U+2028 and its kin stay escaped, since many readers take them for line ends.
        lines = (json.dumps(durable.finite(row), ensure_ascii=False).translate(LINE_ENDS) + "\n" for row in rows)
        content = "".join(lines).encode(errors="backslashreplace")
        write_index(index_file(run_path, phase, episode), index_of(rows, len(content), signs_of))
        durable.write_file(sample_file(run_path, phase, episode), content)


def _first_of_each_task(batch: Batch, limit: int) -> np.ndarray:
    """Return the first `limit` rows. The tasks take turns with whole groups, since a held-out set lies task by task."""
    turns = np.zeros(len(batch), int)
    for rows in batch.task_rows().values():
        turns[rows] = np.unique(batch["group_id"][rows], return_inverse=True)[1]
    return np.sort(np.argsort(turns, kind="stable")[:limit])


def sample_episodes(run_path: Path, phase: str) -> list[int]:
    names = (file.name for file in (run_path / "samples").glob("*.jsonl") if file.is_file())
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(rf"{phase}-([0-9]{{6,9}})\.jsonl", name)))


def evaluated_phases(run_path: Path) -> list[str]:
    names = (file.name for folder in ("samples", "scores") for file in (run_path / folder).glob("eval*"))
    return sorted({match[1] for name in names if (match := re.match(r"(eval(_\w+)?)-[0-9]{6,9}\.", name))})


def read_samples(run_path: Path, phase: str, episode: int) -> list[dict[str, Any]]:
    return durable.JsonLines(sample_file(run_path, phase, episode)).read()


def piece_text(piece: dict[str, Any]) -> str:
    """Return a piece of a `transcript` for a reader. What the policy has sampled stays as it is, loops and all."""
    text = str(piece["text"])
    return text if piece["trained"] else with_runs_counted(without_images(text))


def _draws(batch: Batch, redactor: Redactor) -> list[Draw]:
    scores, applies = durable.finite(batch["score"].tolist()), ~is_not_applicable(batch["score"])
    draws, has_tasks = [], bool(batch.task_rows())
    for rows in batch.groups():
        first = rows[0]
        sample = {"group_id": batch["group_id"][first].item(), "prompt": redactor.scrub(batch["prompt"][first])}
        if has_tasks:
            sample[TASK] = batch[TASK][first]
        if "row" in batch:
            sample["row"] = shortened_row(redactor.scrub(batch["row"][first]))
        draws.append(draw_of(durable.finite(sample), [scores[row] for row in rows[applies[rows]]]))
    return draws


def _have_secrets(kept: Batch, scrubbed: list[dict[str, Any]]) -> np.ndarray:
    """Return for each sample whether scrubbing has changed a text that its tokens may stand for."""
    names = [name for name in ("prompt", "response", "transcript") if name in kept]
    return np.array([any(sample[name] != kept[name][row] for name in names) for row, sample in enumerate(scrubbed)])


def _with_failures_at(counted_as: float, batch: Batch) -> Batch:
    if "score" not in batch or not isinstance(batch["score"], np.ndarray) or "chosen" in batch:
        return batch
    return batch.with_columns(score=np.where(is_failure(batch["score"]), counted_as, batch["score"]))


def _show_failure(sample: dict[str, Any], counted_as: float) -> None:
    """Show what a failed sample counts as. At a limit that is its score too, as with a `rollout.limit_reward`."""
    sample["counted_as"] = counted_as
    if sample.get("rollout_error") and sample.get("finish_reason") == "length":
        sample["score"] = counted_as


def _row_values(batch: Batch) -> dict[str, list[Any]]:
    """Return each number that a stage has written for a row, and the row's own mean of each metric over tokens."""
    numbers = {name: column for name, column in batch.columns.items() if isinstance(column, np.ndarray)}
    numbers |= {name: sums / np.maximum(counts, 1) for name, (sums, counts) in token_totals(batch).items()}
    return {name: column.tolist() for name, column in numbers.items() if column.ndim == 1 and name != "weight_version"}


def shortened_row(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: shortened_row(inner) for name, inner in value.items()}
    if isinstance(value, list) and all(isinstance(item, str) and REFERENCE.fullmatch(item) for item in value):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= LONGEST_VALUE:
        return value
    begun = REFERENCE.match(text, max(text.rfind("<", 0, LONGEST_VALUE), 0))  # a reference is kept whole
    return text[: max(begun.end() if begun else 0, LONGEST_VALUE)] + " [...]"
