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
    "gptoss",
    "deepseekv3",
    "lfm2_2_5",
    "mistral_nemo",
    "olmo3_instruct",
]


def random_replies(chat, constraint, count):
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
        yield Replies(chat).read(context, ids, TOOLS)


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


@pytest.mark.parametrize(("schema", "cause"), [({"type": "nothing"}, "nothing"), ({"not": {"type": "string"}}, "not")])
def test_a_schema_that_no_grammar_can_force_is_refused_with_its_cause(schema, cause):
    with pytest.raises(Unconstrainable, match=cause):
        grammar_for(chat_for(PLAIN), [{"role": "user", "content": "Hi"}], Constraint(schema))
