"""How long a judge takes for 256 samples, behind a mock that answers after 200 ms: `python -m benchmarks.judge`.

Further arguments are settings, such as models.reward.call.concurrency=1.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from conf.load import load_config
from stages.batch import Batch
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.rewards.engine import CallableEngine
from tests.support.service import chat_endpoint

SAMPLES, LATENCY_S, ROUNDS = 256, 0.2, 3


def verdict(request: dict) -> str:
    time.sleep(LATENCY_S)
    response = json.loads(request["messages"][-1]["content"])["response"]
    return f"Score: {int(response) % 11}"


def main() -> None:
    with chat_endpoint(verdict) as (url, _):
        judge = [f"models.reward.url={url}", "models.reward.judge={model: mock, rubric: Is it right}"]
        config = load_config([*judge, *sys.argv[1:]])
        settings, began = config.models["reward"], time.perf_counter()
        engine = CallableEngine(
            ModelSpec("reward", settings, "callable", "score"), RankContext(EngineSettings.of(config), Path()), config
        )
        print(f"{settings.num_cpu} processes started in {time.perf_counter() - began:.2f} s")
        batch = Batch({"prompt": ["Name a number."] * SAMPLES, "response": [str(row) for row in range(SAMPLES)]})
        size = config.runtime.chunk_size  # a run hands over one chunk at a time
        chunks = [batch.select(range(start, min(start + size, SAMPLES))) for start in range(0, SAMPLES, size)]
        seconds = []
        try:
            for _ in range(ROUNDS):
                began = time.perf_counter()
                scores = np.concatenate([engine.scores(chunk) for chunk in chunks])
                seconds.append(time.perf_counter() - began)
                np.testing.assert_array_equal(scores, np.arange(SAMPLES) % 11)
        finally:
            engine.close()
    rounds = ", ".join(f"{value:.2f}" for value in seconds)
    print(f"{SAMPLES} samples at {LATENCY_S * 1000:.0f} ms each: {statistics.median(seconds):.2f} s ({rounds})")


if __name__ == "__main__":
    main()
