"""ChatLearn's own configurations, against what its parser and its placement rule make of them."""

import json
from pathlib import Path

import pytest

from conf.errors import Refusal
from conf.load import load_config
from tests.support.planning import planned, printed

FOLDER = Path(__file__).parents[3] / "shared" / "chatlearn"
if not FOLDER.is_dir():
    pytest.skip("ChatLearn's files are not beside this checkout", allow_module_level=True)
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
WORKFLOWS = {
    "dpo": "dpo",
    "online_dpo": "online_dpo",
    "online_dpo_vllm": "online_dpo",
    "grpo_math_vllm": "grpo",
    "exp": "unknown",
}


@pytest.mark.parametrize("entry", EXPECTED["files"])
def test_the_plan_has_the_gpus_that_chatlearn_would_take(entry, monkeypatch, capsys):
    for name, value in EXPECTED["env"].items():
        monkeypatch.setenv(name, value)
    expected, name = EXPECTED["files"][entry], Path(entry).stem
    option = f"chatlearn={FOLDER / 'v1.0.2' / entry}"
    config, plan = load_config([option]), planned(option)

    assert {name: len(model["slots"]) for name, model in plan["models"].items()} == expected["num_gpu"]
    assert plan["total_gpus"] == expected["total_gpus"]
    assert config.runtime.colocation == expected["colocation"]
    assert config.runtime.sample_per_episode == expected["sample_per_episode"]
    assert config.runtime.num_episode == expected["num_episode"]
    assert plan["workflow"] == WORKFLOWS.get(name, "ppo" if "rlhf" in name else "evaluate")
    assert ("Unknown" in capsys.readouterr().err) == (name == "exp")  # which has keys made up to be unknown


@pytest.mark.parametrize("file", sorted(FOLDER.rglob("*.yaml")), ids=lambda file: str(file.relative_to(FOLDER)))
def test_the_command_plans_each_entry_file_for_a_cluster_and_names_any_other_file(file, monkeypatch):
    for name, value in EXPECTED["env"].items():
        monkeypatch.setenv(name, value)
    if str(file.relative_to(FOLDER / "v1.0.2")) in EXPECTED["files"]:
        assert " GPUs: " in printed(f"chatlearn={file}", "cluster=4x8").splitlines()[0].replace("GPU:", "GPUs:")
    else:
        with pytest.raises(Refusal, match="not a ChatLearn entry file"):
            printed(f"chatlearn={file}")
