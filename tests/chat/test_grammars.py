"""Whatever a grammar allows, the reader of that template's format takes for the call or the JSON that was asked for."""

import json

import jsonschema
import numpy as np
import pytest

from stages.chat.grammars import Constraint, Matcher, Unconstrainable, grammar_for
from stages.chat.replies import Replies
from tests.chat.support import PLAIN, chat_for, real_template

PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "description": "Any text."},
        "port": {"type": "string", "enum": ["north", "south"], "description": "A port."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
    },
    "required": ["port"],
}
TIDES = {"name": "tide_table", "description": "Tides.", "parameters": PARAMETERS}
CLOCK = {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": one} for one in (TIDES, CLOCK)]
ASKED = [{"role": "user", "content": "Tide?", "tools": TOOLS}]
TEMPLATES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "llama3_1",
    "glm4moe",
    "glm5_2",
    "gptoss",
    "deepseekv3",
    "lfm2_2_5",
    "mistral_nemo",
    "olmo3_instruct",
]


def random_replies(chat, constraint, count, tools=TOOLS):
    """Each token is drawn from the allowed ones. Brackets and quotes are favoured, so that texts are short."""
    grammar, rng = grammar_for(chat, ASKED, constraint), np.random.default_rng(0)
    texts = chat.token_texts(range(len(chat.tokenizer)))
    weights = np.array([20.0 if text[:1] in '<"' else 1.0 if text.isascii() else 0.01 for text in texts])
    context, ending = (
        chat.encode_prompts([ASKED])[0],
        chat.ids("\n</parameter>" if "</parameter>" in grammar else "</arg_value>"),
    )
    ending_is_plain = "[lazy]" in grammar
    for _ in range(count):
        matcher, ids, forced = Matcher(chat, grammar), [], []
        while not ids or ids[-1] not in chat.stop_ids:
            mask = matcher.mask(len(weights))
            if ending_is_plain and not forced and mask[ending[0]] and mask.sum() > 100 and rng.random() < 0.2:
                forced = list(ending)  # chance would never spell it
            token = forced.pop(0) if forced else rng.choice(len(mask), p=mask * weights / (mask * weights).sum())
            matcher.advance(token)
            ids.append(int(token))
            assert len(ids) < 3000, chat.tokenizer.decode(ids[:300])
        yield Replies(chat).read(context, ids, tools)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_forced_call_is_read_as_a_call_with_valid_arguments(template):
    names = set()
    for reply in random_replies(chat_for(real_template(template)), Constraint(tools=[TIDES, CLOCK]), 12):
        (call,) = reply["tool_calls"]
        names.add(call["function"]["name"])
        if call["function"]["name"] == "tide_table":
            jsonschema.validate(call["function"]["arguments"], PARAMETERS)
    assert names == {"tide_table", "clock"}


@pytest.mark.parametrize("template", TEMPLATES)
def test_forced_json_is_the_content_and_fits_its_schema(template):
    schema = PARAMETERS | {"additionalProperties": False}
    for reply in random_replies(chat_for(real_template(template)), Constraint(schema), 4):
        jsonschema.validate(json.loads(reply["content"]), schema)


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


FLAG, PORT = object_of(on={"type": "boolean"}), {"type": "string", "enum": ["north", "7"]}
AS_PEOPLE_WRITE_THEM = [
    object_of(
        enum={"$ref": "#/$defs/Port"},
        described={"allOf": [{"$ref": "#/$defs/Port"}], "description": "A port."},
        optional={"anyOf": [PORT, {"type": "null"}]},
        literal={"type": "string", "const": "only"},
        untyped={"enum": ["1", 2]},
    )
    | {"$defs": {"Port": PORT}},
    object_of(
        code={"type": "string", "pattern": r"^\d{3}$"},
        path={"type": "string", "pattern": "/", "minLength": 2, "maxLength": 4},
        short={"type": ["string", "null"], "maxLength": 2},
    ),
    object_of(
        flags={"type": "array", "items": {"$ref": "#/definitions/Flag"}, "minItems": 1, "maxItems": 2},
        same={"$ref": "#/properties/flags"},
    )
    | {"definitions": {"Flag": FLAG}},
    {"$ref": "#/$defs/Tree", "$defs": {"Tree": object_of(child={"anyOf": [{"$ref": "#/$defs/Tree"}, PORT]})}},
]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think", "glm4moe", "lfm2_2_5"])
def test_forced_arguments_keep_to_references_unions_and_limits_of_strings(template):
    chat = chat_for(real_template(template))
    for schema in AS_PEOPLE_WRITE_THEM:
        tool = {"name": "f", "description": "A tool.", "parameters": schema}
        for reply in random_replies(chat, Constraint(tools=[tool]), 4, [{"type": "function", "function": tool}]):
            jsonschema.validate(reply["tool_calls"][0]["function"]["arguments"], schema)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (object_of(day={"type": "string", "format": "date"}), "`format` 'date'"),
        ({"anyOf": [FLAG, object_of(port=PORT)]}, "`anyOf`"),
        ({"properties": [1]}, "no JSON schema"),
    ],
)
def test_arguments_that_cannot_be_forced_between_tags_are_refused_with_the_cause(parameters, cause):
    with pytest.raises(Unconstrainable, match=cause):
        grammar_for(chat_for(real_template("glm4moe")), ASKED, Constraint(tools=[CLOCK | {"parameters": parameters}]))


@pytest.mark.parametrize(("schema", "cause"), [({"type": "nothing"}, "nothing"), ({"not": {"type": "string"}}, "not")])
def test_a_schema_that_no_grammar_can_force_is_refused_with_its_cause(schema, cause):
    with pytest.raises(Unconstrainable, match=cause):
        grammar_for(chat_for(PLAIN), [{"role": "user", "content": "Hi"}], Constraint(schema))


def accepts(chat, messages, constraint, text):
    matcher = Matcher(chat, grammar_for(chat, messages, constraint))
    for token in chat.ids(text):
        if not matcher.mask(len(chat.tokenizer))[token]:
            return False
        matcher.advance(token)
    return True


def test_a_model_may_think_before_a_forced_reply_unless_thinking_is_off():
    chat, forced = chat_for(real_template("qwen3")), Constraint(tools=[CLOCK])
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|im_end|>'
    thought = f"<think>\nI need the time.\n</think>\n\n{call}"
    assert accepts(chat, ASKED, forced, thought)
    reply = Replies(chat).read(chat.encode_prompts([ASKED])[0], chat.ids(thought), TOOLS)
    assert (reply["reasoning_content"], len(reply["tool_calls"])) == ("I need the time.", 1)
    unthinking = [ASKED[0] | {"chat_template_kwargs": {"enable_thinking": False}}]
    assert [accepts(chat, unthinking, forced, text) for text in (call, thought, "No.")] == [True, False, False]


def test_forced_json_cannot_run_on_in_whitespace():
    chat, asked = chat_for(PLAIN), [{"role": "user", "content": "Hi"}]
    texts = ('{"a": 1}', '{"a":1}', '{"a":  1}', '{\n"a": 1}')
    assert [accepts(chat, asked, Constraint({"type": "object"}), text) for text in texts] == [True, True, False, False]
