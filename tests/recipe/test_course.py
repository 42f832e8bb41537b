"""Recipes of real runs with tiny models."""

import os
import shutil

import pytest

from conf.errors import Refusal
from flows.process.errors import RunFailed
from flows.store.directory import RunDirectory
from tests.recipe.support import SFT, SHORT, course_of, run_recipe, stamps, write
from tests.support.in_process import Interrupted, stop_at

TEMPLATE = "{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}"
REWARD = "def length(prompt, response, row):\n    return len(response)\n"


def two_steps(folder):
    (folder / "reward.py").write_text(REWARD)
    reward = {"models.reward.path": None, "models.reward.function": f"{folder}/reward.py:length"}
    rl = {"workflow": "grpo", "models.policy.path": SFT, "models.reward.num_cpu": 1, **reward}
    return write(folder, {"sft": {"workflow": "sft"}, "rl": rl}, settings=SHORT)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A recipe that was cut off in its second step and run again, with what the first attempt had left."""
    file = two_steps(tmp_path_factory.mktemp("recipe"))
    with pytest.raises(Interrupted):
        run_recipe(file, hooks={"rl": stop_at(2, "policy_update")})
    runs = file.parent / "runs"
    left = stamps(runs / "sft"), RunDirectory(runs / "rl").metrics.read()
    return file, left, run_recipe(file)


@pytest.fixture
def moved(finished, tmp_path):
    """The finished recipe, in a copy of its project."""
    shutil.copytree(finished[0].parent / "runs", tmp_path / "runs", symlinks=True)
    return two_steps(tmp_path)


def test_cut_off_in_its_second_step_it_repeats_nothing_of_the_first(finished):
    file, (sft, episodes), launched = finished
    rl = RunDirectory(file.parent / "runs" / "rl")
    assert launched == ["rl"]
    assert stamps(file.parent / "runs" / "sft") == sft
    assert [len(episodes), rl.metrics.read()[:1], rl.metadata().finished] == [1, episodes, 2]
    assert rl.settings()["models"]["policy"]["path"] == str((file.parent / "runs" / "sft").resolve() / "export")


def test_a_finished_recipe_has_nothing_to_do_wherever_it_lies(moved):
    assert run_recipe(moved, "runtime.train_micro_batch_size=2") == []


@pytest.mark.slow
def test_an_edit_redoes_only_its_step_and_undoing_it_finds_the_old_run(moved):
    link = moved.parent / "runs" / "rl"
    old, kept = link.resolve(), stamps(link)
    (moved.parent / "reward.py").write_text(REWARD.replace("len(", "-len("))
    assert "Step rl: starts anew, for a change in the file reward.py." in course_of(moved).plans()
    assert run_recipe(moved) == ["rl"]
    assert RunDirectory(link).metrics.read()[0]["reward_mean"] < 0 < RunDirectory(old).metrics.read()[0]["reward_mean"]
    (moved.parent / "reward.py").write_text(REWARD)
    assert (run_recipe(moved), link.resolve(), stamps(link)) == ([], old, kept)


@pytest.mark.slow
def test_a_later_step_is_redone_only_if_the_export_is_another(moved):
    """DVC issues 3004 and 7981 ask for the first half."""
    assert run_recipe(moved, "sft.runtime.eval_data_path=builtin:tiny_eval") == ["sft"]
    assert run_recipe(moved, "sft.models.policy.optimizer.lr=0.01") == ["sft", "rl"]


@pytest.mark.slow
def test_no_link_leads_to_a_result_of_older_inputs_and_a_failure_names_its_step(moved):
    def fail(schedule, step):
        raise RunFailed("It broke.")

    with pytest.raises(RunFailed, match=r"(?s)It broke.*stopped in its step 'sft'"):
        run_recipe(moved, "sft.runtime.seed=1", hooks={"sft": fail})
    assert not os.path.lexists(moved.parent / "runs" / "rl")


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"experiment": None}, "no experiment 'None'"),
        ({"experiment": "Tiny."}, "Did you mean 'tiny'"),
        ({"runtime.sead": 1}, "no setting 'runtime.sead'"),
        ({"models.policy.path": "${steps.test.export}"}, "'test' trains no model"),
        pytest.param({"runtime.data_path": "missing.jsonl"}, "no such file.*missing.jsonl", marks=pytest.mark.slow),
        pytest.param({"cluster.host_memory_gb": 0.01}, "does not fit", marks=pytest.mark.slow),
        pytest.param(
            {"sampling.max_new_tokens": 4096}, r"positions of '\$\{steps.sft.export\}'", marks=pytest.mark.slow
        ),
        pytest.param({"models.reward.path": SFT}, r"\$\{steps.sft.export\}.*head", marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_the_last_step_is_refused_before_the_first_starts(tmp_path, last, words):
    steps = {"sft": {"workflow": "sft"}, "test": {"workflow": "evaluate"}}
    steps["last"] = {"workflow": "grpo", "models.policy.path": SFT, **last}
    if "test" not in str(last):
        del steps["test"]
    with pytest.raises(Refusal, match=f"(?s)In the step 'last': .*{words}"):
        run_recipe(write(tmp_path, steps, settings=SHORT))
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_step_is_checked_against_the_template_that_the_export_will_have(tmp_path):
    refusing = "{{ raise_exception('no system role here') if messages[0].role == 'system' }}" + TEMPLATE
    steps = {"sft": {"workflow": "sft", "data.chat_template": refusing, "data.as_chat": True}}
    steps["rl"] = {"workflow": "grpo", "models.policy.path": SFT, "data.system_prompt": "Be brief."}
    with pytest.raises(Refusal, match=r"(?s)In the step 'rl': .*no system role here"):
        course_of(write(tmp_path, steps, settings=SHORT)).check()


@pytest.mark.slow
def test_sft_a_reward_model_ppo_and_an_evaluation(tmp_path):
    short, rm = {"runtime.num_episode": 1}, "${steps.rm.export}"
    steps = {
        "sft": {"workflow": "sft", "models.policy.lora": {"rank": 2, "export": "adapter"}, **short},
        "rm": {"workflow": "reward_model", "models.reward.path": SFT, **short},
        "ppo": {"workflow": "ppo", "models.policy.path": SFT, "models.reward.path": rm, **short},
        "test": {"workflow": "evaluate", "models.policy.path": "${steps.ppo.export}", "models.reward.path": rm},
    }
    file = write(tmp_path, steps, settings={"experiment": "tiny", "report.tensorboard": False})
    assert run_recipe(file) == list(steps)
    course = course_of(file)
    assert not course.check()
    assert "test: held-out reward" in course.summary()


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "runs" / "sft").mkdir(parents=True)
    with pytest.raises(Refusal, match="in the place of the link to the step 'sft'"):
        run_recipe(two_steps(tmp_path))
