"""The loop with the real engines: what offload, placement and losses of workers may not change."""

from concurrent.futures import Future

import numpy as np
import pytest

from flows.cluster.calls import Call
from flows.process.errors import RunFailed
from flows.runtime.steps import perform, sync
from flows.runtime.steps.inference import deal_chunks
from stages import Batch, stage
from stages.distributed import process_group
from tests.support.in_process import InProcessWorkerGroups, Interrupted, resume, run, stop_at
from tests.support.results import computed_twice, outcome_of, responses

SMALL = [
    "runtime.sample_per_episode=8",
    "runtime.train_global_batch_size=4",
    "sampling.max_new_tokens=6",
    "runtime.keep_best=false",
]
APART = [*SMALL, "runtime.colocation=[]", "runtime.num_episode=4"]


@pytest.fixture(scope="module")
def colocated(tmp_path_factory):
    return run(tmp_path_factory.mktemp("colocated"), *SMALL)


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return run(tmp_path_factory.mktemp("separate"), *APART)


@pytest.mark.parametrize(
    "change",
    [
        "runtime.offload=never",
        "runtime.offload_to=host",
        "runtime.weight_sync=copy",
        "runtime.weight_sync=disk",
        "runtime.colocation=[]",
    ],
)
def test_offload_and_sync_change_no_bit(colocated, tmp_path, change):
    assert outcome_of(run(tmp_path, *SMALL, change)) == outcome_of(colocated)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_sampler_is_never_stale_across_offloads_and_a_resume(tmp_path, temperature):
    """Rules out a sampler that keeps old weights or an old cache after an offload or a restart."""
    settings = [
        *SMALL,
        "models.ppo_policy.optimizer.lr=0.05",
        "runtime.weight_sync=copy",
        f"sampling.temperature={temperature}",
    ]
    with pytest.raises(Interrupted):
        run(tmp_path, *settings, before_step=stop_at(3, "generation"))
    metrics = resume(tmp_path).metrics.read()
    assert metrics[-1]["kl"] > 0.1
    assert max(row["logprob_gap"] for row in metrics) < 1e-4


def test_a_missed_sync_is_fatal_and_an_undeclared_one_shows_in_the_gap(tmp_path, monkeypatch, warned):
    directory = run(tmp_path / "undeclared", *SMALL, "models.ppo_policy.optimizer.lr=0.05", "~workflow.sync.policy")
    assert directory.metrics.read()[1]["logprob_gap"] > 0.01
    assert "logprob_gap is" in warned()
    real = sync.sync
    monkeypatch.setattr(sync, "sync", lambda context, step: context.schedule == "start" and real(context, step))
    with pytest.raises(
        RunFailed, match="holds the weights of episode 0, but stage 'generation' needs those of episode 1"
    ):
        run(tmp_path / "missed", *SMALL)


def test_a_worker_refuses_to_compute_with_what_is_offloaded(tmp_path, monkeypatch):
    real = perform.transfer
    monkeypatch.setattr(perform, "transfer", lambda context, step: step.kind == "offload" and real(context, step))
    with pytest.raises(RunFailed, match="not resident"):
        run(tmp_path, *SMALL)


def losing(*deaths):
    """Workers that die at the given (method, model, how many such calls have gone before)."""

    class Dying(InProcessWorkerGroups):
        def __init__(self, prepared):
            super().__init__(prepared)
            self.calls = []

        def submit(self, worker_group, rank, lane, method, model, *args):
            call = method.__name__, model
            death = (*call, self.calls.count(call))
            self.calls.append(call)
            if death not in deaths:
                return super().submit(worker_group, rank, lane, method, model, *args)
            gone = Future()
            gone.set_exception(ConnectionError("the process died"))
            return Call(worker_group, rank, model, gone)

    return Dying


@pytest.mark.slow
@pytest.mark.parametrize(
    "death",
    [
        ("run", "reward", 2),
        ("run", "policy", 4),
        ("run", "ppo_value", 1),
        ("run", "ppo_policy", 3),
        ("offload", "ppo_policy", 5),
        ("snapshot", "ppo_value", 0),
        ("write", "ppo_policy", 0),
        ("load", "reference", 0),
        ("export", "ppo_policy", 0),
    ],
)
def test_a_loss_anywhere_recovers_to_the_same_result(separate, tmp_path, warned, death):
    all_workers = []
    directory = run(
        tmp_path,
        *APART,
        workers_class=losing(death),
        before_step=lambda schedule, step: all_workers.append(schedule.resources.workers),
    )
    assert warned().count("Restarting what was lost") == 1
    assert outcome_of(directory) == outcome_of(separate)
    assert computed_twice(directory) == []
    assert not list(tmp_path.rglob("*.partial"))
    loads = [model for method, model in all_workers[0].calls if method == "load"]
    assert [model for model in set(loads) if loads.count(model) > 1] == [death[1]]
    if death[1] != "ppo_value":
        assert all_workers[0].calls.count(("run", "ppo_value")) == 4, "a survivor repeated an update"


def test_a_survivor_closes_its_channel_to_a_lost_receiver(tmp_path):
    def count(schedule, step):
        trainer = schedule.resources.workers.workers[schedule.resources.plan.models["ppo_policy"].worker_group]
        held.append((len(trainer._channels), len(process_group._stores)))

    held = []
    run(tmp_path, *APART, workers_class=losing(("run", "policy", 2), ("run", "policy", 4)), before_step=count)
    assert held[-1] == (1, held[0][1] + 2)  # a store for the policy's sync, and one for the value's


def test_a_lost_lagging_sampler_gets_its_old_weights_back(tmp_path):
    settings = [
        *APART,
        "models.policy.sync_frequency=2",
        "runtime.save_episode_interval=9",
        "runtime.eval_episode_interval=0",
    ]
    recovered = run(tmp_path / "recovered", *settings, workers_class=losing(("run", "policy", 3)))
    assert outcome_of(recovered) == outcome_of(run(tmp_path / "whole", *settings))


LAGGING = [*APART, "runtime.num_episode=5", "models.policy.sync_frequency=3", "models.ppo_policy.optimizer.lr=0.05"]


@pytest.fixture(scope="module")
def lagging(tmp_path_factory):
    return run(tmp_path_factory.mktemp("lagging"), *LAGGING)


def test_a_lagging_sampler_is_evaluated_with_the_saved_weights_and_trains_with_its_own(lagging, tmp_path):
    sampling = [setting for setting in SMALL if setting.startswith(("sampling.", "data."))]
    export = run(tmp_path / "export", *sampling, "workflow=evaluate", f"models.policy.path={lagging.export}")
    assert responses(lagging, 5, "eval") == responses(export, 1, "eval")
    unevaluated = run(tmp_path / "plain", *LAGGING, "runtime.eval_episode_interval=0")
    assert outcome_of(lagging)["export"] == outcome_of(unevaluated)["export"]
    assert [row["staleness"] for row in lagging.metrics.read()] == [0, 1, 2, 0, 1]
    assert not list(lagging.path.glob("sync.*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "death", [("set_aside", "policy", 1), ("put_back", "policy", 0), ("run", "reward", 3), ("send", "ppo_policy", 1)]
)
def test_a_loss_while_a_samplers_weights_are_set_aside_is_recovered(lagging, tmp_path, warned, death):
    assert outcome_of(run(tmp_path, *LAGGING, workers_class=losing(death))) == outcome_of(lagging)
    assert warned().count("Restarting what was lost") == 1


def test_a_stop_while_a_samplers_weights_are_set_aside_resumes(lagging, tmp_path):
    with pytest.raises(Interrupted):
        run(tmp_path, *LAGGING, before_step=stop_at(4, "put_back.policy", "eval"))
    assert outcome_of(resume(tmp_path)) == outcome_of(lagging)


@stage()
def logs_taken_names(batch, context):
    context.log("kl", 7)
    context.log("episode", 8)


@pytest.mark.parametrize("more", [[], ["+algorithm.rewards={reward:1,cost:0}"]])
def test_two_stages_never_share_a_metric(tmp_path, more):
    file = tmp_path / "rewards.py"
    file.write_text("def one(prompt, response, row): return 1\ndef minus_nine(prompt, response, row): return -9\n")
    settings = [
        *(f"models.reward.function={file}:one", f"+models.cost.function={file}:minus_nine"),
        *("models.reward.num_cpu=1", "models.cost.num_cpu=1", "runtime.num_episode=1"),
        "+workflow.stages.cost={op:score,model:cost,rename:{score:cost}}",
        f"+workflow.stages.mine.op={__name__}:logs_taken_names",
    ]
    (row,) = run(tmp_path / "run", *SMALL, *settings, *more).metrics.read()
    assert (row["reward_mean"], row["cost_reward_mean"], row["eval_reward_mean"]) == (1, -9, 1)
    assert (row["episode"], row["mine_episode"], row["mine_kl"], abs(row["kl"]) < 0.01) == (1, 8, 7, True)


def test_restarts_are_bounded(tmp_path):
    with pytest.raises(RunFailed, match=r"(?s)episode 1 / reference.*after 2 restarts.*flows\.resume"):
        run(
            tmp_path,
            *APART,
            "runtime.max_restarts=2",
            workers_class=losing(*(("run", "reference", n) for n in range(9))),
        )


@stage(writes=["score"], needs="scores")
def score_by_number(batch, context):
    context.log("reward_mean", batch["sample_id"])
    context.count("rows", len(batch))
    return {"score": batch["sample_id"].astype(np.float32)}


@pytest.mark.parametrize("rows", [7, 1])
def test_evaluation_counts_every_row_once(tmp_path, rows):
    """Rules out rows that are repeated or dropped to fill the last chunk."""
    settings = ["workflow=evaluate", f"workflow.eval.reward.op={__name__}:score_by_number", f"data.eval_limit={rows}"]
    directory = run(tmp_path, *settings, "runtime.chunk_size=4")
    (metrics,) = directory.metrics.read()
    assert (metrics["eval_rows"], metrics["eval_reward_mean"]) == (rows, (rows - 1) / 2)
    assert len(responses(directory, 1, "eval")) == rows


@pytest.mark.parametrize("rows", [7, 1, 40])
@pytest.mark.parametrize("sharded_forward", [False, True])
def test_chunks_cover_each_row_once_in_whole_groups(rows, sharded_forward):
    batch = Batch({"group_id": np.arange(rows) // 2})
    dealt = deal_chunks(batch, np.ones(rows, bool), 2, 4, sharded_forward)
    chunks = [chunk for replica in dealt for chunk in replica]
    assert sorted(np.concatenate(chunks)) == list(range(rows))
    assert all(len(chunk) <= 4 and (not len(chunk) or chunk[0] % 2 == 0) for chunk in chunks)
    assert not sharded_forward or len(dealt[0]) == len(dealt[1])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise KeyError('mine')", ["episode 1 / mine", "KeyError: 'mine'", "own.py", "flows.resume"]),
        ("return {'other': [1] * len(batch)}", ["['extra']", "['other']"]),
        ("return {'extra': [1]}", ["1 rows", "batch of 8"]),
        ("return {'extra': [object()] * len(batch)}", ["not a object"]),
        ("return {'extra': batch['response']}", ["no column 'response'", "`reads`"]),
    ],
)
def test_a_fault_in_a_users_stage_stops_the_run_with_its_cause(tmp_path, body, words):
    (tmp_path / "own.py").write_text(
        f"from stages import stage\n@stage(writes=['extra'])\ndef mine(batch, context):\n    {body}\n"
    )
    with pytest.raises(RunFailed) as failure:
        run(tmp_path / "run", *SMALL, f"+workflow.stages.mine.op={tmp_path}/own.py:mine")
    assert all(word in str(failure.value) for word in words), failure.value
