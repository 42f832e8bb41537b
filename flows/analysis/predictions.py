"""The measured seconds of a run's steps, to be held against its plan's."""

from collections import Counter, defaultdict
from statistics import median

from flows.analysis.times import Record

Episode = tuple[Record, list[Record]]  # its metrics, and the steps of its training


def steady_episodes(metrics: list[Record], steps: list[Record]) -> list[Episode]:
    """Return the episodes computed in one go, less the first. `seconds` leaves out evaluations and checkpoints."""
    by_episode: dict[int, list[Record]] = defaultdict(list)
    for step in steps:
        by_episode[step["episode"]].append(step)
    episodes = []
    for row in metrics:
        own = by_episode[row["episode"]]
        held_out = [step for step in own if step["schedule"] == "eval"]
        trained = [step for step in own if step["schedule"] == "train"]
        if not trained:  # a workflow that only evaluates
            trained, held_out = held_out, []
        if not trained or any(map(_is_unusual, trained)) or _has_repeats(trained):
            continue
        # A save is counted with the episode that follows it.
        saves = [step for step in by_episode[row["episode"] - 1] if step["schedule"] == "save"]
        seconds = max(row["seconds"] - _span(held_out) - _span(saves), 0.0)
        episodes.append((row | {"seconds": seconds}, trained))
    return episodes[1:] or episodes


def measured_steps(episodes: list[Episode]) -> dict[str, float]:
    """Return each step's median seconds over the episodes, by its id. An episode's rounds are added up."""
    sums: list[dict[str, float]] = []
    for _, steps in episodes:
        sums.append(defaultdict(float))
        for step in steps:
            sums[-1][step["id"]] += step["end"] - step["start"]
    names = dict.fromkeys(name for one in sums for name in one)
    return {name: median(one[name] for one in sums if name in one) for name in names}


def _is_unusual(step: Record) -> bool:
    return step["source"] != "computed" or any(map(step.get, ("replayed", "profiled", "rows_from_journal")))


def _has_repeats(steps: list[Record]) -> bool:
    """Return whether a step ran twice, as after a lost worker or a resume."""
    return max(Counter((step["id"], step.get("round"), step.get("eval_set")) for step in steps).values()) > 1


def _span(steps: list[Record]) -> float:
    return float(max(step["end"] for step in steps) - min(step["start"] for step in steps)) if steps else 0.0
