"""lm-eval itself, with its own `hf` model, says what each score must be."""

import shutil

import pytest
import yaml

from conf.errors import Refusal
from conf.load import load_config
from flows.report.charts import charts_of
from flows.report.history import History
from flows.report.side_by_side import SideBySide
from flows.report.terminal import headline
from flows.store.samples import read_samples
from tests.lm_eval_sets.task_files import CLOZE, TASKS, write_model, write_task
from tests.support.in_process import Interrupted, resume, run, run_config, stop_at
from tests.support.results import computed_twice, outcome_of

pytestmark = pytest.mark.slow
COMMON = ["lm_eval.max_length=64", "data.eval_limit=5", "report.tensorboard=false"]
TRAINING = ["workflow=grpo", "runtime.num_episode=2", "models.ppo_policy.optimizer.lr=1e-4", "sampling.temperature=1.5"]


@pytest.fixture(scope="module")
def files(tmp_path_factory, with_lm_eval):
    folder = tmp_path_factory.mktemp("lm_eval")
    write_model(folder / "model")
    for name, content in TASKS.items():
        write_task(folder, name, content)
    return folder


def sets(files):
    return [f"+runtime.eval_sets.{name}=lm_eval:{files / name}.yaml" for name in TASKS]


def by_lm_eval(files, model, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    arguments = {"pretrained": str(model), "max_length": 64, "dtype": "float32"}
    manager = TaskManager(include_path=str(files), include_defaults=False)
    options |= {"limit": 5, "bootstrap_iters": 10, "device": "cpu", "batch_size": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISABLE_MULTIPROC", "1")
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        return simple_evaluate("hf", arguments, list(TASKS), task_manager=manager, **options)


def assert_equal_scores(directory, episode, theirs):
    ours = directory.metrics.read()[-1]
    names = {
        "choice": ["acc", "acc_norm", "acc_stderr"],
        "cloze": ["perplexity", "acc"],
        "rolling": ["word_perplexity", "bits_per_byte"],
    }
    for task, metrics in names.items():
        for metric in metrics:
            assert ours[f"eval_{task}_{metric}"] == pytest.approx(theirs["results"][task][f"{metric},none"], rel=1e-3)
    assert ours["eval_writing_exact_match_first_word"] == theirs["results"]["writing"]["exact_match,first-word"]
    for task in ("choice", "cloze"):
        expected = [answer[0][0] for sample in theirs["samples"][task] for answer in sample["resps"]]
        given = [sample["loglikelihood"] for sample in read_samples(directory.path, f"eval_{task}", episode)]
        assert given == pytest.approx(expected, abs=1e-3)
    written = [sample["response"].split("d sm")[0] for sample in read_samples(directory.path, "eval_writing", episode)]
    assert sorted(written) == sorted(sample["resps"][0][0] for sample in theirs["samples"]["writing"])


@pytest.fixture(scope="module")
def trained(files):
    """A run beside an ordinary set, which is stopped in the middle of its last evaluation."""
    settings = [*TRAINING, *COMMON, f"models.policy.path={files / 'model'}", "workflow.best=eval_cloze_acc"]

    def stop_in_the_last_set(schedule, step):
        if schedule.phase == "eval_rolling":
            stop_at(2, "lm_eval_likelihood", "eval")(schedule, step)

    with pytest.raises(Interrupted):
        run(files / "run", *settings, *sets(files), before_step=stop_in_the_last_set)
    return resume(files / "run")


def test_a_runs_last_scores_are_lm_evals_on_its_export(files, trained):
    theirs = by_lm_eval(files, trained.export)
    assert_equal_scores(trained, 2, theirs)
    assert 0 < theirs["results"]["cloze"]["acc,none"] < 1
    assert 0 < theirs["results"]["writing"]["exact_match,first-word"] < 1
    before, after = trained.metadata().baseline, trained.metrics.read()[-1]
    assert before["eval_cloze_perplexity"] != pytest.approx(after["eval_cloze_perplexity"], rel=1e-2)


def test_a_resume_asks_nothing_twice(trained):
    answered = [step for step in trained.steps.read() if step.get("eval_set") == "cloze" and step["kind"] == "run"]
    assert [step["episode"] for step in answered if step["source"] == "computed"] == [0, 2]
    assert computed_twice(trained) == []


def test_training_is_the_same_without_the_sets(files, trained, tmp_path):
    alone = outcome_of(run(tmp_path, *TRAINING, *COMMON[1:], f"models.policy.path={files / 'model'}"))
    beside = outcome_of(trained)
    assert alone["export"] == beside["export"]
    assert all(row.items() <= other.items() for row, other in zip(alone["metrics"], beside["metrics"], strict=True))


def test_the_card_the_charts_and_the_headline_show_the_scores(files, trained):
    card, metrics = (trained.export / "README.md").read_text(), trained.metrics.read()
    assert "| `eval_choice_acc` |" in card
    assert str(files.parent) not in card
    assert "cloze_acc " in headline(metrics[-1])
    charts = {chart.title: chart for chart in charts_of(metrics, trained.metadata().baseline, [], [])}
    assert [episode for episode, _ in charts["perplexity on cloze"].series["held out"]] == [0, 2]


def test_an_evaluation_with_no_reward_equals_lm_evals_with_the_template_until_a_file_is_edited(files, tmp_path):
    own = shutil.copytree(files, tmp_path / "tasks", ignore=shutil.ignore_patterns("run", "model", "cache"))
    settings = [*COMMON, *sets(own), f"models.policy.path={files / 'model'}", "lm_eval.apply_chat_template=true"]
    settings.append(f"runtime.output_dir={tmp_path / 'run'}")
    directory = run_config(load_config(settings, workflow="evaluate"))
    assert_equal_scores(directory, 1, by_lm_eval(files, files / "model", apply_chat_template=True))
    prompts = [sample["prompt"] for sample in read_samples(directory.path, "eval_cloze", 1)]
    assert all(prompt.startswith("<s><turn>user") for prompt in prompts)
    (standing, *_) = SideBySide([History(directory)] * 2, ["one", "other"]).standings
    assert standing.metric == "eval_choice_acc"

    edited = yaml.safe_load((own / "cloze.yaml").read_text()) | {"metric_list": CLOZE["metric_list"][:1]}
    (own / "cloze.yaml").write_text(yaml.safe_dump(edited))
    with pytest.raises(Refusal, match=r"eval_sets\.cloze holds other rows"):
        run_config(load_config(settings, workflow="evaluate"))
