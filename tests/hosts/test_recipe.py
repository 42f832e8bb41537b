import re

import pytest

from flows.store.directory import RunDirectory
from tests.support.namespaces import Hosts
from tests.support.processes import ROOT

pytestmark = pytest.mark.long


def test_the_docs_commands_for_several_nodes_work_with_rays_default_authentication(tmp_path):
    section = (ROOT / "docs" / "clusters.md").read_text().split("## Several nodes")[1]
    with Hosts(2) as hosts:
        commands = re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1]
        commands = commands.replace("HEAD", hosts.addresses[0]).replace("/shared", str(tmp_path))
        parts = dict(re.findall(r"# On (.*)\n([^#]*)", commands))
        assert list(parts) == ["every node", "the first node", "each other node", "any node"]
        # These hosts share a process list, in which a driver always takes the head's raylet for its own.
        for host, where in ((0, "the first node"), (1, "each other node"), (0, "any node")):
            output = hosts.shell(host, parts["every node"] + parts[where], tmp_path / f"{where}.log")
        assert all(address in output for address in hosts.addresses), "the doctor lists both nodes"

        stranger = f"python -m flows.ppo +experiment=tiny cluster.address={hosts.address} || echo status $?"
        refusal = hosts.shell(1, stranger, tmp_path / "stranger.log")
        assert all(words in refusal for words in ("cannot be joined", "token", "status 2")), refusal
    assert len(RunDirectory(tmp_path / "runs" / "first").metrics.read()) == 3
    assert (tmp_path / "ray-token").stat().st_mode & 0o077 == 0
