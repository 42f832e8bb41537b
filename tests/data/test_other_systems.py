"""Other systems' layouts of one dialogue with tools, each held to what transformers renders from the plain layout."""

import json

import pytest

from conf.errors import Refusal
from tests.chat.support import folder_for, real_template, say, tokenizer_for
from tests.data.support import chat, examples, load, saved

SCHEMA = {"name": "wind", "description": "Wind.", "parameters": {"type": "object", "properties": {"at": {}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALLS = [{"name": "wind", "arguments": {"at": "pier", "gusts": None}}, {"name": "wind", "arguments": {"height": 9}}]
TOOL_CALLS = [{"type": "function", "function": call} for call in CALLS]
SYSTEM, ASK, ANSWER = say("system", "Be brief."), say("user", "Sail?"), say("assistant", "Yes.")


def plain(text="", calls=TOOL_CALLS):
    return [SYSTEM, ASK, say("assistant", text, tool_calls=calls), say("tool", "Calm"), ANSWER]


def share_gpt(calling):
    turns = [("human", "Sail?"), ("function_call", calling), ("observation", "Calm"), ("gpt", "Yes.")]
    conversations = [{"from": who, "value": text} for who, text in turns]
    return {"conversations": conversations, "system": "Be brief.", "tools": json.dumps([SCHEMA])}


def swift(*calling):
    return {"messages": [SYSTEM, ASK, *calling, say("tool_response", "Calm"), ANSWER], "tools": json.dumps(TOOLS)}


def in_parts(role, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


OLD_CALL = say("assistant", None, function_call=CALLS[0] | {"arguments": json.dumps(CALLS[0]["arguments"])})
LAYOUTS = {
    "ShareGPT": (share_gpt(json.dumps(CALLS[0])), plain(calls=TOOL_CALLS[:1])),
    "messages as JSON text": ({"messages": json.dumps(plain()), "tools": TOOLS}, plain()),
    "exchanges and a system_prompt": (
        {"conversation": [{"human": "Sail?", "assistant": "Yes."}], "system_prompt": "Be brief.", "tools": TOOLS},
        [SYSTEM, ASK, ANSWER],
    ),
    "a chat program's name": (
        {"conversations": [{"from": "human", "value": "Sail?"}, {"from": "chatgpt", "value": "Yes."}], "tools": TOOLS},
        [ASK, ANSWER],
    ),
    "a list of calls": (share_gpt(json.dumps(CALLS)), plain()),
    "reasoning first": (share_gpt(f"<think>\nHm.\n</think>\n\n{json.dumps(CALLS)}"), plain("<think>\nHm.\n</think>")),
    "calls in tags": (share_gpt(f"Wait.\n<tool_call>\n{json.dumps(CALLS)}\n</tool_call>"), plain("Wait.")),
    "ms-swift": (swift(*(say("tool_call", json.dumps(call)) for call in CALLS)), plain()),
    "ms-swift with text": (
        swift(say("assistant", "Wait."), *(say("tool_call", str(call)) for call in CALLS)),
        plain("Wait."),
    ),
    "parts under value": (
        {
            "messages": [
                *(in_parts("system", ("text", "Be brief.")), in_parts("user", ("text", "Sail?"))),
                in_parts("assistant", ("text", "Wait."), *(("tool_call", json.dumps(call)) for call in CALLS)),
                *(in_parts("tool", ("text", "Calm")), in_parts("assistant", ("text", "Yes."))),
            ],
            "tools": json.dumps(TOOLS),
        },
        plain("Wait."),
    ),
    "functions": (
        {"messages": [SYSTEM, ASK, OLD_CALL, say("function", "Calm"), ANSWER], "functions": [SCHEMA]},
        plain(calls=TOOL_CALLS[:1]),
    ),
    "tool_defs": ({"messages": plain(), "tool_defs": TOOLS}, plain()),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return folder_for(tmp_path_factory.mktemp("model"), real_template("qwen2_5"))


def assert_reads_as(file, model, messages):
    batch, tokenizer = load(file, "workflow=sft", model=model).batch([0]), tokenizer_for(real_template("qwen2_5"))
    whole = tokenizer.decode([*batch["prompt_ids"][0], *batch["response_ids"][0]])
    assert whole + "\n" == tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    trained = tokenizer.decode(batch["response_ids"][0][batch["loss_mask"][0]])
    assert ["pier" in trained, "Calm" in trained, "Yes." in trained] == ["pier" in whole, False, True]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_templates_own_calls_and_tools(tmp_path, model, name):
    row, messages = LAYOUTS[name]
    assert_reads_as(saved(tmp_path / "a.jsonl", [row]), model, messages)


@pytest.mark.parametrize("form", ["parquet", "arrow", "hub"])
@pytest.mark.parametrize("typed", ["messages", "arguments"])
def test_the_json_type_of_datasets_gives_the_rows_back(tmp_path, model, monkeypatch, form, typed):
    import datasets
    from datasets import Json, List, Value

    calls = List({"type": Value("string"), "function": {"name": Value("string"), "arguments": Json()}})
    message = {"role": Value("string"), "content": Value("string"), "tool_calls": calls}
    features = datasets.Features(messages=List(Json() if typed == "messages" else message), tools=List(Json()))
    data = datasets.Dataset.from_list([{"messages": plain(), "tools": TOOLS}], features=features)
    folder = tmp_path / "set"
    if form == "arrow":
        data.save_to_disk(folder)
    else:
        data.to_parquet(folder / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert_reads_as(f"hub:{folder}" if form == "hub" else folder, model, plain())


@pytest.mark.parametrize(
    "calling", ["wind(at='pier')", '{"arguments": {}}', '{"name": "wind", "args": {"at": 1}}', "[]"]
)
def test_a_calling_turn_that_holds_no_call_is_refused(tmp_path, calling):
    with pytest.raises(Refusal, match=r"line 1: .*call"):
        load(saved(tmp_path / "a.jsonl", [share_gpt(calling)]), "workflow=sft")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "good"), "rejected_response": "bad"},
        {"messages": chat("Q", "good"), "rejected_messages": chat("Q", "bad")},
        {"chosen_messages": chat("Q", "good"), "rejected_messages": chat("Q", "bad")},
        {"query": chat("Q"), "response": "good", "rejected_response": "bad"},
    ],
)
def test_pairs_of_ms_swift_and_llama_factory(tmp_path, row):
    (pair,) = examples(load(saved(tmp_path / "a.jsonl", [row]), "workflow=dpo"))
    assert (pair.prompt, pair.responses) == (chat("Q"), ("good", "bad"))


def test_a_column_that_only_shares_a_name_with_tools_is_left_to_the_reward(tmp_path):
    row = {"prompt": "Fix it.", "functions": [{"name": "main", "lines": 3}], "tools": "[a hammer]"}
    (example,) = examples(load(saved(tmp_path / "a.jsonl", [row])))
    assert {"prompt": example.prompt, **example.row} == row
