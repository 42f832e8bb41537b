"""Rows with reasoning, tool calls and template arguments, from the file to the tokens."""

import json
import re
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import processors

from conf.errors import Refusal
from stages.chat.template import Template, TemplateOptions
from stages.chat.tokens import Chat
from tests.chat.support import PLAIN, call, chat_for, folder_for, real_template, say, tokenizer_for
from tests.data.support import examples, load, saved
from tests.data.test_tokens import command

WHOLE = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}",
)
SWITCHED = PLAIN + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
ASK, ANSWER = say("user", "Q"), say("assistant", "A")
TOOLS = [{"type": "function", "function": {"name": "tide_table", "parameters": {}}}]


def tokens(tmp_path, template, rows, *settings, column="response_ids"):
    """The text of a column of token ids."""
    file = rows if not isinstance(rows, list) else saved(tmp_path / "rows.jsonl", rows)
    data = load(file, *settings, model=folder_for(tmp_path / f"model-{len(template)}", template))
    return [tokenizer_for(template).decode(ids) for ids in data.batch(range(len(data)))[column]]


@pytest.mark.parametrize(
    ("turn", "taught"),
    [
        (say("assistant", "A", reasoning_content="R"), "<think>R</think>A"),
        (say("assistant", "A", thinking="R"), "<think>R</think>A"),
        (say("assistant", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]), "<think>R</think>A"),
        (say("assistant", "A", tool_calls=[call("f", {"x": None})]), 'A<call>f{"x": null}</call>'),
        (say("assistant", None, tool_calls=[call("f", '{"x":1}')]), '<call>f{"x": 1}</call>'),
        (say("assistant", None, tool_calls=[{"name": "f", "arguments": {}}]), "<call>f{}</call>"),
        (say("assistant", None, function_call={"name": "f", "arguments": "{}"}), "<call>f{}</call>"),
        (say("assistant", None, refusal="No."), "No."),
        (say("model", "A", tool_calls=[], weight=1), "A"),
    ],
)
def test_a_turn_is_trained_on_whole(tmp_path, turn, taught):
    assert tokens(tmp_path, WHOLE, [{"messages": [ASK, turn]}], "workflow=sft") == [taught + "<|done|>"]


def test_two_calls_are_a_pair_that_differs_also_from_parquet(tmp_path):
    chosen, rejected = (say("assistant", "", tool_calls=[call("f", {key: 1})]) for key in "xy")
    rows = [
        {"prompt": [ASK], "chosen": [one], "rejected": [other]}
        for one, other in ((chosen, rejected), (rejected, chosen))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    expected = [f'<call>f{{"{key}": 1}}</call><|done|>' for key in "xyyx"]
    for source in (rows, tmp_path / "rows.parquet"):
        for workflow in ("dpo", "reward_model"):
            assert tokens(tmp_path, WHOLE, source, f"workflow={workflow}") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK, say("assistant", "A", reasoning_content="R")]}, "no place for its 'reasoning_content'"),
        ({"messages": [ASK, say("assistant", "", tool_calls=[call()])]}, "no place for its 'tool_calls'"),
        ({"messages": [ASK, say("assistant", "", tool_calls=[call()]), say("tool", "T"), ANSWER]}, "'tool_calls'"),
        ({"messages": [ASK, ANSWER], "tools": TOOLS}, "no place for its 'tools'"),
        ({"messages": [ASK, say("assistant", "", tool_calls=[call("f", "{x")])]}, "'arguments' is not JSON"),
        ({"messages": [ASK, ANSWER], "label": False}, "'label' is false"),
        ({"messages": [ASK, say("assistant", "A", weight=0)]}, "'weight' off"),
        ({"messages": [ASK, ANSWER], "audio": "a.wav"}, "'audio'"),
        ({"messages": [say("user", "Q", images=["a.png"]), ANSWER]}, "a.png' cannot be read"),
        ({"messages": [say("user", [{"image_url": "a.png"}]), ANSWER]}, "a.png' cannot be read"),
        ({"messages": [ASK, say("assistant", [{"type": "text", "words": "A"}])]}, "no 'text'"),
        ({"messages": [ASK, say("assistant", "A", weight=0.5)]}, "0.5 as its 'weight'"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "'label' is 0.*data.response_key"),
        ({"messages": [ASK, ANSWER], "kto_tag": False}, "'kto_tag' is false"),
        ({"messages": [say("user", "Q", functions=TOOLS), ANSWER]}, "no place for its 'functions'"),
        ({"prompt": "Q", "completion": "A", "tool_defs": TOOLS}, "no place for its 'tools'"),
        ({"messages": [ASK, ANSWER], "chat_template_kwargs": {"tokenize": True}}, "'tokenize'"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(tmp_path, row, cause):
    with pytest.raises(Refusal, match=f"line 1: .*{cause}"):
        tokens(tmp_path, PLAIN, [row], "workflow=sft")


def test_a_call_beside_text_in_the_prompt_is_not_dropped(tmp_path):
    turns = [ASK, say("assistant", "Checking.", tool_calls=[call()]), say("tool", "T"), ANSWER]
    with pytest.raises(Refusal, match="no place for its 'tool_calls'"):
        tokens(tmp_path, PLAIN, [{"messages": turns}], "workflow=sft")


def test_a_template_may_leave_out_the_name_of_a_call_in_the_prompt(tmp_path):
    calling = say("assistant", None, tool_calls=[call("f", '{"port": "north"}')], weight=0)
    rows = [{"messages": [ASK, calling, say("tool", "T"), ANSWER]}]
    nameless = WHOLE.replace("{{ c.function.name }}", "")
    assert '<call>{"port": "north"}</call>' in tokens(tmp_path, nameless, rows, "workflow=sft", column="prompt_ids")[0]


@pytest.mark.parametrize("written", ["", "{{ c.function.arguments | list }}", "{{ c.function.arguments.port }}"])
@pytest.mark.parametrize(("after", "workflow"), [([], "sft"), ([say("tool", "T")], "grpo")])
def test_a_template_that_loses_arguments_is_refused(tmp_path, written, after, workflow):
    calling = say("assistant", None, tool_calls=[call("f", {"port": "north", "day": 17})])
    lossy = WHOLE.replace("{{ c.function.arguments | tojson }}", written)
    with pytest.raises(Refusal, match=r"line 1: .*leaves out arguments of its call of 'f'"):
        tokens(tmp_path, lossy, [{"messages": [ASK, calling, *after]}], f"workflow={workflow}")


def test_the_clock_holds_for_a_format_that_a_row_gives(tmp_path):
    rows = [{"prompt": [ASK], "chat_template_kwargs": {"style": "%B of %Y"}}]
    template, time = "{{ strftime_now(style) }}:{{ messages[0].content }}", "data.template_time=2024-02-29"
    assert tokens(tmp_path, template, rows, time, column="prompt_ids") == ["February of 2024:Q"]


def test_a_message_that_the_template_skips_is_refused(tmp_path):
    skipping = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(Refusal, match="leaves out its 'system' message"):
        tokens(tmp_path, skipping, [{"prompt": "Q"}], "data.system_prompt=S")


def test_hidden_reasoning_is_trained_on_all_the_same_and_that_is_said(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"messages": [ASK, say("assistant", "<think>\nR\n</think>A")]}])
    template = real_template("deepseek_r1_distill")
    assert tokens(tmp_path, template, file, "workflow=sft")[0].startswith("R\n</think>A")
    assert "hides their reasoning" in load(file, "workflow=sft", model=folder_for(tmp_path / "m", template)).notes[0]


def test_a_rows_template_arguments_outweigh_the_settings(tmp_path):
    rows = [
        {"prompt": [ASK], "chat_template_kwargs": given}
        for given in (None, {"enable_thinking": True}, '{"enable_thinking": false}')
    ]
    for setting, expected in (
        ([], [False, False, True]),
        (["data.template_args.enable_thinking=false"], [True, False, True]),
    ):
        prompts = tokens(tmp_path, SWITCHED, rows, *setting, column="prompt_ids")
        assert [prompt.endswith("</think>") for prompt in prompts] == expected


def test_truncation_keeps_a_rows_arguments_and_cuts_reasoning(tmp_path):
    row = {"prompt": [ASK, say("assistant", "A" * 99), ASK], "chat_template_kwargs": {"enable_thinking": False}}
    limits = ("data.overlong=truncate", "data.max_prompt_tokens=40")
    assert tokens(tmp_path, SWITCHED, [row], *limits, column="prompt_ids")[0].endswith("</think>")
    row = {"messages": [ASK, say("assistant", "A", reasoning_content="R" * 99)]}
    (taught,) = tokens(tmp_path, WHOLE, [row], "workflow=sft", *limits, "data.max_tokens=50")
    assert 10 < taught.count("R") < 40


@pytest.mark.parametrize(
    ("row", "setting", "cause"),
    [
        ([ASK], "data.template_args.enable_thinkng=false", "enable_thinkng would do nothing"),
        ([ASK], "data.template_args.tokenize=true", "set by Rota"),
        ("Q", "data.template_args.enable_thinking=false", "plain text"),
        ([ASK], "data.chat_template=missing.jinja", "cannot be read"),
        ([ASK], "data.chat_template='{{ messages'", "does not render"),
        ([ASK], "data.template_time=soon", "Write it as"),
    ],
)
def test_a_template_setting_with_no_effect_is_refused(tmp_path, row, setting, cause):
    with pytest.raises(Refusal, match=cause):
        tokens(tmp_path, SWITCHED, [{"prompt": row}], setting)


def test_another_template_and_its_clock(tmp_path):
    file = saved(tmp_path / "t.jinja", "\ufeff{{ strftime_now('%d %b') }}:{{ messages[0].content }}")
    settings = (f"data.chat_template={file}", "data.template_time=2024-02-29")
    assert tokens(tmp_path, PLAIN, [{"prompt": [ASK]}], *settings, column="prompt_ids") == ["29 Feb:Q"]


def test_a_role_and_a_field_that_the_template_does_not_know_are_named(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"prompt": [say("usr", "Q", mood="glad")]}])
    assert re.search("'mood'.*'usr'", " ".join(load(file, model=folder_for(tmp_path / "model", PLAIN)).notes))


def test_plain_prompts_for_a_chat_model_get_a_hint(tmp_path):
    file, model = saved(tmp_path / "a.jsonl", [{"prompt": "Q"}]), folder_for(tmp_path / "model", PLAIN)
    assert "data.as_chat=true" in load(file, model=model).notes[0]
    assert not load(file, "data.as_chat=true", model=model).notes


def test_a_tokenizers_own_eos_does_not_end_a_prompt():
    tokenizer = tokenizer_for(None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    chat = Chat(tokenizer)
    assert tokenizer.decode(chat.encode_prompts(["Q"])[0]) == "Q"
    assert [tokenizer.decode(ids) for ids in chat.encode_exchanges(["Q"], ["A"])[0]] == ["Q", "A</s>"]


def test_a_token_that_spans_prompt_and_response_leaves_the_prompt_as_generation_sees_it():
    chat = chat_for(real_template("qwen3_5_think"))
    chat.tokenizer.add_tokens(["\n\n"])
    ((start, end),) = chat.encode_exchanges([[ASK]], ["A"])
    assert start == chat.tokenizer.apply_chat_template([ASK], add_generation_prompt=True)["input_ids"]
    assert chat.tokenizer.decode(end) == "\n</think>\n\nA<|im_end|>"


def test_a_row_with_a_token_beyond_the_embedding_is_refused(tmp_path):
    model = folder_for(tmp_path / "model", None, special=["<new>"])
    saved(tmp_path / "model" / "config.json", '{"vocab_size": 260}')
    with pytest.raises(Refusal, match="line 2: its token '<new>' has id 260"):
        load(saved(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "a<new>"}]), model=model)


def test_rewards_see_a_special_think_but_not_the_frame_of_the_turn():
    chat = chat_for(real_template("qwen3"))
    assert chat.decode(chat.ids("<think>R</think>A<|im_start|><pad><|im_end|>")) == "<think>R</think>A"


def test_the_fingerprint_of_a_stored_run_holds_and_the_reasoning_has_its_own(tmp_path):
    def read(**fields):
        return load(saved(tmp_path / "a.jsonl", [{"messages": [ASK, say("assistant", "A", **fields)]}]), "workflow=sft")

    plain, one, other = read(), read(reasoning_content="R"), read(reasoning_content="S")
    assert plain.fingerprint == one.fingerprint
    assert one.store.turn_digest.digest() != other.store.turn_digest.digest()
    assert examples(plain)[0].responses == ("A",)


@pytest.mark.slow
def test_the_command_shows_what_is_trained_on(tmp_path):
    file = saved(tmp_path / "a.jsonl", [{"messages": [ASK, say("assistant", "A", reasoning_content="R")]}])
    settings = ("workflow=sft", f"runtime.data_path={file}", f"models.policy.path={folder_for(tmp_path / 'm', WHOLE)}")
    assert "completion tokens, trained on: '<think>' 'R' '</think>' 'A' '<|done|>'" in command(*settings).stdout
    row = json.loads(command(*settings, "data.preview=jsonl").stdout)
    assert tokenizer_for(WHOLE).decode(row["response_ids"]) == "<think>R</think>A<|done|>"


@pytest.mark.parametrize("format", ["%d %b %Y", "%Y-%m-%d", "%A, %-d %B", "100%% at %H:%M, %%Y"])
def test_a_templates_clock_gives_what_strftime_does_for_the_runs_time(format):
    source = f"\n {{% if true %}}\n{{% macro today() %}}{{{{ strftime_now('{format}') }}}}{{% endmacro %}}{{% endif %}}"
    template = Template(tokenizer_for(source + "{{ today() }}|"), TemplateOptions(time="2024-07-06T05:04"))
    assert template.prompt([ASK]) == "\n" + datetime(2024, 7, 6, 5, 4).strftime(format) + "|"
