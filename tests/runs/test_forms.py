"""What the UI's forms make of their fields, and what its artifacts say. tests/cluster/test_ui.py has a real Prefect."""

import json
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import pytest
from starlette.responses import HTMLResponse, JSONResponse
from starlette.testclient import TestClient

from conf.errors import Refusal
from conf.schema import ModelConfig
from flows.health.findings import Finding
from flows.ui import deployed
from flows.ui.folders import VARIABLE, RunsFolder, safe_name
from flows.ui.following import SCRIPT, FollowingPages
from flows.ui.form import overrides_from
from flows.ui.markup import as_findings, way_to_the_viewer
from flows.ui.tasks import Tasks
from stages.model_files.folders import model_folder
from tests.support import in_process

BLANKS = [None, "", " ", " \n\t"]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The runs folder, which is not the server's own."""
    for name in ("runs", "server"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "server")
    monkeypatch.setenv(VARIABLE, str(tmp_path / "runs"))
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__ID", str(uuid4()))
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__NAME", "First try")
    return tmp_path / "runs"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return in_process.run(tmp_path_factory.mktemp("runs") / "parent", "workflow=grpo", "runtime.num_episode=2").path


@pytest.fixture
def beside_finished(runs, finished, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(finished.parent))
    return finished.parent


def submitted(form, **fields):
    """Returns the settings that the flow would run, after Prefect's own check of its parameters."""
    with ExitStack() as stack, patch.object(deployed, "_run", lambda settings: settings(stack)):
        return form.fn(**form.validate_parameters(fields))


@pytest.mark.parametrize("blank", BLANKS)
def test_a_blank_field_of_the_run_form_is_one_that_was_left_out(runs, blank):
    texts = dict.fromkeys(["model", "data_path", "output_dir", "runs_folder", "reward", "held_out_data"], blank)
    others = dict.fromkeys(["episodes", "samples_per_episode", "seed", "workflow", "on_collapse"])
    plain = submitted(deployed.train)
    for overrides in (None, [blank]):
        config = submitted(deployed.train, **texts, **others, overrides=overrides)
        assert config == plain
    assert config.runtime.output_dir == str(runs / "First-try")


@pytest.mark.parametrize("blank", BLANKS)
def test_a_required_field_that_is_blank_is_named(runs, blank):
    for form, field, others in [
        (deployed.resume, "run_dir", {}),
        (deployed.fork, "run_dir", {"new_dir": "child"}),
        (deployed.fork, "new_dir", {"run_dir": "parent"}),
    ]:
        with pytest.raises(Refusal, match=f"^The field {field} is empty"):
            submitted(form, **{field: blank}, **others)


@pytest.mark.parametrize(
    ("box", "overrides"),
    [
        ("runtime.seed=1\nruntime.num_episode=2", ["runtime.seed=1", "runtime.num_episode=2"]),
        (" runtime.seed=1 \r\n\r\n ~models.value\n", ["runtime.seed=1", "~models.value"]),
        ("runtime.seed=1 workflow=grpo +models.a.path=b", ["runtime.seed=1", "workflow=grpo", "+models.a.path=b"]),
        ("a.b='one\nruntime.seed=1'\nc.d=2", ["a.b='one\nruntime.seed=1'", "c.d=2"]),
        ("a.b=[one,\n  'two\nlines']\nc.d=2", ["a.b=[one, 'two\nlines']", "c.d=2"]),
        ("a.b=Is x=1 or y.z=2?", ["a.b=Is x=1 or y.z=2?"]),
        ("a.b='tis\nc.d=2", ["a.b='tis", "c.d=2"]),
    ],
)
def test_a_box_holds_any_number_of_overrides(box, overrides):
    assert overrides_from({}, [box]) == overrides


def test_a_field_that_overrides_contradict_is_refused(runs):
    assert submitted(deployed.train, episodes=7, overrides=["runtime.num_episode=7"]).runtime.num_episode == 7
    with pytest.raises(Refusal, match=r"runtime\.num_episode has one value in its own field"):
        submitted(deployed.train, episodes=7, overrides=["runtime.num_episode=8"])


@pytest.mark.parametrize(
    ("typed", "kind"),
    [
        (" math ", "function"),
        ("my.rewards:score", "function"),
        ("https://rewards.example/score?v=1", "url"),
        ("random:reward", "path"),
        ("team/reward-model", "path"),
    ],
)
def test_the_forms_reward_replaces_the_experiments(runs, typed, kind):
    for experiment in ("tiny", "gsm8k"):
        reward = submitted(deployed.train, experiment=experiment, reward=typed).models["reward"]
        assert getattr(reward, kind) == (reward.url or reward.function or reward.path) == typed.strip()


def test_a_rewards_file_without_its_function_asks_for_it(runs):
    Path("rewards.py").touch()
    for typed in ("rewards.py", "rewards.py:", "/gone/rewards.py"):
        with pytest.raises(Refusal, match=r"rewards\.py:FUNCTION"):
            submitted(deployed.train, reward=typed)
    with pytest.raises(Refusal, match=r"rewards\.py:FUNCTION"):
        model_folder(ModelConfig(path="rewards.py"))


def test_a_relative_run_directory_is_in_the_runs_folder(runs, monkeypatch):
    def directory(**fields):
        return Path(submitted(deployed.train, **fields).runtime.output_dir)

    monkeypatch.setenv("NEAR", "near")
    monkeypatch.setenv("FAR", "/far")
    assert directory(output_dir=" a/b ") == directory(overrides=["runtime.output_dir=a/b"]) == runs / "a" / "b"
    assert directory(overrides=["runtime.output_dir=007"]) == runs / "007"
    assert directory(runs_folder="team") == runs / "team" / "First-try"
    assert directory(runs_folder="team", output_dir="a") == runs / "team" / "a"
    assert directory(output_dir="${oc.env:NEAR}/a") == runs / "near" / "a"
    assert directory(output_dir="${oc.env:FAR}/a") == directory(output_dir="/far/a") == Path("/far/a")
    assert directory(output_dir="~/a") == Path.home() / "a"
    for everything in (".", "..", str(runs)):
        with pytest.raises(Refusal, match="holds all runs"):
            directory(output_dir=everything)


def test_relative_inputs_are_found_in_the_runs_folder_or_the_servers(runs):
    (runs / "sft" / "export").mkdir(parents=True)
    (runs / "sft" / "run.json").touch()
    for file in (runs / "a.jsonl", runs / "mine.py", Path("b.jsonl")):
        file.touch()
    config = submitted(
        deployed.train,
        model="sft/export",
        reward="mine.py:score",
        held_out_data="b.jsonl",
        overrides=["runtime.data_path=[a.jsonl,b.jsonl,sft]"],
    )
    assert config.models["policy"].path == f"{runs}/sft/export"
    assert config.models["reward"].function == f"{runs}/mine.py:score"
    assert config.runtime.eval_data_path == f"{Path.cwd()}/b.jsonl"
    assert config.runtime.data_path == [f"{runs}/a.jsonl", f"{Path.cwd()}/b.jsonl", "sft"], "a run hides no hub name"
    Path("a.jsonl").touch()
    with pytest.raises(Refusal, match=r"'a\.jsonl' is both in"):
        submitted(deployed.train, data_path="a.jsonl")


def test_fork_and_resume_take_names_in_the_runs_folder_and_a_number_of_episodes(beside_finished):
    runtime = submitted(deployed.fork, run_dir="parent", new_dir=" child ", episodes=5).runtime
    assert (runtime.fork_from, runtime.output_dir) == (f"{beside_finished}/parent", f"{beside_finished}/child")
    assert runtime.num_episode == 5
    config = submitted(deployed.resume, run_dir="parent", episodes=5, on_collapse="stop")
    assert (config.runtime.output_dir, config.runtime.num_episode) == (f"{beside_finished}/parent", 5)
    assert config.health.on_collapse == "stop"


def test_a_fork_that_would_train_nothing_is_refused(beside_finished):
    with pytest.raises(Refusal, match=r"would train nothing.*the field episodes more than 2"):
        submitted(deployed.fork, run_dir="parent", new_dir="child")
    assert not (beside_finished / "child").exists()


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("KL 0.1, try #2", "KL-0.1-try-2"),
        ("../../etc/x", "etc-x"),
        ("-rf $(x)", "rf-x"),
        ("Größe 模型", "Größe-模型"),
        (" . ", "run"),
        ("模" * 200, "模" * 40),
    ],
)
def test_a_name_becomes_one_plain_folder(name, folder):
    assert safe_name(name) == folder


def test_a_folder_belongs_to_the_flow_run_that_it_was_named_for(runs):
    def directory(flow_run_id, is_refused=False):
        with RunsFolder().directory_for("same", flow_run_id) as path:
            if not is_refused:
                (path / "run.json").touch()
        return path.name

    first, second, old = (str(uuid4()) for _ in range(3))
    assert directory(str(uuid4()), is_refused=True) == directory(first) == "same"
    assert [directory(one) for one in (second, first, second)] == [f"same-{second[-8:]}", "same", f"same-{second[-8:]}"]
    (runs / f"tiny-{old}").mkdir()
    assert directory(old) == f"tiny-{old}"
    assert submitted(deployed.train, overrides=["runtime.exp_name=mine"]).runtime.output_dir == str(runs / "mine")


@pytest.mark.parametrize("earlier", [0, 9_000])
def test_a_long_run_stays_within_what_prefect_draws_and_says_what_is_left_out(earlier):
    tasks, titles = Tasks(earlier), []
    for episode in range(1, 20_001):
        titles.append(tasks.take_title(f"episode {episode}", is_a_step=False))
        titles += [tasks.take_title("step", is_a_step=True) for _ in range(36)]
    shown = list(filter(None, titles))
    assert 9_000 < earlier + len(shown) <= 10_000
    assert "episode 270 (no room for its steps)" in shown
    assert shown[-1].endswith("(the last that the graph has room for)")
    assert shown.count("step") == (0 if earlier else 136 * 36), "an episode has all of its steps, or none"


def test_the_viewers_artifact_links_what_the_server_shows_and_gives_a_command_for_the_rest():
    def text(viewed, run, parent=None):
        return way_to_the_viewer(viewed and Path(viewed), Path(run), parent)[1]

    assert "(/runs-viewer/run?run=a+%28b%29)" in text("/runs", "/runs/a (b)")
    assert "flows.view" not in text("/runs", "/runs/b", "/runs/a")
    assert text("/runs", "/runs/b", "/runs/a").startswith("[Compare with its parent](/runs-viewer/compare?run=a&run=b)")
    for viewed in ("/runs", None):
        assert "python -m flows.view '/my runs'\n" in text(viewed, "/my runs/a")
        assert "/runs-viewer" not in text(viewed, "/my runs/a")
    half = text("/all/runs", "/all/runs/b", "/all/old/a")
    assert ("run?run=b" in half, "compare?" in half, "flows.view /all\n" in half) == (True, False, True)


def test_the_health_artifact_keeps_a_models_text_as_text():
    sample = {"prompt": "Hi\n\n# there", "response": "<img src=x>"}
    finding = Finding(5, "repetition", "collapse", 3, "<b> repeats.", sample, action="Went back to episode 2.")
    description, text = as_findings([finding], finding)
    assert description == "Collapsed since episode 3"
    assert all(words in text for words in ("&lt;img src=x&gt;", "&lt;b&gt; repeats.", "Went back to episode 2."))
    assert "\n" not in text, "a blank line would let Markdown in again"


def test_only_pages_get_the_script_that_follows_a_run():
    def opened(response):
        return TestClient(FollowingPages(response)).get("/", headers={"Accept": "text/html"}).content

    assert opened(HTMLResponse("<p>Page")) == b"<p>Page" + SCRIPT
    assert json.loads(opened(JSONResponse([1]))) == [1]
