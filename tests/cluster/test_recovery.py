"""Real processes die, hang and raise in mid-episode."""

import json
import threading

import psutil
import pytest

from flows import RunFailed
from tests.cluster import faults
from tests.cluster.faults import harming
from tests.support import in_process
from tests.support.processes import wait_for
from tests.support.results import computed_twice, metrics_of, outcome_of
from tests.support.rounds import AHEAD, REFILL, SMALL

pytestmark = pytest.mark.slow

GRPO = [
    "workflow=grpo",
    "workflow.samples_per_prompt=4",
    "runtime.eval_episode_interval=0",
    "runtime.offload=auto",
    "runtime.chunk_size=4",
]
REWARD_APART = [*GRPO, "runtime.colocation=[[policy,reference,ppo_policy]]"]
TWO_RANKS = [f"models.{name}.num_gpu=2" for name in ("policy", "reference", "reward", "ppo_policy")]


def computed(directory, stage):
    steps = directory.steps.read()
    return [step["episode"] for step in steps if step["stage"] == stage and step["source"] == "computed"]


def test_a_dead_inference_actor_costs_only_its_unfinished_chunks(on_cluster, tmp_path, warned):
    directory = on_cluster(tmp_path / "run", *REWARD_APART, *harming("reward", "score", tmp_path, "die", from_sample=8))
    assert warned().count("Restarting what was lost") == 1
    assert outcome_of(directory) == outcome_of(in_process.run(tmp_path / "unbroken", *REWARD_APART))
    assert [step["rows_from_journal"] for step in directory.steps.read() if "rows_from_journal" in step] == [8]
    assert computed(directory, "policy_update") == [1, 2, 3], "the trainer was restarted too"


def test_a_dead_trainer_rank_is_restored_and_replayed(on_cluster, tmp_path, warned):
    settings = [*GRPO, *TWO_RANKS, "models.ppo_policy.zero_stage=2", "runtime.num_episode=4"]
    directory = on_cluster(
        tmp_path / "run", *settings, *harming("policy_update", "policy_update", tmp_path, "die", rank=1, episode=4)
    )
    assert warned().count("Restarting what was lost") == 1
    assert computed(directory, "policy_update") == [1, 2, 3, 3, 4]
    assert computed_twice(directory) == []
    unbroken = in_process.run(tmp_path / "unbroken", *GRPO, "runtime.num_episode=4")
    assert metrics_of(directory)[-1] == pytest.approx(metrics_of(unbroken)[-1], abs=1e-3)


@pytest.mark.long
def test_a_generator_and_a_trainer_die_while_the_rollout_runs_ahead(on_cluster, tmp_path, warned):
    settings = [*SMALL, *AHEAD, *REFILL]
    harms = harming("generation", "generation", tmp_path, "die", episode=3)
    harms += harming("policy_update", "policy_update", tmp_path, "die", episode=4)
    directory = on_cluster(tmp_path / "run", *settings, *harms)
    assert warned().count("Restarting what was lost") == 2
    assert outcome_of(directory) == outcome_of(in_process.run(tmp_path / "unbroken", *settings))
    assert computed_twice(directory) == []


def test_an_error_on_one_rank_stops_the_run_while_its_peer_waits(on_cluster, tmp_path, warned):
    """Rules out a hang: the peer is in a collective whose own deadline is an hour."""
    harm = harming("policy_update", "policy_update", tmp_path, "raise", rank=1)
    with pytest.raises(
        RunFailed,
        match=r"(?s)faults\.py.*episode 2 / policy_update, rank 1 .*a fault that the test put in.*flows\.resume",
    ):
        on_cluster(tmp_path / "run", *GRPO, *TWO_RANKS, *harm)
    assert "Restarting" not in warned()
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "policy_update").read_text())), "the worker's end")


def test_a_hang_is_reported_with_stacks_and_recovered(on_cluster, tmp_path, warned):
    directory = on_cluster(
        tmp_path / "run", *GRPO, "runtime.step_timeout_s=8", *harming("reward", "score", tmp_path, "hang")
    )
    assert all(
        words in warned()
        for words in ("episode 2 / reward passed its deadline of 8 s", "Still waiting: rank 0", "time.sleep(3600)")
    )
    assert len(directory.metrics.read()) == 3


@pytest.mark.long
def test_a_dead_node_is_replaced_by_the_room_on_others(cluster, on_cluster, tmp_path, warned):
    """The reward's pool asks for more CPUs on one node than any but the two new nodes have."""
    spare = [cluster.add_node(cpus=5), cluster.add_node(cpus=5)]
    settings = [*GRPO, "models.reward.function=length", "models.reward.call.args.target=5", "models.reward.num_cpu=4"]

    def kill_the_node():
        pid = int(
            wait_for(lambda: (tmp_path / "reward").exists() and (tmp_path / "reward").read_text(), "the second episode")
        )
        next(node for node in spare if node.hosts(pid)).kill()

    killer = threading.Thread(target=kill_the_node)
    killer.start()
    try:
        directory = on_cluster(tmp_path / "run", *settings, *harming("reward", "score", tmp_path, "hang"))
    finally:
        killer.join()
        cluster.remove(spare)
    assert "Restarting what was lost" in warned()
    assert outcome_of(directory) == outcome_of(in_process.run(tmp_path / "unbroken", *settings))


def test_a_spinning_reward_is_killed_and_counted_inside_an_actor(on_cluster, tmp_path):
    """Rules out a time limit that works only on a main thread. The function is from a file outside the package."""
    data = tmp_path / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": "Hi", "number": number}) + "\n" for number in range(4)))
    reward = [
        f"models.reward.function={faults.__file__}:spin_on_two",
        "models.reward.call.timeout_s=1",
        "models.reward.num_cpu=1",
    ]
    sizes = ["runtime.sample_per_episode=4", "runtime.train_global_batch_size=4", "runtime.num_episode=2"]
    directory = on_cluster(
        tmp_path / "run",
        "workflow=reinforce_pp",
        f"runtime.data_path={data}",
        "runtime.eval_data_path=null",
        *reward,
        *sizes,
    )
    assert [(row["reward_mean"], row["reward_failures"]) for row in directory.metrics.read()] == [(0.75, 1)] * 2
