"""Small runs that sample in rounds, and what their directories say of each prompt."""

from string import ascii_letters

from flows.store.rollouts import checkpointed_rollouts
from flows.store.samples import read_samples
from stages import stage

# One token in eight ends a response, so their lengths differ widely. Three groups of two, in two chunks.
SMALL = [
    f"sampling.stop={list(ascii_letters[:32])}",
    *("workflow=grpo", "workflow.samples_per_prompt=2", "sampling.max_new_tokens=9", "data.limit=7"),
    *("runtime.sample_per_episode=6", "runtime.train_global_batch_size=6", "runtime.chunk_size=4"),
    *("runtime.offload=never", "data.eval_limit=2", "runtime.num_episode=4", "models.ppo_policy.optimizer.lr=0.01"),
]
AHEAD = ["runtime.max_staleness=1", "runtime.colocation=[[policy,reward],[reference,value,ppo_policy,ppo_value]]"]
PARTIAL_ROLLOUTS = ["sampling.tokens_per_round=3"]
REFILL = ["runtime.refill=true", f"+workflow.stages.filter.op={__name__}:every_third_group_fails"]
WAYS = {"ahead": AHEAD, "instalments": PARTIAL_ROLLOUTS, "refill": REFILL, "all": [*AHEAD, *PARTIAL_ROLLOUTS, *REFILL]}


@stage(reads=["response_ids"], writes=["keep"])
def every_third_group_fails(batch, context):
    return {"keep": batch["group_id"] % 3 != 1}


def trained_samples(directory):
    episodes = [row["episode"] for row in directory.metrics.read()]
    return [sample for episode in episodes for sample in read_samples(directory.path, "train", episode)]


def last_rollouts(directory):
    """By episode: those that the last checkpoint holds."""
    checkpoint = directory.checkpoints.manifests()[-1]
    return checkpointed_rollouts(directory.checkpoints.path(checkpoint.episode), checkpoint)
