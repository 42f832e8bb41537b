"""What a task may say, and what is refused by name before launch."""

import pickle

import pytest

from conf.errors import Refusal
from conf.load import load_config, reload_config
from conf.secrets import public_settings
from conf.tasks import task_settings
from flows.launch.prepare import prepare
from flows.plan.hardware import plan_for
from flows.store.code import code_references
from stages.data.dataset import load_dataset
from tests.support.in_process import tiny
from tests.tasks.support import GRPO, two_tasks, write


def launch(folder, *overrides):
    with prepare(tiny(folder / "run", *GRPO, *two_tasks(folder), *overrides)) as prepared:
        return prepared


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.count.data_path=null"], "The task 'count' has no rows. Set tasks.count.data_path"),
        (["tasks.count.data_path={empty}"], r"The task 'count': No row of '.*empty.jsonl' can be used"),
        (["tasks.count.data_path={empty}x"], "empty.jsonlx"),
        (["tasks.count.data.where.modulus=99"], "(?s)The task 'count': No row .* match data.where"),
        (["tasks.count.data.where.modulos=3"], "no column 'modulos', which data.where names. .*modulus"),
        (["~tasks.count.rewards.length", "models.reward.path=null"], "The task 'count' has no reward"),
        (["tasks.count.rewards.length=0"], "The task 'count' has no reward"),
        (["tasks.count.rewards.lenght=1"], "tasks.count.rewards names 'lenght', which is no model. .*length"),
        *(
            ([f"tasks.count.share={bad}"], "tasks.count.share is ")
            for bad in ("half", "-1", "nan", "true", "[1,2]", "[]")
        ),
        (["tasks.count.share=[[5,1],[2,0]]"], "The episodes in tasks.count.share must rise"),
        (["tasks.count.share=null"], "each task needs one. Set tasks.count.share"),
        (["tasks.count.share=0", "tasks.spell.share=[[1,1],[9,0]]"], "Every task's share is 0 in episode 9"),
        (["tasks.cuont.share=2"], "There is no tasks.cuont. .*count"),
        (["+tasks.a-b.data_path=x"], "The task 'a-b' needs a name"),
        (["tasks.count.sampling.temprature=2"], "no setting 'tasks.count.sampling.temprature'. .*temperature"),
        (["tasks.count.sampling.top_p=2"], "tasks.count.sampling.top_p is 2.0; it must be at most 1"),
        (["tasks.count.sampling.tokens_per_round=2"], "cannot differ between tasks. Set sampling.tokens_per_round"),
        (["tasks.count.sampling.temperature=0"], "The task 'count': Greedy sampling"),
        (["tasks.count.rollout.max_turns=2"], "tasks.count.rollout.max_turns has no effect"),
        (["tasks.count.data.chosen_key=x"], "tasks.count.data.chosen_key has no effect"),
        (["tasks.count.data.eval_limit=2"], "tasks.count.data.eval_limit has no effect"),
        (["runtime.data_path={empty}"], "runtime.data_path has no effect: no task picks"),
        (["runtime.eval_data_path={empty}"], "runtime.eval_data_path has no effect"),
        (["runtime.eval_sets.x={empty}"], "runtime.eval_sets.x belong to no task"),
        (["algorithm.rewards.odd=1"], "algorithm.rewards has no effect: each task has its own"),
        (["sampling.top_k=3", *(f"tasks.{one}.sampling.top_k=4" for one in ("spell", "count"))], "each task overrides"),
        (["algorithm.normalize_by_task=true"], "normalize_by_task has no effect: algorithm.advantage_scale=group"),
        (["runtime.num_data_epochs=2"], "cannot say when a run with tasks.spell.share ends"),
        (["workflow=sft", "workflow.samples_per_prompt=1"], "tasks.spell.rewards would do nothing"),
        (["workflow=ppo", "workflow.samples_per_prompt=1", "data.curriculum=pass_rate"], "several responses to each"),
        (
            ["workflow.stages.generation.op=tests.tasks.ops:sample_alike", "tasks.count.sampling.max_new_tokens=3"],
            "tasks.count.sampling.max_new_tokens would do nothing: stage 'generation'",
        ),
        (
            [
                *("algorithm.advantage_scale=parts", "+workflow.stages.shape.op=tests.tasks.ops:shape"),
                "workflow.stages.advantage.rename.score=shaped",
            ],
            "advantage_scale=parts cannot reach the parts of stage 'reward'",
        ),
        (
            ["data.curriculum=pass_rate", "+tasks.game={rollout:{environment:'a.py:B'},share:1}"],
            "no rows to choose from.* Set tasks.game.data.curriculum=none",
        ),
        (["data.curriculum_revisit=4"], "data.curriculum_revisit has no effect"),
        (["workflow.best=task_cont_reward_mean"], "no metric of this run. .*task_count_reward_mean"),
        (["tasks.count.rewards.letters=1"], "(?s)The task 'count': .*letter"),
    ],
)
def test_a_task_that_cannot_work_is_refused_by_name(tmp_path, overrides, message):
    empty = write(tmp_path / "empty.jsonl", [])
    with pytest.raises(Refusal, match=message):
        launch(tmp_path, *(one.replace("{empty}", str(empty)) for one in overrides))
    assert not (tmp_path / "run" / "journal").exists()


@pytest.mark.parametrize(
    ("sources", "message"),
    [("[a]", r"line 2: no task takes a row with data_source='b'"), ("[a,b,c]", "line 3: the tasks 'x' and 'y' both")],
)
def test_a_shared_row_goes_to_exactly_one_task(tmp_path, sources, message):
    rows = write(tmp_path / "rows.jsonl", [{"prompt": "p", "data_source": one} for one in "abc"])
    tasks = [f"+tasks.x.data.where.data_source={sources}", "+tasks.y.data.where.data_source=c"]
    config = tiny(tmp_path / "run", *tasks, f"runtime.data_path={rows}")
    with pytest.raises(Refusal, match=message), prepare(config):
        pass


@pytest.mark.parametrize("of_the_run", ["{info:{split:train}}", "{info:{kind:[a,b]}}"])
def test_a_task_never_takes_a_row_that_the_run_leaves_out(tmp_path, of_the_run):
    splits = {"a": "train", "b": "train", "c": "test"}
    rows = write(tmp_path / "a.jsonl", [{"prompt": one, "info": {"kind": one, "split": splits[one]}} for one in "abc"])
    where = [f"data.where={of_the_run}", "+tasks.x.data.where.info.kind=[a,c]", "+tasks.y.data.where.info.kind=c"]
    tasks = task_settings(load_config([f"runtime.data_path={rows}", *where]))
    data = load_dataset(tasks["x"], None)
    assert [example.prompt for example in data.examples(range(len(data)))] == ["a"]
    with pytest.raises(Refusal, match="No row"):
        load_dataset(tasks["y"], None)


def test_distillation_evaluates_the_rewards_of_the_tasks_that_have_one(tmp_path):
    tasks = [one for one in two_tasks(tmp_path) if "count.rewards" not in one]
    graph = plan_for(tiny(tmp_path, "workflow=distill", "models.reward.path=null", *tasks)).graphs["eval"]
    assert graph["reward"].stage.args["by_task"] == {"spell": {"score_letters": 1, "score_odd": 0.5}, "count": {}}


def test_a_ranking_judge_has_room_for_a_whole_group(tmp_path):
    def peak(*more):
        judge = ["models.reward.judge={model:reference,rubric:kind}", "workflow=grpo"]
        lengths = ["data.max_prompt_tokens=8", "sampling.max_new_tokens=24", "runtime.max_tokens_per_pass=32"]
        return plan_for(tiny(tmp_path, *judge, *lengths, *more)).estimate.peaks["train"]["reward"].total

    assert peak("models.reward.judge.group=true") > peak()


def test_where_reads_nested_keys_and_a_tables_cells(tmp_path):
    def chosen(file, where):
        data = load_dataset(load_config([f"runtime.data_path={file}", f"data.where={where}"]), None)
        return [example.prompt for example in data.examples(range(len(data)))]

    nested = write(tmp_path / "a.jsonl", [{"prompt": f"p{n}", "info": {"level": n, "ok": n > 1}} for n in range(4)])
    assert chosen(nested, "{info:{level:[1,3]}}") == ["p1", "p3"]
    assert chosen(nested, "{info:{level:[1,3],ok:true}}") == ["p3"]
    (table := tmp_path / "b.csv").write_text(
        "prompt,Data Source,ok\r\na, 7 ,TRUE\r\nb,8,TRUE\r\nc,7,FALSE\r\nd,7.0,true\r\n"
    )
    assert chosen(table, "{data_source:7,ok:true}") == ["a", "d"]


def test_a_task_inherits_what_it_does_not_override_and_survives_being_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = ["tasks.count.rollout.tools=t.py:f", "tasks.count.sampling.max_new_tokens=40", "tasks.spell.sampling.stop=[]"]
    config = tiny(tmp_path, *GRPO, *two_tasks(tmp_path), *own, "sampling.stop=[x]", "tasks.spell.share=[[1,0],[5,2.5]]")
    count, spell = (task_settings(config)[task] for task in ("count", "spell"))
    assert (count.sampling.stop, spell.sampling.stop, spell.sampling.max_new_tokens) == (["x"], [], 12)
    assert (count.workflow.stages["reward"].sum_of, count.rollout.tools) == ({"length": 1}, [f"{tmp_path}/t.py:f"])
    assert code_references(config)["tasks.count.rollout.tools[0]"] == f"{tmp_path}/t.py:f"
    assert reload_config(public_settings(config)).tasks == pickle.loads(pickle.dumps(config)).tasks == config.tasks
    assert (config.longest_response, plan_for(config).graphs["train"]["reward_odd"].stage.tasks) == (40, ("spell",))


def test_a_program_hands_a_task_its_rows_and_its_tools():
    def shout(text: str) -> str:
        return text.upper()

    config = load_config({"tasks": {"a": {"data_path": [{"prompt": "hi"}], "rollout": {"tools": [shout]}}}})
    alone = task_settings(config)["a"]
    assert alone.rollout.tools[0].endswith(".py:tools")
    assert load_dataset(alone, None).examples([0])[0].prompt == "hi"
