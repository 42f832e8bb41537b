"""Wherever and on however many ranks the models lie, a run computes the same."""

import json
import shutil

import pytest
import torch

from flows.launch.exporting import export_run
from flows.store.journal import Round
from stages.batch import LazyRagged
from stages.model_files.tensors import read_tensor
from tests.support import in_process
from tests.support.processes import wait_for
from tests.support.results import responses

pytestmark = pytest.mark.slow

SIX = ("policy", "reference", "reward", "value", "ppo_policy", "ppo_value")
ONE_STEP = [
    "runtime.num_episode=1",
    "runtime.train_global_batch_size=16",
    "runtime.eval_episode_interval=0",
    "sampling.temperature=0.7",
]
# Adam's step is then proportional to the gradient, and does not turn rounding errors into whole steps.
ONE_STEP += [f"models.{name}.optimizer={{lr:0.1,eps:1}}" for name in ("ppo_policy", "ppo_value")]
TWO_RANKS = [f"models.{name}.num_gpu=2" for name in SIX]
LAYOUTS = {
    "colocated, 2 ranks, ZeRO 0 and 1, never offloaded": [
        *TWO_RANKS,
        "models.ppo_value.zero_stage=1",
        "runtime.offload=never",
    ],
    "colocated, 2 ranks, ZeRO 3 and 2": [
        *TWO_RANKS,
        *("models.ppo_policy.zero_stage=3", "models.ppo_value.zero_stage=2", "models.reference.zero_stage=3"),
    ],
    "mixed, trainers of 2 and 1 ranks, streamed": [
        "runtime.colocation=[[reference,reward,value,ppo_value]]",
        *(
            "models.ppo_policy.num_gpu=2",
            "models.ppo_policy.zero_stage=2",
            "runtime.chunk_size=4",
            "runtime.offload=auto",
        ),
    ],
}


def stored(directory, episode, prefix):
    """Flat tensors of both trainers, put together from the pieces that their ranks wrote."""
    pieces = {}
    for index in directory.checkpoints.path(episode).glob("*/*.json"):
        for key, piece in json.loads(index.read_text())["pieces"].items():
            if key.startswith(prefix):
                pieces.setdefault((index.parent.name, key), {})[piece["range"][0]] = read_tensor(
                    index.parent / piece["file"], key
                )
    assert pieces
    return {key: torch.cat([parts[start].flatten() for start in sorted(parts)]) for key, parts in pieces.items()}


def first_gradients(directory):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    return {key: moment * 10 for key, moment in stored(directory, 1, "exp_avg/").items()}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return in_process.run(tmp_path_factory.mktemp("plain"), *ONE_STEP)


@pytest.fixture(scope="module")
def laid_out(on_cluster, tmp_path_factory):
    runs = {}
    return lambda name: (
        runs.get(name)
        or runs.setdefault(name, on_cluster(tmp_path_factory.mktemp("layout"), *ONE_STEP, *LAYOUTS[name]))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_and_gradients_do_not_depend_on_the_layout(laid_out, plain, layout):
    directory = laid_out(layout)
    assert responses(directory, 1) == responses(plain, 1)
    torch.testing.assert_close(first_gradients(directory), first_gradients(plain), atol=1e-5, rtol=0)
    assert directory.metrics.read()[0]["logprob_gap"] < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_shards_of_a_checkpoint_give_the_export_that_the_ranks_gathered(laid_out, layout, tmp_path):
    directory = laid_out(layout)
    export_run(directory.path, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (directory.export / "model.safetensors").read_bytes()


def test_steps_on_other_slots_run_at_once_and_prefect_has_the_plans_edges(laid_out, server):
    directory = laid_out("mixed, trainers of 2 and 1 ranks, streamed")
    steps = {step["id"]: step for step in directory.steps.read() if step["schedule"] == "train"}
    assert steps["reference"]["start"] < steps["generation"]["end"]
    assert steps["value_update"]["start"] < steps["policy_update"]["end"]
    assert [rank["rank"] for rank in steps["policy_update"]["ranks"]] == [0, 1]

    (run,) = server.post("/flow_runs/filter", flow_runs={"name": {"any_": [directory.path.name]}})
    assert run["state_type"] == "COMPLETED"

    def finished_tasks():
        tasks = [task for task in server.of_run("task_runs", run["id"]) if task["state_type"] == "COMPLETED"]
        tasks = {task["id"]: task for task in tasks if task["name"].startswith("episode 1 / ")}
        return tasks if len(tasks) == len(steps) else None

    tasks = wait_for(finished_tasks, "a task for each step")
    advantage = next(task for task in tasks.values() if task["name"] == "episode 1 / advantage")
    before = {tasks[edge["id"]]["name"].split(" / ")[1] for edge in advantage["task_inputs"]["wait_for"]}
    assert before == {"generation", "reference", "reward", "value"}


@pytest.mark.long
def test_a_run_resumes_on_another_number_of_ranks(laid_out, plain, on_cluster, tmp_path):
    """From 2 ranks to 1 and from 1 to 2, with the optimizer's state."""
    more = ["runtime.num_episode=2"]
    expected = in_process.run(shutil.copytree(plain.path, tmp_path / "same"), *ONE_STEP, *more)
    shrunk = shutil.copytree(laid_out("colocated, 2 ranks, ZeRO 3 and 2").path, tmp_path / "shrunk")
    grown = shutil.copytree(plain.path, tmp_path / "grown")
    for directory in (
        in_process.run(shrunk, *ONE_STEP, *more),
        on_cluster(grown, *ONE_STEP, *more, *LAYOUTS["colocated, 2 ranks, ZeRO 3 and 2"]),
    ):
        torch.testing.assert_close(stored(directory, 2, ""), stored(expected, 2, ""), atol=1e-5, rtol=0)


@pytest.mark.long
def test_large_records_are_written_by_one_rank_of_each_replica(on_cluster, tmp_path):
    large = [
        *(setting for setting in ONE_STEP if "ppo_value" not in setting),
        *("workflow=grpo", "runtime.sample_per_episode=256", "runtime.train_global_batch_size=256"),
        *("runtime.chunk_size=256", "sampling.max_new_tokens=80", "sampling.ignore_eos=true"),
    ]
    split = [f"models.{name}.num_gpu=2" for name in ("policy", "reference", "ppo_policy")]
    directory = on_cluster(tmp_path / "split", *large, *split, "models.reference.tensor_model_parallel_size=2")
    (record,) = directory.journal.read(Round("train", 1), "reference")
    assert isinstance(record.outcome.batch["ref_logprobs"], LazyRagged)
    assert not list(directory.journal.folder.rglob("*.partial"))
    assert directory.metrics.read()[0]["kl"] == pytest.approx(0, abs=1e-2)  # the reference is still the policy
