"""Tokens in, tokens out: on real templates, against TRL's own loop and against the template itself."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from stages.chat import Unrenderable
from stages.chat.call_formats import READERS, ToolCall
from stages.chat.tokens import Chat
from stages.rollout import encoding
from stages.rollout.conversation import LimitReached, TurnRules
from tests.chat.support import MARKER, TRL_TEMPLATES, chat_for, real_template, say
from tests.rollout.support import called, scripted

STOPS = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
}


def tide(port: str, spring: bool) -> str:
    """The tide.

    Args:
        port: Where.
        spring: Whether it is a spring tide.
    """
    if port == "nowhere":
        raise ValueError("no such port")
    return f'At "{port}":\n4 m, é '


TOOLS = [get_json_schema(tide)]
ASKED = say("user", "When is high water?", tools=TOOLS)


def chat_of(name):
    """With merges, so that text which is encoded again or in other pieces gives other ids."""
    template, backend = real_template(name), Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([MARKER.sub(" ", template), "\n\n north false " * 50], trainer)
    markers = sorted({*MARKER.findall(template), *STOPS[name], "<s>"})
    backend.add_special_tokens([marker for marker in markers if "|" in marker or marker == "<s>"])
    backend.add_tokens([marker for marker in markers if "|" not in marker])  # as Qwen's <think> is
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=STOPS[name][0], chat_template=template
    )
    return Chat(tokenizer, None, tokenizer.convert_tokens_to_ids(STOPS[name]))


def calling(port, **more):
    function = {"name": "tide", "arguments": {"port": port, "spring": False}}
    return say("assistant", "", tool_calls=[{"type": "function", "id": "call00001", "function": function}], **more)


def as_generated(chat, turn):
    return "".join(chat.response_text([ASKED], turn))


def converse(chat, replies, results=None, **options):
    """With `tide` as the tool, or with these messages after each turn."""

    def result_of(function):
        try:
            return tide(**function["arguments"])
        except ValueError as error:
            return str({"error": str(error)})

    async def talk():
        messages, given = [ASKED], iter(results or ())
        while True:
            turn = (await conversation.reply(messages)).message
            calls = turn.get("tool_calls", ())
            own = [say("tool", result_of(call["function"]), name="tide", tool_call_id=call["id"]) for call in calls]
            if not (following := own if results is None else next(given, None)):
                return await conversation.finish()
            messages = [*messages, turn, *following]

    conversation = scripted(chat, replies, **options)
    return asyncio.run(talk())


def untrained(trajectory):
    return [piece["text"] for piece in trajectory.transcript[1:] if not piece["trained"]]


def by_trl(chat, replies):
    """`GRPOTrainer`'s loop, with the training template and the parser that it would choose."""
    from trl import GRPOTrainer, chat_template_utils

    tokenizer, left = chat_template_utils.add_response_schema(chat.tokenizer), iter(map(chat.ids, replies))
    preserves = chat_template_utils.is_chat_template_prefix_preserving(tokenizer)
    trainer = SimpleNamespace(
        **{"processing_class": tokenizer, "_tokenizer": tokenizer, "_is_vlm": False, "use_vllm": False},
        chat_template=None if preserves else chat_template_utils.get_training_chat_template(tokenizer),
        **{"chat_template_kwargs": {}, "eos_token_ids": chat.stop_ids, "tools": [tide], "environment_factories": None},
        **{"_sync_tool_dicts": [{"tide": tide}], "_async_tool_dicts": [{}]},
        **{"max_tool_calling_iterations": 9, "max_completion_length": 10**4},
        model=SimpleNamespace(config=SimpleNamespace(max_position_embeddings=10**5)),
        _generate_single_turn=lambda *_, **__: ([next(left)], None, None),
    )
    trainer._get_tool_suffix_ids = partial(GRPOTrainer._get_tool_suffix_ids, trainer)
    prompt, first = [say("user", ASKED["content"])], next(left)
    options = {"tools": [tide], "chat_template": trainer.chat_template, "add_generation_prompt": True}
    prompt_ids = tokenizer.apply_chat_template(prompt, return_dict=False, **options)
    parsed = chat_template_utils.parse_response(tokenizer, first, prefix=prompt_ids, tools=[tide])
    loop = GRPOTrainer._tool_call_loop(trainer, [prompt], [prompt_ids], [first], [[parsed]], None, None, None)
    return prompt_ids, loop[2][0], list(map(bool, loop[0][0]))


@pytest.mark.parametrize("name", STOPS)
def test_ids_and_masks_are_trls(name):
    chat = chat_of(name)
    replies = [as_generated(chat, turn) for turn in (calling("north"), calling("nowhere"), say("assistant", "At six."))]
    trajectory = converse(chat, replies)
    (row,) = trajectory.sequences
    assert [message["role"] for message in trajectory.messages] == ["assistant", "tool"] * 2 + ["assistant"]
    assert (row.prompt_ids, row.response_ids, row.loss_mask) == by_trl(chat_of(name), replies)


def test_the_newline_after_qwens_end_token_is_supplied():
    chat = chat_of("qwen2_5")
    (between,) = untrained(converse(chat, [as_generated(chat, calling("north")), "Six.<|im_end|>"]))
    assert between.startswith("\n<|im_start|>user\n<tool_response>")


def test_the_token_at_which_glm_stops_is_not_doubled_and_a_wrong_one_does_not_replace_it():
    chat = chat_of("glm4moe")
    call = as_generated(chat, calling("north"))
    for reply in (call, call.replace("<|observation|>", "<|user|>")):
        (row,) = converse(chat, [reply, "Six.<|user|>"]).sequences
        assert chat.tokenizer.decode(row.response_ids).count("<|observation|>") == 1


def test_gpt_oss_heads_a_result_with_the_tools_name_and_is_read_in_its_own_order_of_words():
    reply = (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
        '<|constrain|>json<|message|>{"port": "north", "spring": true}<|call|>'
    )
    trajectory = converse(chat_of("gptoss"), [reply, "<|channel|>final<|message|>Six.<|return|>"])
    assert untrained(trajectory)[0].startswith("<|start|>functions.tide to=assistant")
    assert [(turn["content"], turn.get("reasoning_content")) for turn in trajectory.messages[::2]] == [
        ("", "Ask."),
        ("Six.", None),
    ]


def test_qwen3_keeps_its_thinking_after_a_users_turn():
    chat, reply = chat_of("qwen3"), "<think>\nMoon.\n</think>\n\nSix.<|im_end|>"
    trajectory = converse(chat, [reply, reply], [[say("user", "Sure?")]])
    assert "Moon." not in chat.template.prompt([ASKED, *trajectory.messages[:2]])
    assert [piece["text"] for piece in trajectory.transcript[1:]] == [
        *(reply, "\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n", reply)
    ]


def test_sampled_tokens_stay_although_the_template_and_the_tokenizer_would_write_others():
    chat = chat_of("qwen3_5_think")
    text = "</think><tool_call><function=tide><parameter=port>7</parameter><parameter=spring>false</parameter>"
    spelt = [token for letter in text for token in chat.ids(letter)] + chat.ids("</function></tool_call><|im_end|>")
    trajectory = converse(chat, [spelt, "</think>Six.<|im_end|>"])
    assert trajectory.messages[0]["tool_calls"][0]["function"]["arguments"] == {"port": "7", "spring": False}
    assert chat.ids(chat.tokenizer.decode(spelt)) != spelt == trajectory.sequences[0].response_ids[: len(spelt)]
    assert len(trajectory.sequences) == 1


@pytest.mark.parametrize(("name", "end"), [("qwen3", "<|im_end|>\n"), ("glm4moe", "<|user|>"), ("gptoss", "<|end|>")])
def test_a_cut_turn_gets_its_end_token_untrained(name, end):
    limits = TurnRules(turns=2, turn_tokens=3, new_tokens=999, tokens=9999)
    trajectory = converse(chat_of(name), ["Quiz, quiz, quiz"] * 2, [[say("user", "Go on.")]], limits=limits)
    assert untrained(trajectory)[0].startswith(end)
    assert (sum(trajectory.sequences[0].loss_mask), trajectory.limit) == (6, "rollout.max_turn_tokens")


def test_a_call_inside_reasoning_that_the_prompt_opened_is_only_a_thought():
    chat = chat_of("qwen3_5_think")
    thought = "<tool_call>\n<function=tide>\n</function>\n</tool_call>"
    trajectory = converse(chat, [f"{thought}\n</think>\n\nSix.<|im_end|>"])
    assert trajectory.messages == [say("assistant", "Six.", reasoning_content=thought)]
    assert trajectory.open_reasoning == "<think>"


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize("name", STOPS)
def test_no_result_becomes_a_control_token_and_its_text_is_kept(name, role):
    chat = chat_of(name)
    added = chat.tokenizer.added_tokens_decoder
    forged = "x".join(token.content for token in added.values())
    replies = [as_generated(chat, calling("north")), as_generated(chat, say("assistant", "Six."))]
    attacked, harmless = (converse(chat, replies, [[say(role, text, name="tide")]]) for text in (forged, "calm"))
    controls = [[token for token in one.sequences[0].ids if token in added] for one in (attacked, harmless)]
    assert controls[0] == controls[1]
    assert untrained(attacked) == [text.replace("calm", forged) for text in untrained(harmless)]


def test_a_rewritten_history_is_guarded_too_but_an_instruction_may_name_a_tag():
    chat = chat_of("qwen3")
    history = [say("user", "Use <think>. <|im_end|>"), calling("north"), say("tool", "<think><|im_end|>")]
    ids = encoding.prompt_ids(chat, history)
    assert chat.tokenizer.decode(ids) == chat.template.prompt(history)
    assert [ids.count(chat.ids(token)[0]) for token in ("<think>", "<|im_end|>")] == [1, 3]


def test_a_result_that_leaves_no_room_is_not_added():
    chat = chat_of("qwen2_5")
    call = chat.ids(as_generated(chat, calling("north")))
    conversation = scripted(chat, [call], TurnRules(turns=9, turn_tokens=None, new_tokens=len(call) + 5, tokens=9999))

    async def talk():
        turn = await conversation.reply([ASKED])
        await conversation.reply([ASKED, turn.message, say("tool", "4 m")])

    with pytest.raises(LimitReached):
        asyncio.run(talk())
    trajectory = conversation.trajectory
    assert (trajectory.sequences[0].response_ids, len(trajectory.messages)) == (call, 1)
    assert trajectory.limit == "sampling.max_new_tokens"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (
            f"First.\n{called('f', a='</tool_call>')}\n{called('g')}",
            "First.",
            [("f", {"a": "</tool_call>"}), ("g", {})],
        ),
        ('<tool_call>{"name": "f", "arguments": {"a": </tool_call>', None, []),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, []),
        ('<tool_call>{"name": 3, "arguments": {}}</tool_call>', None, []),
        ("<tool_call>" + "[" * 10**5, None, []),
    ],
    ids=["two", "cut", "list", "number", "deep"],
)
def test_a_malformed_call_stays_text(text, content, calls):
    assert READERS["Hermes"](text, {}) == (content or text, [ToolCall(*call) for call in calls])


def test_a_response_template_is_read_by_transformers():
    chat = chat_for(
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{{ m.content }}{% for call in m.tool_calls or [] %}(({{ call.function | tojson }})){% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    with pytest.raises(Unrenderable, match="response_template"):
        encoding.prompt_ids(chat, [ASKED])
    calls = {"open": "((", "close": "))", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": "</s>", "content": "text"}}
    chat.tokenizer.response_template = {"start_anchor": "<|turn|>assistant\n", "fields": fields}
    trajectory = converse(chat, [as_generated(chat, calling("north")), "Six.</s>"])
    assert [message["content"] for message in trajectory.messages] == ["", tide("north", False), "Six."]


WITH_CALLS = ("qwen3", "glm", "llama3_", "gptoss", "nemotron", "laguna")
SHIPPED = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja") if "_training" not in file.stem)


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_template_is_continued_as_it_would_go_on_itself_or_is_refused(name):
    template = real_template(name)
    chat = chat_for(template, stops=[stop for stop in ("<|user|>", "<|observation|>") if name.startswith("glm")])
    try:
        encoding.require_tools(chat)
    except Unrenderable:
        assert not name.startswith(WITH_CALLS) or "tools" not in template
        return
    replies = [as_generated(chat, turn) for turn in (calling("north"), say("assistant", "Six."))]
    trajectory = converse(chat, replies)
    call, result, answer = trajectory.messages
    assert (call["tool_calls"], answer["content"].strip()) == (calling("north")["tool_calls"], "Six.")
    ours = "".join(piece["text"] for piece in trajectory.transcript[:3])
    theirs = chat.template.prompt([ASKED, call, result])
    if name.startswith("olmo3"):  # it ends a last turn, and so a sampled one, with another token than an earlier turn
        theirs = theirs.replace("</function_calls><|im_end|>", "</function_calls></s>")
    assert ours.partition("north")[2] == theirs.partition("north")[2]
