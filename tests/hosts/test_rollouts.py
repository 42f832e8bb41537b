import re
import shutil

import pytest

from flows.store.directory import RunDirectory
from tests.rollout.support import CODE, save_caller, small_run

pytestmark = pytest.mark.long


def test_agents_on_three_hosts_reach_the_drivers_loopback_with_code_that_one_cannot_see(train, unshared, tmp_path):
    code = shutil.copy(CODE / "on_nodes.py", unshared)
    settings = [*small_run(save_caller(tmp_path / "model")), f"rollout.agent={code}:agent", "models.reward.path=null"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOTES", str(tmp_path))
        train(tmp_path / "run", "+experiment=tiny", *settings)
    assert len(set(re.findall(r"net:\[\d+\]", (tmp_path / "run/logs/rollout.log").read_text()))) == 3
    for row in RunDirectory(tmp_path / "run").metrics.read():
        assert (row["rollout_failures"], row["turns"], row["logprob_gap"] < 1e-3) == (0, 2, True)
