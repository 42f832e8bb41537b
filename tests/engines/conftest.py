import os
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def alone():
    """This process as a worker group of one. Its variables must not reach the processes of other tests."""
    import torch

    from stages.distributed.process_group import join_process_group, open_store

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ):
        join_process_group("127.0.0.1", open_store("127.0.0.1"), 0, 1, "cpu", 60)
        yield
    torch.set_num_threads(threads)
