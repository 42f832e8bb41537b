"""This module says which settings a resume or a fork may change, although they change what is computed."""

import re
from typing import Literal

from conf.keys import as_of_the_run

Topic = Literal["evaluation", "rewards", "optimizer", "sampling", "algorithm", "data"]
# The first that matches holds. Only a fork may change `data`, and a frozen model that is no reward.
TOPICS: dict[Topic, str] = {
    "evaluation": r"workflow\.(eval\..+|best)|data\.eval_limit|sampling\.eval_temperature|lm_eval\..+",
    "rewards": r"(algorithm|tasks\.\w+)\.rewards|workflow\.stages\.\w+\.sum_of"
    r"|models\.\w+\.(path|function|label|dtype|see_images|(call|judge)\..+)",
    "optimizer": r"models\.\w+\.optimizer\..+",
    "sampling": r"sampling\.(?!tokens_per_round).+|runtime\.max_rounds|rollout\.(max_\w+|mcp_servers)|sandbox\..+"
    r"|tasks\.\w+\.share",  # like these, a share holds from the first episode that is not sampled
    "algorithm": r"algorithm\.(?!value_head_std).+|runtime\.(num_training_epoch|train_global_batch_size)"
    r"|workflow\.stages\.\w+\.(when|args)",
    "data": r"data\..+|runtime\.(seed|sample_per_episode)|workflow\.samples_per_prompt"
    r"|runtime\.(max_staleness|refill)|sampling\.tokens_per_round|rollout\..+",
}
# Any launch may change these, since stored work stays valid. They are recorded because they show in the curves.
NOTED = re.compile(r"models\.\w+\.url|algorithm\.pass_score|runtime\.eval_episode_interval")
SHARE = re.compile(r"tasks\.\w+\.share")
STEPS_PER_EPISODE = {
    *("runtime.num_training_epoch", "runtime.train_global_batch_size", "runtime.sample_per_episode"),
    "algorithm.critic_warmup_episodes",
}


def topic_of(key: str) -> Topic | None:
    return next((topic for topic, pattern in TOPICS.items() if re.fullmatch(pattern, as_of_the_run(key))), None)


def scores_rollouts(key: str) -> bool:
    """Return whether `key` names code that scores a rollout as it runs."""
    return as_of_the_run(key) in ("rollout.environment", "rollout.agent", "rollout.harbor")
