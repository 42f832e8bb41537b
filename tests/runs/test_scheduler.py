"""The scheduler, the sync policy and the prompt stream, each alone."""

from threading import Barrier, Event

import pytest

from flows.plan.steps import DriverStep
from flows.process.errors import Halted, RunFailed, WorkerLost
from flows.process.threads import in_thread
from flows.runtime.scheduler import Scheduler
from stages.data.streams import PromptStream
from stages.engines.sync_policy import SyncPolicy


def step(name, after="", streams=""):
    return DriverStep(id=name, stage=name, after=tuple(after), streams=tuple(streams))


def scheduled(steps, work, halt=None):
    scheduler = Scheduler(lambda title, task, after: in_thread(title, task), halt or Event())
    scheduler.in_task("all", lambda: scheduler.run(steps, lambda one: work(one.id), lambda one: one.id))


def test_steps_with_no_edge_between_them_run_at_once_and_so_does_a_stream():
    together, ended = Barrier(3, timeout=60), []

    def work(name):
        if name in "bcd":
            together.wait()
        ended.append(name)

    scheduled([step("a"), step("b", "a"), step("c", "a"), step("d", "b", streams="b"), step("e", "bcd")], work)
    assert (ended[0], sorted(ended[1:4]), ended[4:]) == ("a", ["b", "c", "d"], ["e"])


def test_a_fault_halts_the_other_steps_and_is_the_error_that_is_raised():
    halt, together, begun = Event(), Barrier(2, timeout=60), []

    def work(name):
        begun.append(name)
        together.wait()
        if name == "a":
            raise RunFailed("the cause")
        assert halt.wait(60)
        raise Halted

    with pytest.raises(RunFailed, match="the cause"):
        scheduled([step("a"), step("b"), step("c", "a")], work, halt)
    assert sorted(begun) == ["a", "b"]


def test_lost_workers_halt_nothing_and_are_raised_as_one():
    halt, together = Event(), Barrier(2, timeout=60)

    def work(name):
        together.wait()
        raise WorkerLost("gone", [name])

    with pytest.raises(WorkerLost) as raised:
        scheduled([step("a"), step("b")], work, halt)
    assert (raised.value.worker_groups, halt.is_set()) == ({"a", "b"}, False)


def test_a_lagging_generator_may_train_on_its_last_sync_but_is_evaluated_with_the_newest():
    generator, reference = SyncPolicy(2, generates=True), SyncPolicy(2)
    assert [generator.to_read("train", episode)[0] for episode in range(1, 6)] == [0, 0, 2, 2, 4]
    assert (list(generator.to_read("eval", 3)), list(reference.to_read("eval", 3))) == ([3], [2, 3])
    assert list(SyncPolicy().to_read("train", 5)) == [4]
    assert list(SyncPolicy(receives=False).to_read("train", 5)) == [0]


def test_the_stream_gives_each_row_once_a_pass_however_it_is_cut():
    stream = PromptStream(range(10), seed=3, shuffle=True)
    rows = stream.rows(range(30)).tolist()
    assert [sorted(rows[start : start + 10]) for start in (0, 10, 20)] == [list(range(10))] * 3
    assert rows[:10] != rows[10:20]
    assert [row for start in range(0, 30, 6) for row in stream.rows(range(start, start + 6))] == rows
