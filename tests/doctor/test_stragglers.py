import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.analysis.stragglers import Stragglers
from flows.analysis.times import of_the_others
from flows.report.terminal import StragglerWarnings
from tests.doctor import simulated


def judged(steps, **plan):
    stragglers = Stragglers(simulated.plan(**plan))
    stragglers.add_run(steps)
    return stragglers


def named(steps, **plan):
    return [(diagnosis.kind, diagnosis.rank) for diagnosis in judged(steps, **plan).diagnoses()]


def steady(computing, work=(1, 1, 1), episodes=5, counters=lambda episode: None):
    computing = np.array(computing, float)
    figures = computing, computing.max() - computing, np.full(len(work), 0.01), np.array(work, float)
    return [simulated.step(episode, *figures, 1, counters(episode)) for episode in range(1, episodes + 1)]


@pytest.mark.parametrize("drag", [0, 0.5])
def test_among_512_ranks_the_bad_link_is_named_and_not_its_waiting_peers(drag):
    culprits = np.random.default_rng(0).integers(512, size=100).tolist()
    diagnoses = [named(simulated.run(seed, bad_link=rank, drag=drag)) for seed, rank in enumerate(culprits)]
    assert sum(found == [("slow_link", rank)] for found, rank in zip(diagnoses, culprits, strict=True)) >= 99


def test_where_a_whole_group_transmits_as_long_only_its_host_is_named():
    (diagnosis,) = judged(simulated.run(0, episodes=10, bad_link=83, drag=1)).diagnoses()
    assert (diagnosis.kind, diagnosis.hosts, diagnosis.rank) == ("slow_link", ("host10",), None)


def test_512_healthy_ranks_get_no_diagnosis():
    assert [named(simulated.run(seed, episodes=12)) for seed in range(30)] == [[]] * 30


def test_a_slow_device_is_named_and_not_its_group():
    assert [named(simulated.run(seed, slow=37 * seed)) for seed in range(10)] == [
        [("slow_device", 37 * seed)] for seed in range(10)
    ]


def test_uneven_data_is_no_fault_and_hides_no_slow_device():
    (diagnosis,) = judged(simulated.run(0, uneven=0.3)).diagnoses()
    assert (diagnosis.kind, diagnosis.fault) == ("uneven_data", False)
    assert named(simulated.run(0, uneven=0.15, slow=99, slower=2))[0] == ("slow_device", 99)


def test_a_fault_that_begins_late_is_warned_of_once(warned):
    steps, observer = simulated.run(0, ranks=16, episodes=60, slow=5, since=41), StragglerWarnings(simulated.plan())
    for step in steps:
        observer.episode_finished({}, [step])
        assert not warned() or step["episode"] > 41
    assert warned().count("Fault: slow device. Rank 5 of policy (slot 5 of pool, on host0)") == 1
    assert "to 60." in judged(steps).diagnoses()[0].finding


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (steady([1, 1, 2]), [("slow_device", 2)]),
        (steady([1, 2], work=[1, 1]), [("slow_device", 1)]),
        (steady([1, 1, 2], work=[1, 1, 2]), [("uneven_data", None)]),
        (steady([1, 1, 1], work=[1, 1, 0.1]), []),  # slow for its work, but nobody waits
        (steady([1, 0, 0], work=[1, 0, 0]), []),  # there was one chunk
        (steady([0.01, 0.01, 0.1]), []),  # too little to matter
        (steady([1, 1, 1.5]), []),  # shared cores do that
        (steady([1, 1, 9], episodes=2), []),
        (steady([1, 1, 60], episodes=2) + steady([1, 1, 1], episodes=8)[2:], []),
        ([{**step, "profiled": True} for step in steady([1, 1, 9])], []),
    ],
)
def test_a_diagnosis_needs_size_cost_and_persistence(steps, expected):
    assert named(steps, device="cpu") == expected


def test_sglangs_overlapping_calls_are_not_compared():
    stragglers = judged(steady([1, 1, 9]), engine="sglang")
    assert (stragglers.diagnoses(), stragglers.all_clear()[:12]) == ([], "No diagnosis")


def test_the_counters_name_the_host_but_not_for_one_burst():
    def ring(episode):  # 0 sends to 1, and 1 to 2
        sent = {"tcp_sent": 10_000}
        return {
            0: {**sent, "tcp_resent": 300},
            1: {**sent, "tcp_resent": 250, "tcp_gaps": 900},
            2: {**sent, "tcp_gaps": 990},
        }

    (diagnosis,) = judged(steady([1, 1, 1], counters=ring)).diagnoses()
    assert (diagnosis.kind, diagnosis.hosts) == ("slow_link", ("host1",))
    assert "host1 1,250 (2.5% of its packets)" in diagnosis.finding
    assert named(steady([1, 1, 1], counters=lambda episode: ring(episode) if episode == 2 else None)) == []


@given(st.lists(st.integers(0, 20), min_size=2, max_size=9))
def test_each_ranks_yardstick_leaves_itself_out(values):
    expected = [np.median(np.delete(values, index)) for index in range(len(values))]
    assert of_the_others(np.array(values, float)).tolist() == expected
