"""`data.train_on` and `data.max_tokens`, from the file to the batch."""

import json

import pytest

from conf.errors import Refusal
from conf.load import load_config
from flows.plan.hardware import plan_for
from tests.chat.support import PLAIN, folder_for, real_template, say, tokenizer_for
from tests.chat.test_dialogues import CALLING, MARKED, REASONED, TALK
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
        {"instruction": "Why rain?", "output": "Clouds burst.", "history": [["Hi, é", "Ahoy ü."]]},
    ],
)
def test_every_layout_trains_the_same_turns(tmp_path, row, template):
    data = loaded(tmp_path, [row], *ALL, template=template)
    assert (trained_texts(data, template), data.notes) == (["Ahoy ü.<|done|>Clouds burst.<|done|>"], [])


def test_plain_text_is_as_without_the_setting(tmp_path):
    assert trained_texts(loaded(tmp_path, [{"prompt": "a", "completion": "b"}], *ALL)) == ["b</s>"]


def test_by_default_a_warning_counts_the_turns_left_out(tmp_path):
    rows = [{"messages": chat(*"abcdef")}, {"messages": chat(*"ab")}, {"messages": chat(*"abcd")}]
    data = loaded(tmp_path, rows, "workflow=sft")
    assert trained_texts(data) == ["f<|done|>", "b<|done|>", "d<|done|>"]
    (note,) = data.notes
    assert note.startswith("3 of 6 turns of the assistant are not trained on")
    assert "data.train_on=all" in note
    assert loaded(tmp_path, rows[1:2], "workflow=sft").notes == loaded(tmp_path, rows, "workflow=grpo").notes == []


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

    assert kept()[0] == [1]
    assert kept("sampling.max_new_tokens=576")[0] == [99, 1]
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
