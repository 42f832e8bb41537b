"""`data.train_on=all` on every chat template that TRL ships, held to what transformers makes of it."""

import pytest

from stages.chat import Unrenderable
from stages.chat.dialogues import PARTLY_MARKED, SPLIT, UNPROMPTED, encode_dialogue
from tests.chat.support import PLAIN, call, chat_for, real_template, say
from tests.chat.test_real_templates import IN_PARTS, NAMES

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide_table",
            "description": "Tides.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}},
        },
    }
]
TALK = [say("user", "Hi, é"), say("assistant", "Ahoy ü."), say("user", "Why rain?"), say("assistant", "Clouds burst.")]
REASONED = [TALK[0], TALK[1] | {"reasoning_content": "Greet."}, TALK[2], TALK[3] | {"reasoning_content": "Vapour."}]
CALLING = [
    say("user", "When to sail?", tools=TOOLS),
    say("assistant", "", tool_calls=[call()]),
    say("tool", "Ebb at six.", name="tide_table", tool_call_id="call00001"),
    say("assistant", "Before dusk."),
    *TALK[2:],
]
MARKED = PLAIN.replace(
    "{{ m.content }}<|done|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|done|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|done|>{% endif %}",
)


def templates(marked):
    return [name for name in NAMES if ("endgeneration" in real_template(name)) == marked]


def encoded(chat, messages, by_any_marks=False):
    chat.check(messages[:-1], messages[-1:])
    return encode_dialogue(chat, messages[:-1], messages[-1], by_any_marks)


def by_transformers(chat, name, messages, **options):
    """A template reads reasoning under one of these names."""
    names = ("reasoning_content", "reasoning", "thinking")
    messages = [one | dict.fromkeys(names, one[names[0]]) if names[0] in one else one for one in messages]
    if name.startswith(IN_PARTS):
        messages = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages]
    return chat.tokenizer.apply_chat_template(messages, tools=messages[0].get("tools"), **options)


def taught(chat, sequences):
    """Each stretch of tokens that count, with the tokens before it."""
    for prompt, response, mask, _ in sequences:
        starts = [at for at, counts in enumerate(mask) if counts and not (at and mask[at - 1])]
        for start in starts:
            yield prompt + response[:start], response[start : [*mask, False].index(False, start)]


def texts(chat, messages):
    return [chat.tokenizer.decode(ids) for _, ids in taught(chat, encoded(chat, messages))]


def dialogues_for(chat, by_any_marks=False):
    """Those that the template has a place for. Any other must be refused by the name of what it would lose."""
    for messages, may_lack in ((TALK, ()), (REASONED, ("reasoning",)), (CALLING, ("tool", "template refuses it"))):
        try:
            yield messages, encoded(chat, messages, by_any_marks)
        except Unrenderable as refusal:
            assert any(field in str(refusal) for field in may_lack), refusal  # noqa: PT017


@pytest.mark.parametrize("name", templates(marked=True))
def test_tokens_and_mask_are_transformers_where_the_template_marks_turns(name):
    chat = chat_for(real_template(name))
    for messages, ((prompt, response, mask, _),) in dialogues_for(chat, by_any_marks=True):
        expected = by_transformers(chat, name, messages, return_assistant_tokens_mask=True)
        assert prompt + response == expected["input_ids"]
        assert [0] * len(prompt) + mask == expected["assistant_masks"]


@pytest.mark.parametrize("name", templates(marked=False))
def test_elsewhere_each_turn_is_taught_once_after_the_prompt_that_generation_would_see(name):
    chat = chat_for(real_template(name))
    for messages, sequences in dialogues_for(chat):
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (before, ids) in zip(turns, taught(chat, sequences), strict=True):
            assert before == by_transformers(chat, name, messages[:at], add_generation_prompt=True)["input_ids"]
            text, turn = chat.tokenizer.decode(ids), messages[at]
            assert (turn["content"] or "tide_table") in text
            assert turn.get("reasoning_content", "") in text
            assert not any(other["content"] in text for other in messages if other["role"] != "assistant")
            assert ids[-1] in chat.stop_ids


def test_turns_share_a_sequence_until_the_template_rewrites_one():
    appending, rewriting = chat_for(real_template("qwen2_5")), chat_for(real_template("qwen3"))
    assert (len(encoded(appending, CALLING)), appending.notes) == (1, set())
    first, second = encoded(rewriting, REASONED)
    assert "Greet." in rewriting.tokenizer.decode(first.response_ids)
    assert "Greet." not in rewriting.tokenizer.decode(second.prompt_ids)
    assert rewriting.notes == {SPLIT}


@pytest.mark.parametrize("template", [PLAIN, MARKED])
@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}])
def test_a_turn_that_is_switched_off_is_only_context(template, switch):
    chat = chat_for(template)
    messages = [*TALK[:3], say("assistant", "No idea.", **switch), *TALK[2:]]
    assert texts(chat, messages) == ["Ahoy ü.<|done|>", "Clouds burst.<|done|>"]
    assert "No idea." in chat.tokenizer.decode(encoded(chat, messages)[0].response_ids)
    assert not chat.notes


def test_a_greeting_needs_something_before_it():
    chat = chat_for(PLAIN)
    assert (len(texts(chat, [say("system", "Greet."), *TALK[1:]])), chat.notes) == (2, set())
    assert (texts(chat, TALK[1:]), chat.notes) == (["Clouds burst.<|done|>"], {UNPROMPTED})


def test_without_a_template_each_turn_ends_in_eos():
    assert texts(chat_for(None), TALK) == ["\n\nAhoy ü.</s>", "\n\nClouds burst.</s>"]


def test_marks_that_leave_out_the_stop_token_or_reasoning_are_followed_only_on_request():
    chat = chat_for(MARKED.replace("<|done|>{% endgeneration %}", "{% endgeneration %}<|done|>"))
    assert texts(chat, TALK) == ["Ahoy ü.<|done|>", "Clouds burst.<|done|>"]
    assert (len(encoded(chat, TALK, by_any_marks=True)), chat.notes) == (1, {PARTLY_MARKED})
    with pytest.raises(Unrenderable, match="reasoning_content"):
        encoded(chat_for(MARKED), REASONED)
    with pytest.raises(Unrenderable, match="tool_calls"):
        encoded(chat_for(MARKED), [TALK[0], CALLING[1]])
