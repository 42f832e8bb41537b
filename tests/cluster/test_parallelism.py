"""Whole runs of a mixture of experts whose rows or experts are split over ranks."""

import pytest
import torch

from flows.launch.exporting import export_run
from tests.cluster.faults import harming
from tests.models.tiny import load_whole, save_tiny
from tests.support import in_process
from tests.support.results import computed_twice, responses

pytestmark = pytest.mark.long

GRPO = [
    *("workflow=grpo", "workflow.samples_per_prompt=4", "algorithm.replay_routing=true", "algorithm.kl_coef=0.01"),
    *("runtime.eval_episode_interval=0", "runtime.save_episode_interval=1", "sampling.max_new_tokens=6"),
    # Adam's step is then proportional to the gradient, and does not turn rounding errors into whole steps.
    *("models.ppo_policy.optimizer={lr:0.1,eps:1}", "models.ppo_policy.router_loss_coef=0.01"),
]
SP, EP = "sequence_parallel_size", "expert_model_parallel_size"


def split(size, ranks, zero_stage):
    slots = [f"models.{name}.num_gpu={ranks}" for name in ("policy", "reference", "reward", "ppo_policy")]
    sizes = [f"models.{name}.{size}=2" for name in ("reference", "ppo_policy")]
    return [*slots, *sizes, f"models.ppo_policy.zero_stage={zero_stage}"]


@pytest.mark.parametrize(("ranks", "first", "second"), [(2, EP, SP), (2, SP, EP), (4, EP, SP), (4, SP, EP)])
def test_a_run_survives_a_kill_resumes_on_another_layout_and_is_exported(
    on_cluster, tmp_path, warned, ranks, first, second
):
    save_tiny(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    settings = [*GRPO, f"models.policy.path={tmp_path}/model"]
    killed = [*settings, *harming("policy_update", "policy_update", tmp_path, "die", rank=1)]
    directory = on_cluster(tmp_path / "run", *killed, *split(first, ranks, 2), "runtime.num_episode=2")
    assert warned().count("Restarting what was lost") == 1
    export_run(directory.path, tmp_path / "from_shards")
    torch.testing.assert_close(
        *(load_whole(folder).state_dict() for folder in (tmp_path / "from_shards", directory.export)), atol=0, rtol=0
    )
    directory = on_cluster(tmp_path / "run", *killed, *split(second, 2, 3), "runtime.num_episode=3")
    assert computed_twice(directory) == []

    one_rank = in_process.run(tmp_path / "one_rank", *settings, "runtime.num_episode=3")
    assert responses(directory, 3) == responses(one_rank, 3)
    found, expected, start = (
        load_whole(path).state_dict() for path in (directory.export, one_rank.export, tmp_path / "model")
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert max((found[name] - start[name]).abs().max() for name in start) > 1e-3
