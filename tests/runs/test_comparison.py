"""`flows.report` on several runs, and on a run with named held-out sets and changes."""

import json
import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from conf.errors import Refusal
from conf.redaction import Redactor
from flows.report.__main__ import main
from flows.report.scores import paired_difference
from flows.store.directory import RunDirectory
from flows.store.row_scores import read_row_scores, scores_file
from flows.store.samples import read_samples, write_samples
from stages import Batch
from stages.ops.failures import NOT_APPLICABLE
from tests.data.support import saved
from tests.doctor import simulated
from tests.doctor.test_report import stored
from tests.support.in_process import fork, resume, run
from tests.support.processes import ROOT

EASE = np.random.default_rng(0).normal(size=40) * 10  # prompts differ far more than runs do
WOBBLE = np.tile([0.1, -0.1], 20)


@pytest.fixture
def report(monkeypatch, capsys):
    def printed(*folders):
        monkeypatch.setattr(sys, "argv", ["report", *map(str, folders)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    return printed


def scored(folder, scores, rows=None, workflow="grpo", best="eval_reward_mean", system=None, **settings):
    """A run whose last evaluation gave these scores to these rows. Only 2 samples are kept."""
    directory = stored(folder, simulated.run(0, ranks=8), 8, workflow)
    rows, scores = np.arange(len(scores)) if rows is None else np.array(rows), np.array(scores, dtype=np.float32)
    stages = {"reward": {"op": "score", "model": "reward", "sum_of": {}}}
    settings |= {"workflow": {"name": workflow, "best": best, "data": "prompts", "stages": stages, "eval": {}}}
    text = json.dumps(directory.settings() | settings)
    (folder / "config.yaml").write_text(text)
    directory.record_metadata(settings=text)
    prompts = [f"q{row}" for row in rows]
    if system:
        prompts = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in prompts]
    columns = {"group_id": rows, "prompt": prompts, "row": [{}] * len(rows), "score": scores}
    episode = len(directory.metrics.read()) + 1
    write_samples(folder, "eval", episode, Batch(columns | {"finish_reason": ["stop"] * len(rows)}), 2, Redactor({}), 0)
    directory.metrics.append({"episode": episode, "seconds": 1, best.lstrip("-"): float(np.nanmean(scores))})
    return folder


def interval(text):
    return [float(number) for number in re.search(r": (\S+) \(95% confidence interval (\S+) to (\S+),", text).groups()]


def pictures(folder):
    page = (folder / "report.html").read_text()
    charts = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", page))
    return {chart.get("aria-label"): chart for chart in reversed(list(charts))}


def test_pairing_finds_a_small_difference_among_unequal_prompts_in_any_order(tmp_path, report):
    order = np.random.default_rng(1).permutation(40)
    slow = scored(tmp_path / "slow", EASE, algorithm={"kl_coef": 0.1})
    fast = scored(
        tmp_path / "<fast>", (EASE + 0.5 + WOBBLE)[order], order, system="Be brief.", algorithm={"kl_coef": 0}
    )
    text = report(slow, fast)
    assert text.startswith("Held-out reward (higher is better)")
    assert "<fast> is better than slow" in text
    half_width = 2.023 * WOBBLE.std(ddof=1) / 40**0.5  # Student's, for 39 degrees of freedom
    assert interval(text) == pytest.approx([0.5, 0.5 - half_width, 0.5 + half_width], abs=0.008)
    assert re.search(r"algorithm.kl_coef +0.1 +0\n", text)
    assert "Scaling efficiency" in text
    page = (fast / "report.html").read_text()
    assert page.index("&lt;fast&gt; is better than slow") < page.index("<svg")
    assert "<fast>" not in page
    assert len(pictures(fast)["Held-out reward (higher is better)"].findall(".//*[@class='series lines']")) == 2


def test_a_reward_that_was_edited_between_two_runs_is_pointed_out(tmp_path, report):
    models = {"reward": {"function": "/mine/rw.py:score"}}
    for name, digest in (("a", "1"), ("b", "1"), ("c", "2")):
        folder = scored(tmp_path / name, EASE, models=models)
        RunDirectory(folder).record_metadata(code={"files-0/rw.py": digest, "files-0/notes.txt": name})
    assert "one scale" not in report(tmp_path / "a", tmp_path / "b")
    assert "differ in the code of models.reward.function" in report(tmp_path / "a", tmp_path / "c")


def test_responses_to_one_prompt_are_resampled_together(tmp_path, report):
    gains = np.tile([1.2, -1], 5)
    rows = np.repeat(np.arange(10), 200)
    text = report(scored(tmp_path / "a", np.zeros(2000), rows), scored(tmp_path / "b", gains[rows], rows))
    assert "b is ahead of a, but the difference is within noise" in text
    assert "paired over 10 prompts" in text


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"scores": EASE}, "score the same on all 40 shared prompts"),
        (
            {"scores": EASE + 1, "rows": range(40, 80)},
            "b is ahead of a by 1. No pairing is possible, since they share no",
        ),
        ({"scores": EASE + 1, "rows": range(37, 77)}, r"share only 3 held-out row\(s\)"),
        (
            {"scores": [*(EASE[:20] - 1), *[99] * 20], "rows": [*range(20), *range(50, 70)]},
            "a is better.*over 20 prompts",
        ),
        ({"scores": np.append(NOT_APPLICABLE, np.float32(EASE[1:] + 1))}, r"b is better than a: \+1 .*over 39 prompts"),
        ({"scores": EASE + 1, "workflow": "ppo"}, "b is better than a"),
        ({"scores": EASE, "models": {"reward": {"path": "other"}}}, "differ in models.reward.path, so their scores"),
    ],
)
def test_what_is_said_of_two_runs(tmp_path, report, other, words):
    first = scored(tmp_path / "a", EASE, models={"reward": {"path": "one"}})
    assert re.search(words, report(first, scored(tmp_path / "b", **other)))


def test_a_metric_that_rows_do_not_have_is_ranked_without_an_interval(tmp_path, report):
    text = report(*(scored(tmp_path / name, EASE + n, best="-eval_cost") for n, name in enumerate("ab")))
    assert "Held-out cost (lower is better)" in text
    assert "a is ahead of b by 1. No pairing is possible, since a has no cost for single rows" in text


def test_runs_with_nothing_to_compare_are_refused(tmp_path, report):
    with pytest.raises(Refusal, match="no score in common"):
        report(scored(tmp_path / "a", EASE), scored(tmp_path / "b", EASE, workflow="sft", best="-eval_loss"))


def test_a_sweeps_folder_holds_its_leader_against_each_other_run(tmp_path, report):
    folders = [scored(tmp_path / str(n), EASE + gain) for n, gain in enumerate([0, 1, 0.99 + WOBBLE])]
    text = report(tmp_path)
    assert text == report(*folders)
    assert [line.split()[0] for line in text.splitlines()[2:5]] == ["1", "2", "0"]
    assert "1 is ahead of 2, but the difference is within noise" in text
    assert "1 is better than 0" in text


def test_folders_of_one_name_are_told_apart(tmp_path, report):
    text = report(scored(tmp_path / "x" / "run", EASE), scored(tmp_path / "y" / "run", EASE + 1))
    assert "y/run is better than x/run" in text


def test_a_run_of_the_first_release_is_paired_by_its_samples(tmp_path, report):
    folders = [shutil.copytree(ROOT / "tests" / "fixtures" / "run-format-1", tmp_path / name) for name in "ab"]
    assert "since they share only 2 held-out row(s)" in report(*folders)


def test_the_interval_covers_the_truth_as_often_as_it_says_with_few_rows():
    random, ones = np.random.default_rng(0), np.ones(8)
    rows = (np.column_stack([random.normal(size=8), ones, random.normal(size=8), ones]) for _ in range(600))
    assert 0.9 < np.mean([paired_difference(one).is_noise for one in rows]) < 0.99


@pytest.mark.parametrize(("workflow", "metric"), [("sft", "loss"), ("dpo", "accuracy"), ("distill", "reverse_kl")])
def test_the_rows_add_up_to_the_recorded_metric(tmp_path, workflow, metric):
    settings = [
        f"workflow={workflow}",
        "runtime.num_episode=1",
        "runtime.offload=never",
        "report.samples_per_episode=3",
    ]
    directory = run(tmp_path, *settings)
    totals = np.array(list(read_row_scores(tmp_path, "eval", 1, metric).values()))
    assert len(totals) == 8
    assert totals[:, 0].sum() / totals[:, 1].sum() == pytest.approx(directory.metrics.read()[0][f"eval_{metric}"], 1e-4)
    samples = read_samples(tmp_path, "eval", 1)
    assert (len(samples), "row" in samples[0]) == (3, True)
    if metric != "accuracy":
        assert samples[0][metric] == pytest.approx(totals[0, 0] / totals[0, 1])
        assert f"<span>{metric} {samples[0][metric]:.4g}</span>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_two_learning_rates_on_two_named_sets_with_a_change_on_the_way(tmp_path, report):
    sets = ["+runtime.eval_sets.one=builtin:tiny_eval", "+runtime.eval_sets.two=builtin:tiny_train"]
    settings = ["workflow=sft", "runtime.eval_data_path=null", "runtime.num_episode=2", "runtime.offload=never", *sets]
    for name, lr in (("slow", 1e-5), ("fast", 3e-3)):
        run(tmp_path / name, *settings, f"models.policy.optimizer.lr={lr}")
    resume(tmp_path / "fast", "runtime.num_episode=4", "models.policy.optimizer.lr=0.002")
    text = report(tmp_path / "fast", tmp_path / "slow")
    assert re.findall("Held-out loss(.*) .lower", text) == [" on one", " on two"]
    assert text.count("fast is better than slow: -") == 2
    change = "From episode 3: models.policy.optimizer.lr: 0.003 -> 0.002"
    assert f"fast: {change}" in text

    overlaid, own = pictures(tmp_path / "slow")["Held-out loss on two (lower is better)"], pictures(tmp_path / "fast")
    for chart in (overlaid, own["Loss on one"], own["Loss on two"], own["Loss"]):
        assert len(chart.findall(".//*[@class='change']")) == 1
    (mark,) = own["Loss"].findall(".//*[@class='change']/*")
    third_episode = own["Loss"].findall(".//{*}circle")[2]
    assert float(mark.get("d").split()[1]) == pytest.approx(float(third_episode.get("cx")), abs=0.1)
    page = (RunDirectory(tmp_path / "fast").path / "report.html").read_text()
    assert all(words in page for words in (change.replace(">", "&gt;"), "Held out (one), episode 4", "Held out (two)"))


@pytest.mark.slow
def test_a_fork_keeps_its_parents_scores_and_samples_show_a_rewards_extras(tmp_path):
    (tmp_path / "mine").mkdir()
    file = tmp_path / "mine" / "told.py"
    file.write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': len(solution_str), 'why': '<long>'}\n"
    )
    data = saved(tmp_path / "rows.jsonl", [{"prompt": "a", "data_source": "s", "reward_model": {"ground_truth": "1"}}])
    settings = [f"runtime.data_path={data}", f"runtime.eval_data_path={data}", "runtime.num_episode=1"]
    run(
        tmp_path / "a",
        "workflow=rloo",
        "runtime.offload=never",
        f"models.reward.function={file}:compute_score",
        *settings,
    )
    assert "<span>reward.why: &lt;long&gt;</span>" in (tmp_path / "a" / "report.html").read_text()
    fork(tmp_path / "a", tmp_path / "b", 1, "runtime.num_episode=2")
    parents, forks = (read_row_scores(tmp_path / name, "eval", 1, "reward_mean") for name in "ab")
    assert parents == forks != {}
    scores_file(tmp_path / "b", "eval", 1).write_text("{")
    assert read_row_scores(tmp_path / "b", "eval", 1, "reward_mean") == {}


def test_runs_with_no_held_out_data_are_ranked_by_training(tmp_path, report):
    for name, loss in (("a", 2.0), ("b", 1.5)):
        directory = RunDirectory(scored(tmp_path / name, EASE, best="-eval_loss"))
        rows = [{"episode": row["episode"], "seconds": 1, "policy_loss": loss} for row in directory.metrics.read()]
        directory.metrics.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "b is ahead of a by 0.5. No pairing is possible, since they have no held-out set" in report(tmp_path)
