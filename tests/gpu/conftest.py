import os
import time
from contextlib import closing
from unittest import mock

import pytest

from gpu_check.machine import find_machine
from gpu_check.runner import CheckRunner
from tests.pretend_gpu.machine import PretendMachine


@pytest.fixture(scope="module")
def pretend(tmp_path_factory):
    """Every process that the module's tests start has two pretend GPUs."""
    machine = PretendMachine(str(tmp_path_factory.mktemp("pretend") / "faults"), gpus=2)
    with mock.patch.dict(os.environ, machine.environment(), clear=True):
        yield machine


@pytest.fixture(scope="module")
def runner(pretend):
    with closing(CheckRunner(find_machine(), deadline=time.monotonic() + 3600)) as runner:
        yield runner


@pytest.fixture
def new_faults(pretend):
    """The faults that the pretend GPU has seen since this test began."""
    earlier = len(pretend.faults())
    return lambda: pretend.faults()[earlier:]
