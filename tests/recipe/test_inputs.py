"""What makes a step another one, and what does not."""

import json
import shutil

import pytest

from conf.load import load_config
from flows.recipe.inputs import changed, inputs_of
from tests.support.in_process import tiny


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "rows").mkdir(parents=True)
    (folder / "model").mkdir()
    files = {
        "rows/a.jsonl": '{"prompt": "a"}\n',
        "reward.py": "import helper\ndef score(response): return helper.WEIGHT\n",
        "helper.py": "WEIGHT = 1\n",
        "unrelated.py": "",
        "server.py": "",
        "chat.jinja": "{{ messages }}",
        "model/config.json": "{}",
        "model/model.safetensors": "weights",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def inputs(folder, *overrides):
    paths = {"runtime.data_path": "rows", "models.reward.function": "reward.py:score", "models.policy.path": "model"}
    given = [f"{key}={folder / name}" for key, name in (paths | {"data.chat_template": "chat.jinja"}).items()]
    return inputs_of(tiny(folder / "run", "workflow=grpo", *given, *overrides), [])


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("rows/a.jsonl", ["runtime.data_path"]),
        ("rows/new.jsonl", ["runtime.data_path"]),  # DVC issue 11099: a change inside a folder was skipped
        ("helper.py", ["the file helper.py"]),
        ("chat.jinja", ["data.chat_template"]),
        ("model/model.safetensors", ["models.policy.path"]),
        ("model/tokenizer.json", ["models.policy.path"]),
        ("unrelated.py", []),
        ("model/README.md", []),
    ],
)
def test_an_edit_changes_the_input_that_reads_the_file(project, file, names):
    before = inputs(project)
    with open(project / file, "a") as stream:
        stream.write("# more\n")
    assert changed(before, inputs(project))[:1] == names


def test_the_script_of_an_mcp_server_is_an_input(project):
    server = f"rollout.mcp_servers={{tools:{{command:python,args:[server.py],cwd:{project}}}}}"
    before = inputs(project, server)
    (project / "server.py").write_text("# more")
    assert changed(before, inputs(project, server)) == ["the file server.py"]


def test_a_copy_of_the_project_on_other_slots_has_the_same_inputs(project):
    copy = shutil.copytree(project, project.with_name("copy"), copy_function=shutil.copyfile)
    how = ["runtime.train_micro_batch_size=1", "models.ppo_policy.num_gpu=2", "cluster.address=auto"]
    assert inputs(copy, *how, "health.on_collapse=rollback", "runtime.exp_name=other") == inputs(project)


@pytest.mark.parametrize(
    "override", ["runtime.seed=1", "runtime.num_episode=9", "runtime.export_best=true", "data.prompt_key=question"]
)
def test_a_setting_that_is_given_or_taken_away_is_a_change(project, override):
    """DVC issue 9913: a stage did not run again when a parameter was removed."""
    assert changed(inputs(project, override), inputs(project)) == [override.partition("=")[0]]


def test_a_key_is_neither_stored_nor_an_input(project, monkeypatch):
    found = []
    for key in ("first-key-0123456789", "second-key-0123456789"):
        monkeypatch.setenv("ROTA_TEST_KEY", key)
        found.append(inputs(project, "models.reward.call.args={key:${oc.env:ROTA_TEST_KEY}}"))
    assert found[0] == found[1]
    assert "first-key" not in json.dumps(found)


@pytest.mark.parametrize(
    ("file", "name"),
    [("sums.jsonl", "tasks.sums.data_path"), ("tools.py", "the file tools.py"), ("server.py", "the file server.py")],
)
def test_a_tasks_own_files_are_inputs(project, file, name):
    for new in ("sums.jsonl", "tools.py"):
        (project / new).write_text("")
    server = {"command": "python", "args": ["server.py"], "cwd": str(project)}
    rollout = {"tools": [f"{project}/tools.py:add"], "mcp_servers": {"own": server}}
    task = {"data_path": str(project / "sums.jsonl"), "rollout": rollout}
    config = load_config({"experiment": "tiny", "runtime.output_dir": str(project / "run"), "+tasks.sums": task})
    before = inputs_of(config, [])
    (project / file).write_text("# more")
    assert changed(before, inputs_of(config, [])) == [name]
