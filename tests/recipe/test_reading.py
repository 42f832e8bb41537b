import pytest

from conf.errors import Refusal
from flows.recipe.reading import read_recipe, shipped_recipes
from flows.ui.folders import RunsFolder
from flows.ui.form import overrides_from
from tests.recipe.support import SFT, write

TWO = "steps:\n  sft: {workflow: sft}\n  rl: {workflow: grpo, models.policy.path: '${steps.sft.export}'}\n"


def read(folder, text, *overrides):
    (folder / "r.yaml").write_text(text)
    return read_recipe(str(folder / "r.yaml"), overrides)


@pytest.mark.parametrize(
    ("text", "overrides", "words"),
    [
        (TWO, ["sft.models.policy.path=${steps.rl.export}"], "cycle.*'(sft|rl)' needs the export of '(rl|sft)' needs"),
        (TWO, ["models.policy.path=${steps.sft.export}"], "cycle.*'sft' needs the export of 'sft'"),
        (TWO.replace("steps.sft", "steps.stf"), [], "'rl' has .* no step 'stf'. Did you mean 'sft'"),
        (TWO.replace(".export", ".model"), [], r"a step offers only \$\{steps.sft.export\}"),
        (TWO.replace("steps.sft", "sft"), [], r"Write \$\{steps.sft.export\}"),
        (TWO.replace("steps:", "step:"), [], "the key 'step'.*Did you mean 'steps'"),
        (TWO + "runtime: {seed: 1}", [], "the key 'runtime'.*under `settings`"),
        (TWO + "  sft: {workflow: dpo}", [], "line 4 .*duplicate key sft"),
        (TWO + "  SFT: {workflow: dpo}", [], "'sft' and 'SFT'"),
        (TWO + "  ../up: {workflow: dpo}", [], "names a step '../up'"),
        (TWO + "  data: {workflow: dpo}", [], "names a step 'data'.*another name"),
        (TWO + "  last: {workfow: dpo}", [], "'last' names no `workflow`.*unknown key 'workfow'"),
        (TWO + "  last: dpo", [], "'last' must hold `key: value`"),
        (TWO + "  last: {workflow: dpo, settings: {runtime.seed: 1}}", [], "'last' has the key 'settings"),
        (TWO + "  last: {workflow: dpo, runtime.seed: 1, runtime: {seed: 2}}", [], "sets runtime.seed twice"),
        (TWO + "config_dir: nowhere", [], "`config_dir` is 'nowhere'"),
        (TWO, ["sft.runtime.output_dir=here"], "'sft' sets runtime.output_dir"),
        (TWO, ["stf.runtime.seed=1"], "step 'stf', which the recipe lacks. Did you mean 'sft'"),
        ("steps:\n  - workflow: sft", [], "needs `steps`"),
        ("", [], "needs `steps`"),
        ("steps: {a: [", [], "line 1 is not YAML"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(tmp_path, text, overrides, words):
    with pytest.raises(Refusal, match=words):
        read(tmp_path, text, *overrides)


def test_a_name_that_is_no_recipe_gets_a_suggestion():
    with pytest.raises(Refusal, match="Did you mean 'calculator'"):
        read_recipe("calculater")


def test_steps_keep_their_order_but_for_one_that_is_needed_earlier(tmp_path):
    steps = {"rl": {"models.policy.path": SFT}, "other": {}, "sft": {}, "last": {}}
    recipe = read_recipe(str(write(tmp_path, steps, settings={"workflow": "sft"})))
    assert list(recipe.steps) == ["other", "sft", "rl", "last"]


def test_the_command_line_wins_over_a_step_and_a_step_over_the_shared_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ROTA_TEST_RUNS", str(tmp_path / "from a variable"))
    text = TWO.replace("workflow: sft", "workflow: sft, runtime: {seed: 2}, models.policy.optimizer.lr: 1e-5")
    text += "settings: {runtime.seed: 1, runtime.num_episode: 5, runtime.output_dir: '${oc.env:ROTA_TEST_RUNS}'}"
    typed = ["rl.runtime.num_episode=7", "+rl.models.form.function=format", "data.limit=9"]
    recipe, export = read(tmp_path, text, *typed), tmp_path / "it's ${odd}, too"
    sft, rl = (step.config({"sft": export}, tmp_path) for step in recipe.steps.values())
    assert [(one.runtime.seed, one.runtime.num_episode, one.data.limit) for one in (sft, rl)] == [(2, 5, 9), (1, 7, 9)]
    assert (sft.models["policy"].optimizer.lr, "form" in sft.models, rl.models["form"].function) == (
        1e-5,
        False,
        "format",
    )
    assert rl.models["ppo_policy"].path == str(export)
    assert recipe.folder == tmp_path / "from a variable"


def test_a_file_that_windows_saved_is_read_alike(tmp_path):
    plain = read(tmp_path, TWO)
    (tmp_path / "r.yaml").write_bytes(TWO.replace("\n", "\r\n").encode("utf-16"))
    assert read_recipe(str(tmp_path / "r")) == plain


def test_a_forms_box_may_hold_several_steps_overrides_with_paths_in_the_runs_folder(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    typed = overrides_from({}, ["sft.runtime.data_path=rows.jsonl rl.runtime.seed=3"], steps=["sft", "rl"])
    (tmp_path / "r.yaml").write_text(TWO)
    runs = RunsFolder(str(tmp_path))
    steps = read_recipe(runs.file("r.yaml"), typed, runs.anchored).steps
    assert steps["sft"].layers[-1] == {"runtime.data_path": str(tmp_path / "rows.jsonl")}
    assert steps["rl"].layers[-1] == {"runtime.seed": 3}


@pytest.mark.parametrize("name", shipped_recipes())
def test_the_steps_of_a_shipped_recipe_load(name, tmp_path):
    steps = read_recipe(name).steps
    last = [step.config(dict.fromkeys(steps, tmp_path), tmp_path / "run") for step in steps.values()][-1]
    assert last.models["policy"].path == str(tmp_path)
