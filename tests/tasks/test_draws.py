"""The order of prompts under shares and a curriculum, with no model."""

import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.schema import Config
from conf.schema.task import TaskConfig
from stages.batch import Batch
from stages.data.mixture import Mixture
from stages.data.streams import DATA_ROW, Draws, PromptStream


class Rows:
    """Of a data set, a draw needs only its size."""

    def __init__(self, size):
        self.size, self.fingerprint = size, f"rows {size}"

    def __len__(self):
        return self.size


def with_curriculum(**more):
    config = Config()
    config.data.curriculum = "pass_rate"
    for name, value in more.items():
        setattr(config.data, name, value)
    return config


def episodes(data, config, count, prompts, scores_of=None):
    """Each episode begins from the JSON of the state before it, as after a resume."""
    state = None
    for episode in range(1, count + 1):
        draws = Draws(data, config, episode, json.loads(json.dumps(state)))
        rows = draws.take(prompts)
        if scores_of:
            scores = np.array([scores_of(row, episode) for row in rows], np.float32)
            groups = np.repeat(np.arange(prompts), scores.shape[1])
            draws.observe(Batch({"group_id": groups, DATA_ROW: rows[groups], "score": scores.ravel()}))
        state = draws.state()
        yield rows.tolist()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 50), min_size=2, max_size=6).filter(any), st.integers(1, 9))
def test_each_task_keeps_to_its_share_also_when_an_episode_is_smaller_than_that(weights, prompts):
    config = Config(tasks={f"t{n}": TaskConfig(share=weight) for n, weight in enumerate(weights)})
    drawn = episodes(Mixture({task: Rows(10) for task in config.tasks}), config, 30, prompts)
    counts = Counter(row // 10 for rows in drawn for row in rows)
    for number, weight in enumerate(weights):
        assert abs(counts[number] - 30 * prompts * weight / sum(weights)) < (2 if weight else 1)


def test_without_shares_the_tasks_come_as_their_sizes():
    config = Config(tasks={"b": TaskConfig(), "a": TaskConfig()})
    drawn = [row for rows in episodes(Mixture({"b": Rows(30), "a": Rows(10)}), config, 5, 8) for row in rows]
    assert sorted(drawn) == list(range(40))


def test_a_curriculum_takes_the_usual_order_while_every_prompt_teaches():
    drawn = [row for rows in episodes(Rows(24), with_curriculum(), 9, 8, lambda *_: [0, 1]) for row in rows]
    assert drawn == PromptStream(Rows(24), 0, True).rows(range(72)).tolist()


def test_in_the_first_pass_a_prompt_that_teaches_is_repeated_twice():
    drawn = episodes(Rows(10**4), with_curriculum(), 50, 16, lambda row, _: [0, int(row % 8 == 0)])
    counts = Counter(row for rows in drawn for row in rows)
    assert {count for row, count in counts.items() if row % 8} == {1}
    assert Counter(count for row, count in counts.items() if not row % 8).most_common(1)[0][0] == 3
    assert max(counts.values()) == 3


def test_resting_prompts_come_back_and_one_that_teaches_again_stays():
    def scores_of(row, episode):
        return [0, 1] if row < 8 or (row == 8 and episode > 20) else [row % 2] * 2

    drawn = list(episodes(Rows(40), with_curriculum(), 200, 8, scores_of))
    late = Counter(row for rows in drawn[100:] for row in rows)
    passes = min(late[row] for row in range(8))  # and some repeats
    assert set(late) == set(range(40))
    assert all(passes // 20 <= late[row] <= passes // 12 + 1 for row in range(9, 40))
    assert late[8] >= passes
    assert all(len(set(rows)) == 8 for rows in drawn)


@pytest.mark.parametrize("scores", [[0, 0], [np.nan, np.nan], [0.2, 0.7]])
def test_where_no_prompt_teaches_all_are_still_drawn_alike(scores):
    counts = Counter(row for rows in episodes(Rows(16), with_curriculum(), 100, 4, lambda *_: scores) for row in rows)
    assert (len(counts), max(counts.values()) - min(counts.values()) <= 6) == (16, True)


def test_scores_that_differ_below_the_pass_score_rest_less_than_ties():
    by_kind = [[0, 1], [0.2, 0.7], [0.2, 0.2]]
    drawn = episodes(Rows(30), with_curriculum(), 300, 4, lambda row, _: by_kind[row % 3])
    counts = Counter(row % 3 for rows in drawn for row in rows)
    assert counts[0] / 3 < counts[1] < counts[0] / 2
    assert counts[2] < counts[1] / 4


def test_fewer_prompts_than_an_episode_takes_are_repeated_evenly():
    assert all(Counter(rows) == {0: 3, 1: 3} for rows in episodes(Rows(2), with_curriculum(), 5, 6, lambda *_: [1, 1]))


def test_the_prompts_of_groups_that_a_fork_leaves_out_are_drawn_first():
    before = Draws(Rows(20), with_curriculum(), 1, None)
    first = before.take(4).tolist()
    before.waiting = first[2:]
    after = Draws(Rows(20), with_curriculum(), 2, before.state())
    after.draw_the_waiting_again()
    assert after.take(3).tolist() == [*first[2:], *before.take(1)]


def test_a_new_task_leaves_the_others_where_they_were():
    def draws(tasks, state):
        config = with_curriculum()
        config.tasks = {task: TaskConfig(share=int(task == "b")) for task in tasks}
        return Draws(Mixture({task: Rows(20) for task in tasks}), config, 1, state)

    before = draws("b", None)
    rows = before.take(20)[:15]
    before.observe(Batch({"group_id": np.arange(30) // 2, DATA_ROW: rows.repeat(2), "score": np.ones(30)}))
    before.waiting = [3]
    after = draws("ab", before.state())
    after.draw_the_waiting_again()
    assert (after.take(9) - 20).tolist() == [3, *before.take(8)]


def test_a_million_prompts_cost_under_100_mb():
    tracemalloc.start()
    try:
        list(episodes(Rows(10**6), with_curriculum(), 3, 512, lambda row, _: [row % 2, 1]))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
