"""Tool calls as models write them, with what they leave out or get wrong."""

import pytest

from stages.chat.call_formats import READERS, ToolCall
from stages.chat.replies import Replies
from tests.chat.support import call, chat_for, real_template, say

TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        ("Hermes", '<tool_call>{"name": "now"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "now", "arguments": ""}</tool_call>'),
        ("Llama", '{"name": "now"}'),
        ("Mistral 7B", '[TOOL_CALLS][{"name": "now", "id": "call00001"}]'),
        ("Mistral", "[TOOL_CALLS]now[ARGS]"),
        ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>"),
    ],
)
def test_a_call_needs_no_arguments(reader, text):
    assert READERS[reader](text, {"now": {}}) == ("", [ToolCall("now", {})])


@pytest.mark.parametrize(
    ("reader", "text"), [("Llama", '{"name": "Ann"}'), ("Hermes", '<tool_call>{"name": "now", "zone": 1}</tool_call>')]
)
def test_another_object_with_a_name_is_no_call(reader, text):
    assert READERS[reader](text, {"now": {}}) == (text, [])


def read(chat, text, properties, **more):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties, **more}}}]
    return [one["function"]["arguments"] for one in Replies(chat).read([], chat.ids(text), tools).get("tool_calls", [])]


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "glm4moe"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (TEXT, ["null", "7", "true", '"quoted"', "", "a </parameter> b"]),
        (TEXT | {"nullable": True}, [None, "7", "Ann"]),
        ({"type": ["string", "null"]}, [None, "[1]"]),
        ({"type": ["integer", "string"]}, [7, "seven", "7.5", "true"]),
        ({"anyOf": [TEXT, {"type": "array"}, {"type": "null"}]}, [None, ["a"], "7"]),
        ({"oneOf": [TEXT, {"type": "boolean"}]}, [False, "0"]),
        ({"enum": ["1", "2"]}, ["1"]),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, ["10115", None]),
        ({"type": "object"}, [{"a": None}]),
    ],
)
def test_a_tagged_value_comes_back_as_the_template_was_given_it(name, schema, values):
    chat = chat_for(real_template(name))
    for value in values:
        text, _ = chat.response_text([say("user", "Q")], say("assistant", "", tool_calls=[call("f", {"x": value})]))
        (arguments,) = read(chat, text, {"x": schema}, **{"$defs": {"Zip": TEXT}})
        assert (arguments, type(arguments["x"])) == ({"x": value}, type(value))


def test_a_call_in_python_may_hold_json_at_any_depth():
    text = """<|tool_call_start|>[f(a=[{"on": false}], b='x', c=True)]<|tool_call_end|>"""
    assert READERS["LFM2"](text, {}) == ("", [ToolCall("f", {"a": [{"on": False}], "b": "x", "c": True})])


@pytest.mark.parametrize("with_a_response_template", [False, True])
@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("<parameter=a>\none\n<parameter=b>\ntwo\n</parameter>\n", True),
        ("<parameter=a>\none\n</parameter>\n<parameter=b>\ntwo\n", True),
        ("<parameter=a>\none\n<parameter=b>\ntwo\n", True),
        ("<parameter=a>\none\n</a>\n<parameter=b>\ntwo\n</parameter>\n", False),
        ("<parameter=a>\none\n</parameter/>\n<parameter=b>\ntwo\n</parameter>\n", False),
        ("<parameter=a>\none\n</parameter>\n<parameter b>\ntwo\n</parameter>\n", False),
        ("<parameter=a>\none\n</parameter>\n<parameter=a>\ntwo\n</parameter>\n", False),
        ("a=one\n<parameter=b>\ntwo\n</parameter>\n", False),
    ],
)
def test_a_damaged_call_is_read_whole_or_not_at_all(body, is_read, with_a_response_template):
    chat = chat_for(real_template("qwen3_5_nothink"))
    if with_a_response_template:
        from trl.chat_template_utils import add_response_schema

        assert add_response_schema(chat.tokenizer).response_template
    calls = read(chat, f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", {"a": TEXT, "b": TEXT})
    assert calls == [{"a": "one", "b": "two"}] * is_read
