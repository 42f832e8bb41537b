import pytest
import torch  # noqa: F401 (this process reads OMP_NUM_THREADS before the fixture below removes it)

from tests.rollout.support import save_caller


@pytest.fixture(scope="package", autouse=True)
def threads_as_users_have_them():
    """With one thread, OpenMP starts no pool, and so a fork cannot break it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")
        yield


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))
