"""`data.train_on` and `data.max_tokens`, from the file to the batch."""

import json

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for
from tests.chat.support import PLAIN, folder_for, real_template, say, tokenizer_for
from tests.chat.test_dialogues import CALLING, MARKED, REASONED, TALK
from tests.chat.test_real_templates import NAMES
from tests.data.support import chat, examples, load, saved
from tests.data.test_tokens import command

ALL = ("workflow=sft", "data.train_on=all")


def loaded(tmp_path, rows, *settings, template=PLAIN):
    return load(saved(tmp_path / "rows.jsonl", rows), *settings, model=folder_for(tmp_path / "model", template))


def trained_texts(data, template=PLAIN):
    batch, tokenizer = data.batch(range(len(data))), tokenizer_for(template)
    return [tokenizer.decode(ids[mask]) for ids, mask in zip(batch["response_ids"], batch["loss_mask"], strict=True)]


@pytest.mark.parametrize("template", [PLAIN, MARKED])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": TALK},
        {"messages": [*TALK, say("user", "Thanks.")]},
        {"messages": [*TALK, say("user", "More?"), say("assistant", "No.", weight=0)]},
        {"conversations": [{"from": ("human", "gpt")[at % 2], "value": one["content"]} for at, one in enumerate(TALK)]},
        {"prompt": TALK[:1], "completion": TALK[1:]},
        {"prompt": "Hi, é", "messages": [*TALK, say("user", "Thanks.")]},
        {"query": "Why rain?", "response": "Clouds burst.", "history": [["Hi, é", "Ahoy ü."]]},
        {"instruction": "Why rain?", "output": "Clouds burst.", "history": [["Hi, é", "Ahoy ü."]]},
    ],
)
def test_every_layout_trains_every_turn_by_default(tmp_path, row, template):
    data = loaded(tmp_path, [row], "workflow=sft", template=template)
    assert (trained_texts(data, template), data.notes) == (["Ahoy ü.<|done|>Clouds burst.<|done|>"], [])


def test_plain_text_is_as_without_the_setting(tmp_path):
    assert trained_texts(loaded(tmp_path, [{"prompt": "a", "completion": "b"}], *ALL)) == ["b</s>"]


@pytest.mark.parametrize("template", [PLAIN, MARKED])
@pytest.mark.parametrize(
    ("row", "setting", "trained"),
    [
        ({"messages": chat(*"abcdef")}, "auto", "bdf"),
        ({"messages": chat(*"abcdef")}, "last", "f"),
        ({"prompt": chat(*"abcde"), "completion": [say("assistant", "f")]}, "auto", "f"),
        ({"prompt": chat(*"abcde"), "completion": "f"}, "all", "bdf"),
        ({"prompt": chat(*"abc"), "completion": chat(*"abcdef")[3:]}, "auto", "df"),
        *(
            ({"messages": [say("user", "a"), say("assistant", "b", **{switch: off}), *chat(*"cdef")]}, "auto", "df")
            for switch, off in (("weight", 0), ("train", False), ("loss", False), ("loss_weight", 0.0))
        ),
    ],
)
def test_the_data_or_the_user_may_mark_fewer_turns(tmp_path, template, row, setting, trained):
    data = loaded(tmp_path, [row], "workflow=sft", f"data.train_on={setting}", template=template)
    assert trained_texts(data, template) == ["".join(f"{turn}<|done|>" for turn in trained)]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name != "qwen3")) for name in NAMES])
def test_by_default_every_turn_counts_under_each_template_of_trl(tmp_path, name):
    dialogue = [TALK[0], say("assistant", "<think>\nGreet.\n</think>\n\nAhoy."), *TALK[2:]]
    rows, template = [{"messages": dialogue}, {"messages": TALK[:2]}], real_template(name)
    trained = "".join(trained_texts(loaded(tmp_path, rows, "workflow=sft", template=template), template))
    assert [trained.count(part) for part in ("Greet.", "Ahoy", "Clouds burst.", "Why rain?")] == [1, 2, 1, 0]


def test_the_sequences_of_a_split_dialogue_are_one_sample(tmp_path):
    rows = [{"messages": REASONED, "topic": "rain"}, {"messages": TALK[:2]}]
    batch = loaded(tmp_path, rows, *ALL, template=real_template("qwen3")).batch([1, 0])
    assert batch["sample_id"].tolist() == batch["group_id"].tolist() == [0, 1, 1]
    assert [len(prompt) for prompt in batch["prompt"]] == [1, 1, 3]
    assert ["Greet." in text for text in batch["response"]] == [False, True, False]
    assert [row.get("topic") for row in batch["row"]] == [None, "rain", "rain"]


def test_a_call_that_the_template_would_lose_is_refused_by_name(tmp_path):
    with pytest.raises(Refusal, match=r"line 1: .*no place for its 'tool_calls'"):
        loaded(tmp_path, [{"messages": CALLING}], *ALL)


@pytest.mark.parametrize("template", [PLAIN, MARKED])
@pytest.mark.parametrize(("limit", "kept"), [(150, 3), (119, 2), (80, 2), (79, 1), (35, 1)])
def test_truncation_keeps_the_first_turns(tmp_path, template, limit, kept):
    turns = [letter * 10 + "." for letter in "abcdef"]  # with its frame, an exchange has 40 tokens
    turns[::2] = [text[:-1] for text in turns[::2]]
    settings = (*ALL, f"data.max_tokens={limit}", "data.overlong=truncate")
    data = loaded(tmp_path, [{"messages": chat(*turns)}], *settings, template=template)
    batch = data.batch([0])
    assert batch["prompt_ids"].lengths + batch["response_ids"].lengths <= limit
    assert [answer[0] for answer in trained_texts(data, template)[0].split("<|done|>")[:-1]] == list("bdf"[:kept])


@pytest.mark.parametrize("workflow", ["sft", "dpo", "reward_model"])
def test_max_tokens_limits_the_whole_sample(tmp_path, workflow):
    sizes = [(1500, 99), (99, 1500), (800, 800)]  # each with EOS
    rows = [{"prompt": "p" * prompt, "chosen": "c" * response, "rejected": "r"} for prompt, response in sizes]

    def kept(*settings):
        data = loaded(tmp_path, [*rows, rows[0] | {"prompt": "p"}], f"workflow={workflow}", *settings, template=None)
        return [len(example.prompt) for example in examples(data)], "".join(data.notes)

    assert kept() == ([1500, 99, 800, 1], "")
    assert kept("data.max_prompt_tokens=1024")[0] == [99, 800, 1]
    assert kept("data.max_prompt_tokens=1024", "data.max_tokens=2000")[0] == [99, 800, 1]
    assert kept("data.max_tokens=1600", "data.max_prompt_tokens=100")[0] == [99, 1]
    prompts, notes = kept("data.max_tokens=1600")
    assert prompts == [1500, 99, 1]
    assert "Dropped 1 of 4 rows longer than 1600 tokens (data.max_tokens)" in notes
    assert kept("data.max_tokens=9999") == ([1500, 99, 800, 1], "")


def test_the_plan_counts_on_the_longest_sample():
    def peak(*settings):
        config = load_config(["+experiment=sft", "runtime.max_tokens_per_pass=1", *settings])
        return max(peak.total for peak in plan_for(config).estimate.peaks["train"].values())

    assert peak("data.max_tokens=100") < peak("data.max_tokens=1000")


@pytest.mark.parametrize(
    "settings", [("workflow=dpo", "data.train_on=all"), ("workflow=grpo", "data.train_on=all"), ("data.max_tokens=99",)]
)
def test_a_workflow_that_would_ignore_one_refuses_it(settings):
    name = settings[-1].partition("=")[0]
    with pytest.raises(Refusal, match=name):
        plan_for(load_config(settings))
    with pytest.raises(Refusal, match=name):
        load("builtin:tiny_train", *settings)


@pytest.mark.slow
def test_the_command_shows_what_counts(tmp_path):
    template = real_template("qwen3")
    file = saved(
        tmp_path / "rows.jsonl", [{"messages": CALLING[:4], "tools": CALLING[0]["tools"]}, {"messages": REASONED}]
    )
    settings = [*ALL, f"runtime.data_path={file}", f"models.policy.path={folder_for(tmp_path / 'model', template)}"]
    shown = command(*settings).stdout
    assert "sequence 2 of 2, tokens, trained on: '<think>' '\\n' 'V'" in shown
    assert "Tokens of a dialogue that are trained on" in shown
    row = json.loads(command(*settings, "data.preview=jsonl").stdout.splitlines()[0])
    counted = [
        token
        for sequence in (*row["earlier_sequences"], row)
        for token, counts in zip(sequence["response_ids"], sequence["loss_mask"], strict=True)
        if counts
    ]
    text = tokenizer_for(template).decode(counted)
    assert [part in text for part in ("tide_table", "Before dusk.", "Ebb")] == [True, True, False]
