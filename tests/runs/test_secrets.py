"""Whole runs with secrets in their settings, attributes and exceptions. tests/cluster/test_ui.py adds Prefect."""

import asyncio
import json
import sys
import traceback
from contextlib import closing

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.cluster.worker_groups import worker_variables
from flows.launch.exporting import export_run
from flows.launch.resuming import forked_config, resumed_config
from flows.process.errors import RunFailed
from flows.store.directory import RunDirectory
from flows.store.samples import read_samples
from stages.models.scoring import read_scoring_note
from tests.chat.support import chat_for
from tests.rollout.support import CODE, TEMPLATE, called, rolled_out, save_caller, scripted, small_run, user_code
from tests.runs.test_outages import SMALL
from tests.support.in_process import resume, run
from tests.support.processes import rota
from tests.support.secrets import MARK, PLANTED, files_with_a_secret

ARGS = "models.reward.call.args"


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    for name, value in PLANTED.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def lenient(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "rw.py").write_text("def score(prompt, response, row, access, scale=1): return len(response)")
    return [*SMALL, "runtime.num_episode=1", f"models.reward.function={tmp_path}/mine/rw.py:score"]


@pytest.mark.slow
def test_no_secret_of_an_environment_or_a_reward_is_stored_or_trained_on(tmp_path, warned, capfd):
    settings = [
        *small_run(save_caller(tmp_path / "caller")),
        *("runtime.num_episode=1", "models.reward.path=null", "models.reward.num_cpu=1", "data.max_prompt_tokens=512"),
        *(f"rollout.environment={CODE}/careless.py:Shop", f"models.reward.function={CODE}/careless.py:reward"),
        "+rollout.environment_args={access:${oc.env:SHOP},hosts:['https://${oc.env:FORGE}.example']}",
        f"+{ARGS}.expected=${{oc.env:SHOP}}",
    ]
    directory = run(tmp_path / "run", *settings)
    assert directory.metrics.read()[0]["reward_mean"] == 1, "the reward sees the attribute as it was"
    samples = json.dumps(read_samples(directory.path, "train", 1))
    assert all(words in samples for words in ("?k=<redacted>", "https://<redacted>.example", '"used": "<redacted>"'))
    assert "connecting with <redacted>" in (directory.path / "logs" / "rollout.log").read_text()
    assert files_with_a_secret(directory.path) == []
    printed = "".join(capfd.readouterr())
    assert "scoring with" in printed
    assert MARK not in printed + warned()


def test_what_an_agent_tells_the_policy_is_scrubbed_before_it_becomes_tokens():
    chat = chat_for(TEMPLATE)
    with closing(user_code(f"rollout.agent={CODE}/careless.py:telling", "+network.env.A=${oc.env:SHOP}")) as code:
        trajectory = asyncio.run(rolled_out(code, scripted(chat, ["Done.</s>"])))
    assert "The tool failed: <redacted>" in chat.tokenizer.decode(trajectory.sequences[0].prompt_ids)


@pytest.mark.slow
def test_what_an_mcp_server_logs_is_scrubbed(tmp_path, capfd):
    (tmp_path / "server.py").write_text(
        "import os, runpy, sys\nprint('starting with', os.environ['KEY'], file=sys.stderr)\n"
        f"runpy.run_path('{CODE}/mcp_server.py', run_name='__main__')"
    )
    server = f"{{command:{sys.executable},args:[{tmp_path}/server.py],env:{{KEY:${{oc.env:FORGE}}}}}}"
    with closing(user_code(f"+rollout.mcp_servers.one={server}")) as code:
        asyncio.run(rolled_out(code, scripted(chat_for(TEMPLATE), [f"{called('add', a=1, b=2)}</s>", "Done.</s>"])))
    assert "starting with <redacted>" in capfd.readouterr().err


def test_an_error_of_any_kind_leaves_the_run_without_its_secret(tmp_path, lenient):
    def fail(schedule, step):
        raise KeyError(PLANTED["SHOP"])

    with pytest.raises(RunFailed, match=r"KeyError: .<redacted>") as failure:
        run(tmp_path / "run", *lenient, f"+{ARGS}.access=${{oc.env:SHOP}}", before_step=fail)
    assert MARK not in "".join(traceback.format_exception(failure.value))


@pytest.mark.slow
def test_a_resume_and_a_fork_read_the_variable_again_and_an_export_does_without(tmp_path, lenient, monkeypatch):
    folder = tmp_path / "run"
    run(
        folder, *lenient, f"+{ARGS}.access=${{oc.env:SHOP}}", "runtime.num_episode=2", "runtime.save_episode_interval=1"
    )
    monkeypatch.setenv("SHOP", f"{MARK}-rotated")
    directory = resume(folder, "runtime.num_episode=3", f"+{ARGS}.scale=2", "runtime.keep_checkpoints=3")
    assert len(directory.metrics.read()) == 3
    before_the_change = forked_config(str(folder), str(tmp_path / "fork"), 1)
    assert before_the_change.models["reward"].call.args == {"access": f"{MARK}-rotated"}
    assert files_with_a_secret(folder) == []
    monkeypatch.delenv("SHOP")
    with pytest.raises(Refusal, match=f"{ARGS}.access takes its value from the variable SHOP, which is not set"):
        resumed_config(str(folder))
    assert export_run(str(folder), str(tmp_path / "model")) == 3


@pytest.mark.slow
def test_a_run_that_stored_a_secret_in_clear_goes_on_without_it(tmp_path, lenient):
    """Earlier releases stored a variable's value as if it had been typed."""
    folder = tmp_path / "run"
    run(folder, *lenient, f"+{ARGS}.access={PLANTED['FORGE']}")
    assert files_with_a_secret(folder)
    directory = run(folder, *lenient, f"+{ARGS}.access=${{oc.env:FORGE}}", "runtime.num_episode=2")
    assert (len(directory.metrics.read()), directory.metadata().changes) == (2, [])
    assert files_with_a_secret(folder) == []


@pytest.mark.slow
def test_a_command_that_starts_no_run_shows_no_secret_either(tmp_path):
    (tmp_path / "rw.py").write_text("import os\nraise ValueError(os.environ['FORGE'])")
    settings = [f"models.reward.function={tmp_path}/rw.py:score", f"+{ARGS}.access=${{oc.env:FORGE}}"]
    with rota("plan", "+experiment=tiny", *settings, log=tmp_path / "log") as command:
        assert command.status() == 2
    assert "ValueError: <redacted>" in command.output


def test_the_key_that_earlier_releases_stored_for_each_judge_counts_as_not_named(tmp_path):
    judge = ["models.reward.url=http://judge.example", "models.reward.judge={rubric:Kind,api_key_env:OPENAI_API_KEY}"]
    directory = RunDirectory(tmp_path)
    directory.record_settings(load_config(judge))
    assert resumed_config(str(tmp_path)).models["reward"].judge.api_key_env == "OPENAI_API_KEY"
    directory.record_metadata(settings_version=None)
    assert resumed_config(str(tmp_path)).models["reward"].judge.api_key_env is None


def test_a_worker_gets_the_hubs_variables_and_only_its_own_models_keys(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HOME": "cache", "HF_HUB_ETAG_TIMEOUT": "5", "OPENAI_API_KEY": "for-other-work"}.items():
        monkeypatch.setenv(name, value)
    judge = ["models.reward.url=http://judge.example", "models.reward.judge={rubric:Kind,api_key_env:FORGE}"]
    config = load_config([*judge, "+models.reward.call.headers_from_env.X-Shop=SHOP"])
    of_the_policy, of_the_reward = (worker_variables(config, [name]) for name in ("policy", "reward"))
    assert (of_the_policy["HF_HOME"], of_the_policy["HF_HUB_ETAG_TIMEOUT"]) == (str(tmp_path / "cache"), "5")
    assert {name: of_the_reward[name] for name in of_the_reward.keys() - of_the_policy.keys()} == PLANTED


def test_an_exported_reward_model_has_no_secret_of_its_template(tmp_path):
    (tmp_path / "chat.jinja").write_text(
        "{{ shop }}{% for one in messages %}{{ one.content }}{{ eos_token }}{% endfor %}"
    )
    template = [f"data.chat_template={tmp_path}/chat.jinja", "data.as_chat=true"]
    settings = ["workflow=reward_model", "runtime.num_episode=1", "runtime.eval_data_path=null", *template]
    run(tmp_path / "run", *settings, "+data.template_args.shop=${oc.env:FORGE}")
    assert files_with_a_secret(tmp_path / "run") == []
    with pytest.raises(Refusal, match=r"scoring\.json' has <redacted>"):
        read_scoring_note(tmp_path / "run" / "export")
