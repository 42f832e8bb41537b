"""Whole runs on the real SGLang server."""

import pytest

from flows import launch, load_config
from flows.store.directory import RunDirectory
from tests.cluster.faults import harming
from tests.rollout.support import FIVE_TURNS, save_caller, small_run
from tests.support.results import computed_twice
from tests.support.rounds import SMALL, WAYS, trained_samples

pytestmark = pytest.mark.slow

FAST_LEARNING = [
    "models.ppo_policy.optimizer.lr=0.02",
    "runtime.sample_per_episode=8",
    "sampling.max_new_tokens=6",
    "data.eval_limit=2",
]


@pytest.mark.long
def test_ppo_stays_in_step_with_sglang_even_when_its_server_is_killed(on_cluster, sglang, tmp_path, warned):
    harm = harming("generation", "generation", tmp_path, "server", episode=3)
    directory = on_cluster(tmp_path / "run", *sglang, *FAST_LEARNING, *harm)
    metrics = directory.metrics.read()
    assert max(row["logprob_gap"] for row in metrics) < 1e-3
    assert (len(metrics), metrics[-1]["kl"] > 0.05) == (3, True)
    assert warned().count("Restarting what was lost") == 1
    assert computed_twice(directory) == []
    assert not any(step.get("replayed") for step in directory.steps.read()), "the trainers beside it were restarted too"


@pytest.mark.long
def test_without_a_sync_the_gap_check_fires(on_cluster, sglang, tmp_path, warned):
    settings = [
        *sglang,
        *FAST_LEARNING,
        "~workflow.sync.policy",
        "runtime.num_episode=2",
        "runtime.eval_episode_interval=0",
    ]
    first, second = (row["logprob_gap"] for row in on_cluster(tmp_path, *settings).metrics.read())
    assert first < 1e-3 < second
    assert "episode 2 / policy_update: logprob_gap is" in warned()


@pytest.mark.long
def test_sglang_runs_ahead_with_partial_rollouts_and_dynamic_sampling_and_its_server_is_killed(
    on_cluster, sglang, tmp_path, warned
):
    """SGLang's draws are not seeded. With no end token, every response takes three rounds."""
    lengths = ["sampling.stop=[]", "sampling.ignore_eos=true", "runtime.eval_episode_interval=0"]
    killer = harming("kill", "server_killer", tmp_path, "server", episode=3)
    settings = [*SMALL, *WAYS["all"], *lengths, "+workflow.stages.kill={op:x,model:policy}", *killer]
    directory = on_cluster(tmp_path / "run", *sglang, *settings)
    metrics = directory.metrics.read()
    assert metrics[0]["logprob_gap"] < 1e-3 < metrics[-1]["logprob_gap"]
    assert (metrics[0]["rounds"], metrics[0]["groups_dropped"]) == (6, 2)
    assert [len(sample["response_ids"]) for sample in trained_samples(directory)] == [9] * 24
    assert [sample["group_id"] for sample in trained_samples(directory)][::2] == [g for g in range(18) if g % 3 != 1]
    assert [row["staleness_max"] >= 1 for row in metrics] == [False, True, True, True]
    assert warned().count("Restarting what was lost") == 1


def test_five_turns_on_sglang_are_trained_on_as_they_were_sampled(on_cluster, sglang, tmp_path):
    settings = [*small_run(save_caller(tmp_path / "model")), *FIVE_TURNS, "models.reward.path=null"]
    for row in on_cluster(tmp_path / "run", *sglang, *settings).metrics.read():
        assert (row["turns"], row["logprob_gap"] < 1e-3, row["policy_grad_norm"] > 0) == (5, True, True)
        assert row["cached_token_fraction"] > 0.5


@pytest.mark.long
def test_llama70b_at_a_tiny_size_on_two_nodes(cluster, server, sglang, tmp_path):
    """ZeRO-3 on 4 ranks and two SGLang replicas at TP 2, in bf16. Only models, data and sizes are overridden."""
    nodes = [cluster.add_node(cpus=2)]  # three nodes, each with room for one pair of slots
    sizes = [
        *(
            "models.policy.path=random:llama",
            "models.reward.path=random:llama-reward",
            "runtime.data_path=builtin:tiny_train",
        ),
        *("models.policy.num_gpu=4", "models.policy.tensor_model_parallel_size=2", "sampling.max_new_tokens=8"),
        *("runtime.num_episode=2", "runtime.sample_per_episode=8", "runtime.train_global_batch_size=4"),
    ]
    place = [
        f"cluster.address={cluster.address}",
        "cluster.device=cpu",
        f"runtime.output_dir={tmp_path}",
        "runtime.offload=always",
    ]
    try:
        directory = RunDirectory(launch(load_config(["+experiment=llama70b", *sglang, *sizes, *place])))
    finally:
        cluster.remove(nodes)
    assert [row["logprob_gap"] < 0.05 for row in directory.metrics.read()] == [True, True]
    assert {len(step["ranks"]) for step in directory.steps.read() if step["stage"] == "policy_update"} == {4}
    assert (directory.export / "config.json").is_file()
