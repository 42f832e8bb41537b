"""What an update saves where three groups of four tie: `python -m benchmarks.ties`.

Two runs of `bench_grpo` with no KL and no learning sample the same responses. Only their rewards differ.
"""

import tempfile
from statistics import median
from typing import Any

import numpy as np

from benchmarks.compare import WARM_UP, run_rota
from stages import Batch, Context, stage

SETTINGS = ["algorithm.kl_coef=0", "models.ppo_policy.optimizer.lr=0", "runtime.num_episode=5"]


@stage(reads=["score"], writes=["advantages"], logs=[], settings=[])
def planted(batch: Batch, context: Context[None], tied: int) -> dict[str, Any]:
    """Give no advantage to the first `tied` of each four groups, and to the other rows 1 and -1 in turn."""
    advantages = np.where(batch["group_id"] % 4 < tied, 0, 1 - 2 * (batch["sample_id"] % 2))
    return {"advantages": advantages.astype(np.float32)}


def update_seconds(tied: int) -> float:
    advantage = f"++workflow.stages.advantage={{op:'benchmarks.ties:planted',args:{{tied:{tied}}}}}"
    with tempfile.TemporaryDirectory() as folder:
        result, steps = run_rota("bench_grpo", folder, *SETTINGS, advantage)
    updates = [step["end"] - step["start"] for step in steps if step["stage"] == "policy_update"][WARM_UP:]
    computed = result.episodes[-1]["computed_fraction"]
    print(f"{tied} of 4 groups tied: {computed:.0%} of the rows computed, in {median(updates):.2f} s", flush=True)
    return float(median(updates))


if __name__ == "__main__":
    none, three = update_seconds(0), update_seconds(3)
    print(f"ratio: {three / none:.2f} (target: under 0.45)")
