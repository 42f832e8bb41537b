import pytest

from tests.rollout.support import save_caller


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))
