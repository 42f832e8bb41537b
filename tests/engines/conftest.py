import os
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def alone():
    """This process as a team of one. Its variables must not reach the processes of other tests."""
    import torch

    from stages.engines.team import join_team, open_store

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ):
        join_team("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)
        yield
    torch.set_num_threads(threads)
