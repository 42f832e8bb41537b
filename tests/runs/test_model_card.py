"""The card of an export, read by the hub's own library and by a Markdown parser."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id
from markdown_it import MarkdownIt

from flows.launch.exporting import export_run
from flows.report.model_card import hub_data_set
from flows.report.public_text import PublicText
from flows.store.directory import RunDirectory
from stages.model_files.folders import model_folder
from tests.support.in_process import fork, resume, run, tiny

KEY = "sk-planted-0123456789abcdef"
HOSTILE = "a `b` ``c`` <script>alert(1)</script> [x](y) **z** | #\n\n---\n# Title\n![i](j)"


def card(folder):
    return ModelCard.load(folder / "README.md")


def cells(text, metric):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| `{metric}` |"))
    return [float(cell) for cell in line.split("|")[2:-1] if cell.strip()]


def near(*values):
    return pytest.approx(list(values), rel=1e-3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose model, data and reward lie in a private folder. Its held-out reward is best in episode 2."""
    home = tmp_path_factory.mktemp("card") / "Jane Doe"
    base = shutil.copytree(model_folder("random:llama"), home / "my-base")
    (base / "README.md").write_text("---\nbase_model: owner/ancestor\n---\n")
    (home / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"p{n}"}) + "\n" for n in range(8)))
    (home / "held.jsonl").write_text('{"prompt": "held"}\n')
    (home / "reward.py").write_text(
        "import itertools\nHELD_OUT = itertools.chain([1, 1, 2, 2, 5, 5], itertools.repeat(3))\n"
        "def score(prompt, response, row, login, pin_token, scale):\n"
        "    return next(HELD_OUT) if prompt == 'held' else len(response)\n"
    )
    paths = {"models.policy.path": "my-base", "runtime.data_path": "rows.jsonl", "runtime.eval_data_path": "held.jsonl"}
    settings = [
        f"{key}='{home / name}'" for key, name in (paths | {"models.reward.function": "reward.py:score"}).items()
    ]
    settings += ["models.reward.path=null", "models.reward.num_cpu=1", "runtime.eval_episode_interval=1"]
    settings += [f"models.reward.call.args={{login:{KEY},pin_token:4711,scale:0.25}}", "runtime.export_best=true"]
    return run(home / "run", "workflow=grpo", "workflow.samples_per_prompt=2", *settings, "runtime.keep_checkpoints=3")


def test_the_card_has_the_scores_of_the_exported_episode(trained):
    text = card(trained.export).text
    assert "the weights after episode 2." in text
    assert cells(text, "eval_reward_mean") == [1, 5]
    assert cells(text, "reward_mean") == near(*(row["reward_mean"] for row in trained.metrics.read()[:2]))
    for words in (
        "`…/my-base`",
        "`…/rows.jsonl`",
        "`…/reward.py:score`",
        '"scale": 0.25',
        "`algorithm.kl_coef`: `0.04`",
    ):
        assert words in text


def test_the_card_has_no_secret_and_no_local_path(trained):
    text = (trained.export / "README.md").read_text()
    assert [word for word in (KEY, "4711", "Jane", "Doe", str(trained.path.parents[1])) if word in text] == []


def test_the_metadata_names_only_what_the_hub_accepts(trained):
    """A local base or data set there fails an upload: transformers issues 33922 and 13528, autotrain issue 648."""
    metadata = card(trained.export).data.to_dict()
    validate_repo_id(metadata["base_model"])
    assert (metadata["base_model"], "datasets" in metadata) == ("owner/ancestor", False)


def test_another_checkpoint_gets_its_own_scores_and_findings(trained, tmp_path):
    copy = RunDirectory(shutil.copytree(trained.path, tmp_path / "run"))
    message = f"See {trained.path}/samples/train.jsonl and https://me:pw@inner.example/x. {HOSTILE}"
    copy.health.append({"episode": 3, "onset": 3, "sign": "repetition", "severity": "notice", "message": message})
    for episode in (2, 3):
        export_run(str(copy.path), str(tmp_path / str(episode)), episode)
    assert (tmp_path / "2" / "README.md").read_text() == (trained.export / "README.md").read_text()
    text = card(tmp_path / "3").text
    assert cells(text, "eval_reward_mean") == [1, 3]
    assert "Notice at episode 3 (repetition" in text
    assert not re.search("Jane|inner.example|<script", MarkdownIt().render(text))


@pytest.mark.slow
def test_a_fork_tells_of_its_parents_data_and_of_scores_that_cannot_be_compared(trained, tmp_path):
    changes = ["runtime.data_path=builtin:tiny_train", "runtime.eval_data_path=builtin:tiny_eval"]
    child = fork(trained.path, tmp_path / "fork", 2, *changes, "algorithm.kl_coef=0.5", "runtime.export_best=false")
    text = card(child.export).text
    assert re.search(r"- Training: `builtin:tiny_train`\n- Training, up to episode 2: `…/rows.jsonl`", text)
    assert "Before episode 3: `algorithm.kl_coef` was `0.04`" in text
    assert cells(text, "eval_reward_mean") == near(child.metrics.read()[-1]["eval_reward_mean"])


@pytest.mark.slow
def test_a_reward_models_adapter_says_what_it_is_and_a_longer_run_gets_a_new_card(tmp_path):
    lora = ["models.reward.lora.rank=2", "models.reward.lora.export=adapter"]
    run(tmp_path, "workflow=reward_model", *lora, "runtime.num_episode=1")
    directory = resume(tmp_path, "runtime.num_episode=2")
    found = card(directory.export)
    assert (found.data.library_name, found.data.pipeline_tag) == ("peft", "text-classification")
    assert "# A LoRA adapter for a reward model" in found.text
    scores = directory.metadata().baseline["eval_accuracy"], directory.metrics.read()[1]["eval_accuracy"]
    assert cells(found.text, "eval_accuracy") == near(*scores)
    assert not list(tmp_path.glob("superseded-*"))


@pytest.mark.slow
def test_each_task_has_its_data_its_rewards_and_its_scores(tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "1+1"}\n{"prompt": "2+2"}\n')
    rows, form = str(tmp_path / "sums.jsonl"), {"function": "format", "num_cpu": 1, "call.args": {"pattern": "a"}}
    tasks = {
        "sums": {"data_path": rows, "eval_data_path": rows, "share": 1, "rewards": {"form": 0.5}},
        "chat": {"data_path": "builtin:tiny_train", "eval_data_path": "builtin:tiny_eval", "share": 3},
    }
    settings = {"workflow": "grpo", "+tasks": tasks, "models.form": form, "runtime.num_episode": 1}
    directory = run(tmp_path / "run", settings)
    text = card(directory.export).text
    assert "- Training for the task `sums`: `…/sums.jsonl`" in text
    assert "- The task `sums`\n  - `form`, with the weight 0.5: the function `format`\n" in text
    assert "- The task `chat`\n  - `reward`, with the weight 1: the model `random:reward`\n" in text
    metric = "eval_task_chat_reward_mean"
    assert cells(text, metric) == near(directory.metadata().baseline[metric], directory.metrics.read()[0][metric])
    assert str(tmp_path) not in text
    assert "- Training:" not in text, "the experiment's runtime.data_path is not read"


@pytest.fixture(scope="module")
def public():
    return PublicText(tiny("/srv/team a/run", "models.reward.function=format", "models.reward.path=null"))


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("models.judge.url", "http://10.0.0.7:8000/v1", "<address>"),
        ("rollout.mcp_servers", {"db": {"command": "/opt/db/serve", "env": {"PW": "x"}}}, '["db"]'),
        ("rollout.tools", ["/home/jo/tools.py:add", "pkg.tools:add"], '["…/tools.py:add", "pkg.tools:add"]'),
        ("rollout.environment_args", {"dsn": "db.inner:5432", "size": 3}, '{"dsn": "<text>", "size": 3}'),
        ("models.reward.call.args", {"pattern": r"\d *[-+*/x] *\d"}, r'{"pattern": "\\d *[-+*/x] *\\d"}'),
        ("data.system_prompt", "/no_think Use </a> and/or 1/2/3.", "/no_think Use </a> and/or 1/2/3."),
        ("data.system_prompt", "Read /srv/team a/x.txt, ~/b/c or s3://d/e", "Read …/x.txt, …/c or <address>"),
        ("data.system_prompt", HOSTILE, json.dumps(HOSTILE)),
    ],
)
def test_a_value_is_one_span_of_code_without_what_is_private(public, key, value, shown):
    (span,) = MarkdownIt().parseInline(public.setting(key, value))[0].children
    assert (span.type, span.content) == ("code_inline", shown)


def test_a_message_stays_text(public):
    pieces = MarkdownIt().parseInline(public.prose(HOSTILE))[0].children
    assert [(piece.type, piece.content) for piece in pieces] == [("text", " ".join(HOSTILE.split()))]


@pytest.mark.parametrize(
    ("source", "name"),
    [("openai/gsm8k:main@train", "openai/gsm8k"), ("hub:imdb", "imdb"), ("/data/rows", None), ("builtin:a", None)],
)
def test_a_data_set_has_a_name_in_the_metadata_only_if_it_is_on_the_hub(source, name):
    assert hub_data_set(source) == name
