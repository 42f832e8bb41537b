"""The `score` stage on a function or a service, in its real processes."""

from pathlib import Path

import numpy as np

from conf.load import load_config
from stages import Batch, Context
from stages.engines.base import ModelSpec, RankContext
from stages.engines.settings import EngineSettings
from stages.ops.reward import score
from stages.rewards.engine import CallableEngine
from tests.stages.helpers import ragged

FILE = Path(__file__).with_name("styled_rewards.py")
CHAT = [{"role": "user", "content": "why?"}]


def scored(settings, responses, rows=None, group=1, prompt="why?", episode=1, **columns):
    """The scores, and the context in which the `score` stage gave them."""
    config, size = load_config(["+experiment=tiny"]), len(responses)
    batch = {"prompt": [prompt] * size, "response": responses, "row": rows or [{}] * size}
    batch |= {"group_id": np.arange(size) // group, "response_ids": ragged([[row, 2] for row in range(size)], np.int32)}
    engine = CallableEngine(
        ModelSpec("reward", settings, "callable", "score"), RankContext(EngineSettings.of(config), Path()), config
    )
    context = Context(config, episode, model=engine)
    try:
        return score(Batch(batch | columns), context)["score"], context
    finally:
        engine.close()
