"""A run whose ops are all wrapped in a user's stages equals the run of the built-in ops."""

import re

import pytest

from tests.support import wrapped
from tests.support.in_process import run_config, tiny
from tests.support.processes import ROOT
from tests.support.results import metrics_of, outcome_of
from tests.support.rounds import AHEAD, PARTIAL_ROLLOUTS, SMALL

SAMPLED = [setting for setting in SMALL if not setting.startswith("workflow=")]
# Rewards of two values make some groups tie.
TYING = ["models.reward.path=null", "models.reward.function=tests.support.wrapped:parity", "runtime.refill=true"]
ROUNDS = [*SAMPLED, *AHEAD, *PARTIAL_ROLLOUTS, *TYING, "runtime.num_episode=2"]
DROPPING = [*ROUNDS, "algorithm.drop_uniform_groups=true"]
SUM = "+workflow.stages.total={op:weighted_sum,reads:[part],args:{weights:{part:2.0}}}"
SLOW = {
    "ppo": [*DROPPING, "+workflow.stages.reward.rename.score=part", SUM],
    "rloo": ROUNDS,
    "reinforce_pp": ROUNDS,
    "online_dpo": ROUNDS,
    "distill": [*SAMPLED, *PARTIAL_ROLLOUTS, AHEAD[0], "runtime.colocation=[[policy,reward],[teacher,ppo_policy]]"],
    **dict.fromkeys(["dpo", "sft", "reward_model", "evaluate"], ()),
}


@pytest.mark.parametrize(
    ("workflow", "settings"),
    [
        # With one step, only the built-in ops would do without the stage, and the two runs would differ by rounding.
        pytest.param("grpo", [*ROUNDS, "~workflow.stages.old_logprobs", "runtime.num_training_epoch=2"], id="grpo"),
        *(pytest.param(*case, marks=pytest.mark.slow, id=case[0]) for case in SLOW.items()),
    ],
)
def test_wrapped_ops_give_the_same_weights_samples_and_metrics(tmp_path, workflow, settings):
    plain, config = (tiny(tmp_path / name, f"workflow={workflow}", *settings) for name in ("plain", "wrapped"))
    names = wrapped.wrap(config)
    wrapped.CALLED.clear()
    result_of = metrics_of if workflow == "evaluate" else outcome_of
    directory = run_config(config)
    assert result_of(directory) == result_of(run_config(plain))
    assert names == wrapped.CALLED
    if "runtime.refill=true" in settings:
        metrics = metrics_of(directory)
        assert any(row.get("groups_dropped_tied") for row in metrics)
        assert metrics[-1]["staleness"] > 0


def test_the_guides_wrapper_works_as_written(tmp_path):
    guide = (ROOT / "docs" / "own-stage.md").read_text().partition("## Changing a built-in op")[2]
    (tmp_path / "weighted.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    own = f"workflow.stages.advantage.op={tmp_path}/weighted.py:weighted_advantage"
    (metrics,) = metrics_of(run_config(tiny(tmp_path / "run", *SMALL, "runtime.num_episode=1", own)))
    assert metrics["policy_grad_norm"] > 0
