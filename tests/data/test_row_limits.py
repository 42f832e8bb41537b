"""What limits a row when no limit is set, and how the plan learns the rows' lengths."""

import json
import re

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.launch.launcher import config_for
from flows.launch.prepare import prepare
from flows.launch.resuming import forked_config
from flows.launch.row_lengths import measured_rows
from flows.plan.hardware import embedded_hardware, plan_for
from stages.chat.tokens import Chat
from stages.data import intake
from tests.chat.support import folder_for, real_template
from tests.data.support import chat, examples, load, prompts, saved
from tests.data.test_tokens import command
from tests.support.in_process import Interrupted, resume, run, stop_at, tiny

MODEL = "random:llama"  # a token is a byte, and it has 2,048 positions


def rows_of(tmp_path, *lengths, name="rows.jsonl"):
    return saved(tmp_path / name, [{"prompt": "p" * length, "completion": "c"} for length in lengths])


def lengths_of(data):
    return list(map(len, prompts(data)))


@pytest.mark.parametrize("workflow", ["grpo", "sft", "evaluate"])
def test_with_no_limit_only_the_positions_count_and_a_longer_row_is_refused(tmp_path, workflow):
    data = load(rows_of(tmp_path, 5, 1500), f"workflow={workflow}", model=MODEL)
    assert (lengths_of(data), data.notes) == ([5, 1500], [])
    with pytest.raises(Refusal, match=r"(?s)2048 positions .*rows.jsonl, line 2 .*data.overlong=drop"):
        load(rows_of(tmp_path, 5, 3000), f"workflow={workflow}", model=MODEL)
    assert lengths_of(load(tmp_path / "rows.jsonl", f"workflow={workflow}", "data.overlong=drop", model=MODEL)) == [5]


def test_a_limit_on_prompts_drops_no_row_for_its_response(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"prompt": "p", "completion": "c" * size} for size in (1, 3000)])
    with pytest.raises(Refusal, match="line 2"):
        load(file, "workflow=sft", "data.max_prompt_tokens=10", model=MODEL)


@pytest.mark.parametrize("limit", [("data.max_prompt_tokens=10",), ("workflow=sft", "data.max_tokens=10")])
def test_held_out_rows_stay_whole_unless_the_user_says_otherwise(tmp_path, limit):
    file = rows_of(tmp_path, 5, 50)
    assert lengths_of(load(file, *limit, model=MODEL)) == [5]
    assert lengths_of(load(file, *limit, model=MODEL, held_out=True)) == [5, 50]
    assert lengths_of(load(file, *limit, "data.overlong=drop", model=MODEL, held_out=True)) == [5]


def test_an_evaluation_alone_neither_drops_rows_nor_ignores_a_limit(tmp_path):
    with pytest.raises(Refusal, match=r"(?s)data.max_prompt_tokens=10.*line 2.*data.overlong"):
        load(rows_of(tmp_path, 5, 50), "workflow=evaluate", "data.max_prompt_tokens=10", model=MODEL, held_out=True)


def test_a_long_row_is_measured_however_late_it_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "ROWS_MEASURED", 2)
    monkeypatch.setattr(intake, "BLOCK_ROWS", 2)
    measured = load(rows_of(tmp_path, 4, 6, 9, 1500, 1200), model=MODEL).lengths
    assert (measured.prompt, measured.mean_prompt, measured.longest_row[-6:]) == (1500, 5, "line 4")
    assert load(rows_of(tmp_path, 4, 6, 90), model=MODEL).lengths.prompt >= 90


@pytest.mark.parametrize(
    ("workflow", "row"),
    [
        ("grpo", lambda text: {"prompt": text}),
        ("grpo", lambda text: {"prompt": chat(*[text[:2000]] * 2000, "Q")}),
        ("sft", lambda text: {"prompt": "Q", "completion": text}),
        ("sft", lambda text: {"messages": chat("Q", text, "Q", "A")}),
        ("dpo", lambda text: {"prompt": chat(text), "chosen": "A", "rejected": text}),
    ],
)
def test_a_huge_row_is_refused_or_cut_without_being_tokenised_whole(tmp_path, monkeypatch, workflow, row):
    sizes, encode, ids = [], Chat._encode, Chat.ids
    monkeypatch.setattr(Chat, "_encode", lambda *args: sizes.extend(map(len, args[2])) or encode(*args))
    monkeypatch.setattr(Chat, "ids", lambda *args: sizes.append(len(args[1])) or ids(*args))
    pytest.importorskip("torch")  # with it, the tokenizer is in this process
    file, model = saved(tmp_path / "a.jsonl", [row("word " * 800_000)]), folder_for(tmp_path / "model", None)
    with pytest.raises(Refusal, match=r"line 1 \(over \d+ tokens\)"):
        load(file, f"workflow={workflow}", model=model)
    assert len(examples(load(file, f"workflow={workflow}", "data.overlong=truncate", model=model))) == 1
    assert 0 < max(sizes) < 300_000


@pytest.mark.slow
def test_a_row_that_no_cut_makes_fit_is_a_bad_row_in_the_tokenizers_own_process(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"prompt": "Q", "system": "s" * size} for size in (5, 3000)])
    settings = [f"runtime.data_path={file}", f"models.policy.path={folder_for(tmp_path / 'model', None)}"]
    assert "line 2: no text of it is left" in command(*settings, "data.overlong=truncate", "data.bad_rows=skip").stderr


def test_the_longest_response_is_measured_apart_from_the_longest_row(tmp_path):
    rows = [{"prompt": "p" * prompt, "completion": "c" * response} for prompt, response in ((900, 9), (5, 99))]
    config = tiny(tmp_path, "workflow=sft", f"runtime.data_path={saved(tmp_path / 'a.jsonl', rows)}")
    config.row_lengths = measured_rows(config, may_download=False)
    assert (config.longest_sample, config.longest_response) == (910, 100)  # each with EOS


def test_a_plan_has_room_for_the_longest_row_or_says_what_it_assumes(tmp_path):
    def planned(*settings):
        config = tiny(tmp_path, *settings)
        config.row_lengths = measured_rows(config, may_download=False)
        estimate = plan_for(config).estimate
        return estimate.models["policy"]["kv_cache"], estimate.lengths

    short, long = (planned(f"runtime.data_path={rows_of(tmp_path, 5, size)}") for size in (100, 1500))
    assumed = planned("runtime.data_path=owner/name")
    assert short[0] < assumed[0] < long[0]
    assert re.search(r"1,500 tokens, as measured .*line 2", long[1])
    assert "1,024 tokens, which is assumed" in assumed[1]
    held_out = f"runtime.eval_data_path={rows_of(tmp_path, 1500)}"
    assert planned(held_out, "data.max_prompt_tokens=20")[0] == long[0]


def test_a_row_that_outgrows_the_memory_is_named_with_settings_that_fit(tmp_path):
    def peak(size):
        config = tiny(tmp_path, f"data.max_prompt_tokens={size}")
        return max(one.total for one in plan_for(config).estimate.peaks["train"].values())

    def launched(*settings):
        config = tiny(tmp_path / "run", f"cluster.gpu_memory_gb={peak(200) / 2**30}", *settings)
        with prepare(config, embedded_hardware(config)) as prepared:
            return len(prepared.data)

    assert launched(f"runtime.data_path={rows_of(tmp_path, 5, 50)}") == 2  # what is only assumed would not fit
    data = f"runtime.data_path={rows_of(tmp_path, 5, 1400, 50)}"
    with pytest.raises(Refusal, match=r"(?s)does not fit.*rows.jsonl, line 2, has 1,400 tokens") as refusal:
        launched(data)
    assert launched(data, *re.search("do not fit: (.*)", str(refusal.value))[1].split()) == 2


@pytest.mark.slow
def test_a_resume_has_the_same_sizes_and_asks_for_the_encoding_that_gives_its_rows(tmp_path):
    file = saved(tmp_path / "rows.txt", ("München\n" + "p" * 1100).encode("cp1252"))
    folder, sizes = tmp_path / "run", set()

    def before_step(schedule, step):
        sizes.add(schedule.loop.resources.config.longest_sample)

    settings = ("workflow=sft", "runtime.num_episode=2", f"runtime.data_path={file}", "data.encoding=cp1252")
    with pytest.raises(Interrupted):
        run(folder, *settings, before_step=lambda *at: before_step(*at) or stop_at(2, "policy_update")(*at))
    with pytest.raises(Refusal, match=r"line 1: the byte 0xFC .*data\.encoding"):
        resume(folder, "data.encoding=null")  # as a run has it whose code page was guessed
    with pytest.raises(Refusal, match=r"(?s)has changed since .*data\.encoding"):
        resume(folder, "data.encoding=mac_roman")
    assert resume(folder, "data.encoding=cp1252", before_step=before_step).finished_episodes() == 2
    assert sizes == {1101}


def test_an_experiments_held_out_rows_and_limits_are_for_its_own_data(tmp_path):
    file = rows_of(tmp_path, 5)

    def of_the_data(config):
        return config.runtime.eval_data_path, config.data.max_prompt_tokens, config.data.eval_limit

    shipped = load_config(["+experiment=lora_24gb"])
    assert of_the_data(shipped) == ("openai/gsm8k:main", 512, 256)
    assert of_the_data(config_for(shipped, ["Why rain?"], None, None)) == (None, None, None)
    for name in ("tiny", "lora_24gb", "llama8b", "evaluate"):
        assert of_the_data(load_config([f"+experiment={name}", f"runtime.data_path={file}"])) == (None, None, None)
    assert load_config(["+experiment=llama8b", "runtime.data_path=me/mine"]).runtime.eval_data_path == "me/mine"

    typed = ["runtime.eval_data_path=openai/gsm8k:main", "data.max_prompt_tokens=512"]
    assert of_the_data(load_config(["+experiment=gsm8k", f"runtime.data_path={file}", *typed]))[1] == 512
    own = {"defaults": [{"experiment": "gsm8k"}, "_self_"], "runtime": {"data_path": str(file)}}
    saved(tmp_path / "mine.yaml", json.dumps(own | {"data": {"max_prompt_tokens": 512}}))
    assert of_the_data(load_config([], config_path=str(tmp_path), config_name="mine")) == (None, 512, None)


@pytest.mark.slow
def test_a_fork_onto_the_users_data_leaves_the_built_in_held_out_rows(tmp_path):
    parent = run(tmp_path / "parent", "workflow=sft", "runtime.num_episode=2").path
    data = [f"runtime.data_path={rows_of(tmp_path, 5)}"]
    assert forked_config(str(parent), str(tmp_path / "fork"), None, data).runtime.eval_data_path is None
    assert forked_config(str(parent), str(tmp_path / "fork")).runtime.eval_data_path == "builtin:tiny_eval"


@pytest.mark.slow
def test_the_commands_count_and_show_a_rollouts_tools(tmp_path):
    model = folder_for(tmp_path / "model", real_template("qwen2_5"))
    settings = ["+experiment=calculator", f"models.policy.path={model}", f"runtime.data_path={rows_of(tmp_path, 5)}"]
    assert re.search(r'prompt: .*"name": "calculator".*ppppp', command(*settings).stdout)
    row = json.loads(command(*settings, "data.preview=jsonl").stdout)
    for limit in ("null", 100):
        config = load_config([*settings, f"data.max_prompt_tokens={limit}"])
        config.row_lengths = measured_rows(config, may_download=False)
        assert config.longest_prompt >= len(row["prompt_ids"]) > 500
