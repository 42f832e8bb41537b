"""`workflow.best` may name any metric that a run logs, so the ops must declare them all."""

import pytest

from flows.launch.checks import check_best_metric
from flows.plan.hardware import plan_for
from tests.rollout.support import FIVE_TURNS, save_caller
from tests.support.in_process import run_config, tiny
from tests.support.rounds import PARTIAL_ROLLOUTS

TWO_REWARDS = ["+models.fmt.function=format", "+algorithm.rewards.fmt=1", "+runtime.eval_sets.b=builtin:tiny_eval"]
CASES = {
    "ppo": [*TWO_REWARDS, "algorithm.overlong_buffer=2", "algorithm.importance_mask=[0.5,2]"],
    "grpo": [*PARTIAL_ROLLOUTS, "runtime.refill=true"],
    "rloo": [*FIVE_TURNS, "sampling.max_new_tokens=200"],
    "online_dpo": [],
    "distill": [],
    "dpo": [],
    "sft": [],
    "reward_model": [],
}


@pytest.mark.parametrize("workflow", CASES)
def test_every_metric_of_a_run_may_pick_its_best_checkpoint(tmp_path, workflow):
    model = [f"models.policy.path={save_caller(tmp_path / 'model')}"] if workflow == "rloo" else []
    small = ["runtime.num_episode=1", "runtime.offload=never", "runtime.eval_at_start=false", "data.eval_limit=2"]
    config = tiny(tmp_path / "run", f"workflow={workflow}", *model, *small, *CASES[workflow])
    (metrics,), plan = run_config(config).metrics.read(), plan_for(config)
    assert any(name.startswith("eval_") for name in metrics)
    for name in metrics:
        config.workflow.best = name
        check_best_metric(config, plan)
