"""This module finds the scores of lm-eval's tasks among a run's metrics."""

import re
from collections.abc import Collection

from stages.data.benchmarks.benchmark import REQUESTS

LOWER_IS_BETTER = re.compile(r"perplexity|bits_per_byte|brier_score|^(ter|wer|cer)(_|$)")  # of lm-eval's metrics


def benchmark_scores(metrics: Collection[str], most: int) -> dict[str, list[str]]:
    """Return by set the names of its `most` main scores. A group's own have shorter names than its members'."""
    found = {}
    for count in (name for name in metrics if name.startswith("eval_") and name.endswith(f"_{REQUESTS}")):
        prefix = count.removesuffix(REQUESTS)
        own = [name for name in metrics if name.startswith(prefix) and not name.endswith((REQUESTS, "_stderr"))]
        found[prefix.removeprefix("eval_")[:-1]] = sorted(own, key=lambda name: (len(name), name))[:most]
    return found
