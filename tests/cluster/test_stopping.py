"""SIGTERM against a driver that cannot or will not react, with no cluster."""

import os
import signal
import sys

import pytest

from flows.process.errors import Stopped
from flows.process.signals import stopped_by
from tests.support.processes import Command, wait_for

PROGRAM = """
import multiprocessing, signal, sqlite3, time
from flows.process.signals import stopped_by

with stopped_by(signal.SIGTERM) as watchdog:
    watchdog.advise("Go on so.")
    print("ready", flush=True)
    {}
"""
ENDLESS_QUERY = "with recursive n(i) as (values(1) union all select i from n) select count(*) from n"
IN_C_CODE = f"sqlite3.connect('').execute('{ENDLESS_QUERY}')"
WITH_THE_LOCK_HELD = "import itertools; sum(itertools.repeat(0))"


@pytest.mark.long
@pytest.mark.parametrize(("work", "status"), [(IN_C_CODE, 1), (WITH_THE_LOCK_HELD, -signal.SIGKILL)])
def test_sigterm_ends_a_driver_in_30_s_although_no_handler_runs(tmp_path, work, status):
    with Command([sys.executable, "-c", PROGRAM.format(work)], tmp_path / "log") as driver:
        driver.until_it_says("ready")
        assert driver.process.exit_status(wait_s=1) is None
        os.kill(driver.process.pid, signal.SIGTERM)
        assert driver.process.exit_status(wait_s=30) == status
        assert "Stopped by SIGTERM, without waiting for the clean-up. Go on so." in driver.output


@pytest.mark.long
def test_sigterm_for_a_forked_child_is_not_one_for_the_run(tmp_path):
    work = "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=[99]); child.start(); "
    work += "time.sleep(1); child.terminate(); child.join(); time.sleep(30)"
    with Command([sys.executable, "-c", PROGRAM.format(work)], tmp_path / "log") as driver:
        assert (driver.status(), driver.output) == (0, "ready\n")


def test_a_driver_that_a_library_ends_still_says_how_to_go_on(tmp_path):
    with Command([sys.executable, "-c", PROGRAM.format("import os; os._exit(1)")], tmp_path / "log") as driver:
        assert driver.status() == 1
        wait_for(lambda: "Go on so." in driver.output, "the advice", 30)


def test_a_programs_own_handler_is_called_and_put_back():
    calls = []
    before = signal.signal(signal.SIGTERM, own := lambda *_: calls.append("own"))
    try:
        with pytest.raises(Stopped, match="SIGTERM"), stopped_by(signal.SIGTERM):
            signal.raise_signal(signal.SIGTERM)
        assert (calls, signal.getsignal(signal.SIGTERM)) == (["own"], own)
    finally:
        signal.signal(signal.SIGTERM, before)
