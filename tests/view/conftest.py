import shutil

import pytest

from flows.view import reading
from tests.support.in_process import fork, run
from tests.support.processes import ROOT
from tests.view.support import HTML, SECRET, graded, saved


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    """A busy machine must not cut a page short."""
    monkeypatch.setattr(reading, "READING_S", 600)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder of finished runs, which no test changes."""
    home = tmp_path_factory.mktemp("viewed")
    folder = home / "runs"
    run(folder / "graded", *graded(home))
    faster = ["runtime.num_episode=5", "models.ppo_policy.optimizer.lr=0.002", f"network.env.MY_API_KEY={SECRET}"]
    forked = fork(folder / "graded", folder / "sweep" / "<b>fork", 4, *faster)
    finding = {"episode": 3, "sign": "repetition", "severity": "notice", "onset": 2, "message": f"It repeats {HTML}"}
    forked.health.path.write_text("")
    forked.health.append(finding | {"sample": {"prompt": HTML, "response": HTML}})
    messages = [{"role": "user", "content": "Write a page."}, {"role": "assistant", "content": HTML}]
    data = saved(home / "html.jsonl", [{"messages": messages}] * 8)
    settings = ["workflow=sft", "runtime.num_episode=1", "runtime.offload=never", "runtime.eval_data_path=null"]
    run(folder / "html", *settings, f"runtime.data_path={data}", "data.max_tokens=256")
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-format-1", folder / "old")
    return folder
