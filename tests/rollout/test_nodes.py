"""Rollouts on several nodes, which fail, freeze and join. tests/cluster/test_rollouts.py has the real Ray."""

import asyncio
import os
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from conf.errors import Refusal
from flows.launch.spreading import spread_over
from flows.runtime.steps import rollout_pool
from flows.runtime.steps.rollout_pool import PoolWithCode
from stages.processes.host import Surroundings
from stages.processes.remote import Node
from stages.rollout import spread
from stages.rollout.adapters import RolloutTask
from stages.rollout.outages import StayedAway
from stages.rollout.processes import UserProcess
from stages.rollout.room import Room
from stages.rollout.seats import Load, Place, Places, Seat
from tests.rollout.nodes import FakeCluster, have_ended, noted, pids
from tests.rollout.support import CODE, ROOMY, called, policy, results_of, small_run, user_code
from tests.support.in_process import InProcessWorkerGroups, run
from tests.support.processes import wait_for

WHERE, AGENT = f"rollout.tools={CODE}/on_nodes.py:where", f"rollout.agent={CODE}/on_nodes.py:agent"


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path))
    monkeypatch.setattr(spread, "SURVEY_S", 0.05)
    return tmp_path


@pytest.fixture
def roll(monkeypatch):
    """Runs so many scripted rollouts at once through the real pool."""

    def rollouts(code, count, *turns):
        async def all_of_them():
            pool = PoolWithCode(code, None, ROOMY)
            pool.queues = [None]
            tasks = [RolloutTask("Go.", {}, seed, seed, {}) for seed in range(count)]
            try:
                return await asyncio.gather(*(pool.advance(task, 0, None) for task in tasks))
            finally:
                await pool.end()

        monkeypatch.setattr(rollout_pool, "Conversation", lambda *_: policy(*turns))
        return asyncio.run(all_of_them())

    return rollouts


@contextmanager
def spread_code(cluster, *settings):
    with closing(user_code(*settings)) as code:
        code.log = Path(os.environ["NOTES"], "rollout.log")
        with closing(spread.Spread(code, cluster, code.job_for(code.config), Surroundings({}, os.getcwd(), ""))):
            yield code


def nodes_of(code):
    return {place.node.name for place in code.places.living}


def test_rollouts_share_the_nodes_and_long_results_and_prints_come_back(roll, notes):
    with spread_code(FakeCluster("a", "b"), WHERE, "rollout.max_result_chars=4000000") as code:
        trajectories = roll(code, 6, called("where"), called("where"))
        assert sorted(map(results_of, trajectories)) == sorted([node, node] for node in ("a", "b", "driver") * 2)

        async def long_result():
            async with UserProcess(code, 0, code.places.by_node["a"].runner) as process:
                return await process.call("tool", "where", {"size": 4000000})

        assert asyncio.run(long_result()) == "a" * 4000000
    assert (notes / "rollout.log").read_text().count("tool on b") == 4
    wait_for(lambda: have_ended(pids(notes, "tool")), "the rollouts' ends")


@pytest.mark.parametrize(("kind", "setting"), [("tool", WHERE), ("agent", AGENT)], ids=["tool", "agent"])
def test_a_frozen_node_costs_only_its_unfinished_rollouts_and_is_used_when_it_is_back(
    roll, notes, monkeypatch, kind, setting
):
    """Its calls pass their time limit before the node is given up, and that must not count."""
    cluster, turns = FakeCluster("a"), [called("where")] if kind == "tool" else ["x", "y"]
    monkeypatch.setattr("stages.rollout.processes.GRACE_S", 0)
    (notes / "hold").write_text("a")

    def freeze_with_two_rollouts():
        if len(pids(notes, f"held-{kind}")) == 2 and (notes / "hold").exists():
            cluster.frozen.add("a")

    cluster.at_each_call = freeze_with_two_rollouts
    with spread_code(cluster, setting, "rollout.timeout_s=4", "rollout.outage_wait_s=0") as code:
        assert [(one.error, one.tool_errors) for one in roll(code, 4, *turns)] == [("", 0)] * 4
        assert (cluster.frozen, noted(notes, kind), len(pids(notes, kind))) == ({"a"}, {"driver"}, 4)
        wait_for(lambda: have_ended(pids(notes, f"held-{kind}")), "the lost rollouts' ends")

        (notes / "hold").unlink()
        cluster.frozen.clear()
        cluster.names.append("b")
        wait_for(lambda: nodes_of(code) == {"driver", "a", "b"}, "the nodes")
        assert not any(one.error for one in roll(code, 3, *turns))
        assert noted(notes, kind) == {"driver", "a", "b"}


def test_a_tool_that_hangs_or_crashes_on_a_sound_node_is_the_policys_error(roll, notes, monkeypatch):
    settings = f"rollout.tools={CODE}/tools.py:misbehave", "rollout.timeout_s=0.2", "rollout.nodes=has_a"
    monkeypatch.setattr("stages.rollout.processes.GRACE_S", 1)
    with spread_code(FakeCluster("a", "b"), *settings) as code:
        turns = called("misbehave", how="crash"), called("misbehave", how="deaf", file=str(notes / "child"))
        (trajectory,) = roll(code, 1, *turns)
        assert ["crashed" in results_of(trajectory)[0], "was killed" in results_of(trajectory)[1]] == [True, True]
        assert nodes_of(code) == {"a"}
        wait_for(lambda: have_ended([int((notes / "child").read_text())]), "the end of what the tool started")


def test_the_endpoints_refusal_through_a_tunnel_is_no_outage(roll, notes):
    settings = f"rollout.agent={CODE}/on_nodes.py:refused_agent", "rollout.outage_wait_s=0"
    with spread_code(FakeCluster("a", own_cores=0), *settings) as code:
        assert "401" in roll(code, 1)[0].error
    assert noted(notes, "agent") == {"a"}


def test_a_node_that_cannot_run_the_code_stops_the_run_before_any_rollout(roll, notes):
    cluster = FakeCluster("a", "b")
    cluster.variables["b"] = {"BROKEN": "1"}
    with spread_code(cluster, AGENT) as code, pytest.raises(Refusal, match=r"node b cannot.*lacks a library"):
        roll(code, 2, "x", "y")
    cluster = FakeCluster("a")
    cluster.failing.add("a")
    with spread_code(cluster, AGENT) as code, pytest.raises(Refusal, match=r"node a cannot.*worker is gone"):
        roll(code, 2, "x", "y")
    assert not noted(notes, "agent")


def test_with_no_node_left_the_run_waits_and_then_stops(roll):
    cluster = FakeCluster("a", own_cores=0)
    with spread_code(cluster, AGENT, "rollout.outage_wait_s=0.1") as code:
        wait_for(lambda: nodes_of(code) == {"a"}, "the node")
        cluster.names.clear()
        wait_for(lambda: not nodes_of(code), "its loss")
        with pytest.raises(StayedAway, match="No node"):
            roll(code, 1, "x", "y")


def test_seats_wait_for_running_rollouts_and_never_for_paused_ones():
    async def has_ended(work):
        for _ in range(5):
            await asyncio.sleep(0.01)
        return work.done()

    async def scene():
        load, node = Load(), Node("", "", 1, None)
        places, of_another_task = (Places(Place(node, None, Room(size, size, "memory")), load) for size in (2, 1))
        queue = asyncio.Lock()
        first, second, third, other = *(Seat(places, queue) for _ in range(3)), Seat(of_another_task, asyncio.Lock())
        await first.take()
        await second.take()
        waiting = asyncio.create_task(third.take())
        assert not await has_ended(waiting)
        first.pause()
        await waiting  # although the paused one fills the node's memory
        resuming, large = asyncio.create_task(first.resume()), asyncio.create_task(other.take())
        assert not await has_ended(resuming)
        second.leave()
        await resuming
        first.leave()
        assert not await has_ended(large)
        third.leave()
        await large

    asyncio.run(asyncio.wait_for(scene(), 60))


@pytest.mark.slow
def test_partial_rollouts_and_evaluation_survive_a_loss_with_room_for_one_on_each_node(caller, notes, monkeypatch):
    cluster, stack = FakeCluster("a"), ExitStack()
    monkeypatch.setattr("stages.rollout.processes.room_for", lambda *_: Room(1, 2, "memory"))

    class Workers(InProcessWorkerGroups):
        def __init__(self, prepared):
            super().__init__(prepared)
            stack.enter_context(spread_over(cluster, prepared))

    def lose_the_node(schedule, step):
        paused = schedule.loop.resources.turns.paused
        if step.id == "generation" and paused and noted(notes, "agent") == {"a", "driver"} and not cluster.failing:
            seats = paused[0].of_task[""]._seats.values()
            cluster.failing |= {seat._place.node.name for seat in seats} & {"a"}

    settings = [*small_run(caller), AGENT, "models.reward.path=null", "sampling.tokens_per_round=3"]
    settings += ["runtime.eval_episode_interval=1", "data.eval_limit=2"]
    with stack:
        directory = run(notes / "run", *settings, workers_class=Workers, before_step=lose_the_node)
    assert cluster.failing == {"a"}
    assert [row["rollout_failures"] for row in directory.metrics.read()] == [0, 0]
    assert f"agent on a from {directory.path}/code/" in (directory.path / "logs/rollout.log").read_text()


def test_another_node_runs_sandboxes_and_one_with_no_engine_stops_the_run(roll):
    cluster = FakeCluster("a", own_cores=0)
    with spread_code(cluster, "rollout.tools=[shell]") as code:
        assert "42" in results_of(roll(code, 1, called("shell", command="echo $((6 * 7))"))[0])[0]
        cluster.variables["b"] = {"PATH": "/nowhere"}
        cluster.names.append("b")
        wait_for(lambda: code.places.failure or "b" in nodes_of(code), "the new node's check")
        with pytest.raises(Refusal, match=r"(?s)node b cannot.*bubblewrap"):
            roll(code, 1)
