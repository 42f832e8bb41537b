"""The commands of the guides run as they stand there, with small offline models."""

import os
import re

import pytest

from flows.store.directory import RunDirectory
from tests.engines.support import save_model
from tests.images.tiny import vlm
from tests.rollout.support import TEMPLATE
from tests.support.processes import BIN, ROOT, Command

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


def follow(guide, model, cluster, tmp_path):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / guide).read_text(), re.S)
    (work := tmp_path / "work").mkdir()
    env = {"MODEL": model, "PATH": f"{BIN}:{os.environ['PATH']}", "RAY_ADDRESS": cluster.address}
    script = "\n".join(f"{block}echo 'block {number} is done'" for number, block in enumerate(blocks))
    with Command(["bash", "-euc", script], tmp_path / "log", env, work) as command:
        for number in range(len(blocks)):
            command.until_it_says(f"block {number} is done")
        assert command.status() == 0, command.output
    return work, command


def test_the_guide_to_an_agent_trains_it(cluster, server, tmp_path):
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    work, _ = follow("first-agent.md", str(model), cluster, tmp_path)
    for row in RunDirectory(work / "parity").metrics.read():
        assert (row["rollout_failures"], row["logprob_gap"] < 1e-3, 0 < row["reward_mean"] < 1) == (0, True, True)


def test_the_guide_to_code_trains_on_programs_and_in_a_terminal(cluster, server, tmp_path):
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    work, command = follow("first-code.md", str(model), cluster, tmp_path)
    assert "[reward.verdict] no code block" in command.output
    assert [row["reward_stopped"] for row in RunDirectory(work / "scale").metrics.read()] == [0, 0]
    rows = RunDirectory(work / "greet").metrics.read()
    assert [(row["rollout_failures"], row["turns"], row["logprob_gap"] < 1e-3) for row in rows] == [(0, 1, True)] * 2


def test_the_guide_to_images_trains_and_asks_the_export(cluster, server, tmp_path):
    work, command = follow("first-images.md", str(vlm("idefics3")), cluster, tmp_path)
    assert [row["logprob_gap"] < 1e-3 for row in RunDirectory(work / "count").metrics.read()] == [True] * 2
    assert len(list((work / "count/images").iterdir())) == 4
    assert "It says:" in command.output


def test_the_walk_through_goes_from_the_plan_to_an_export(cluster, server, tmp_path):
    work, command = follow("walkthrough.md", "random:gpt2", cluster, tmp_path)
    first, second = (RunDirectory(work / name) for name in ("first", "second"))
    assert [row["policy_lr"] for row in first.metrics.read()] == [3e-5] * 4 + [1e-5] * 2
    assert [row["policy_lr"] for row in second.metrics.read()] == [3e-5] * 2 + [1e-4] * 4
    assert [[change.episode for change in run.metadata().changes] for run in (first, second)] == [[5], [3]]
    sft, grpo = (RunDirectory(work / "outputs" / "both" / step) for step in ("sft", "grpo"))
    assert (len(grpo.metrics.read()), grpo.settings()["models"]["policy"]["path"]) == (4, str(sft.export.resolve()))
    assert "http://127.0.0.1:4300" in command.output
    assert "The concert was" in command.output.rpartition("The model of episode 4 is in model")[2]
