"""Every chat template that TRL ships, held to what transformers renders from it."""

import pytest

from stages.chat import Unrenderable
from tests.chat.support import TRL_TEMPLATES, call, chat_for, real_template, say

NAMES = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja"))
IN_PARTS = ("idefics", "llava", "smolvlm")  # these read a message's content as a list
ASKED = [say("user", "Why rain?")]
DIALOGUE = [say("system", "Be brief."), say("user", "Hi"), say("assistant", "<think>Greet.</think>Hello."), *ASKED]
# Each response, the parts of it that must be trained on, and the field that a template may have no place for.
RESPONSES = [
    ("Clouds burst.", ["Clouds burst."], None),
    ("<think>\nVapour cools.\n</think>\n\nClouds burst.", ["Vapour cools.", "Clouds burst."], None),
    (
        say("assistant", "Clouds burst.", reasoning_content="Vapour cools."),
        ["Vapour cools.", "Clouds burst."],
        "reasoning",
    ),
    (say("assistant", "", tool_calls=[call(arguments='{"port": "north"}')]), ["north"], "tool_calls|content"),
]


def generation_prompt(chat, name, messages):
    if name.startswith(IN_PARTS):
        messages = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages]
    return chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


# TRL's own variants for training repeat the models' templates.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * ("_training" in name)) for name in NAMES]
)
def test_the_prompt_is_generations_and_the_whole_response_is_taught_up_to_a_stop(name):
    chat = chat_for(real_template(name))
    prompts = [ASKED, DIALOGUE if chat.template.probe(chat.template.prompt, DIALOGUE) else DIALOGUE[1:]]
    for prompt in prompts:
        for response, parts, may_lack in RESPONSES:
            try:
                ((start, end),) = chat.encode_exchanges([prompt], [response])
            except Unrenderable as refusal:
                assert may_lack, refusal  # noqa: PT017
                assert any(field in str(refusal) for field in may_lack.split("|"))  # noqa: PT017
                continue
            taught = chat.tokenizer.decode(end)
            assert start == generation_prompt(chat, name, prompt)
            assert [taught.count(part) for part in parts] == [1] * len(parts)
            assert ("tide_table" in taught) == ("tool_calls" in response)
            assert "Why rain?" not in taught
            assert [token in chat.stop_ids for token in end] == [False] * (len(end) - 1) + [True]


def test_the_sweep_is_not_empty():
    assert len(NAMES) > 50


@pytest.mark.parametrize(
    ("name", "response", "taught"),
    [
        ("phi3_5", "A", "A<|end|>"),
        ("llama3_1_v2", "A", "A<|eot_id|>"),
        ("cohere2", "A", "A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("qwen3_5_think", "A", "\n</think>\n\nA<|im_end|>"),
        ("qwen3", say("assistant", "A", thinking="R"), "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3_8", "<think>R</think>A", "R\n</think>\n\nA<|im_end|>"),
        ("olmo3_think", "A", "</think>\n\nA</s>"),
        ("deepseek_r1_distill", "<think>\nR\n</think>A", "R\n</think>A<\uff5cend▁of▁sentence\uff5c>"),
        ("glm4_7", "A", "</think>A<|user|>"),
        (
            "glm4moe",
            say("assistant", "", tool_calls=[call("f", {})]),
            "\n<think></think>\n<tool_call>f\n</tool_call><|observation|>",
        ),
        (
            "gptoss",
            say("assistant", "", tool_calls=[call("f", {})]),
            " to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
        ),
        (
            "gemma4_v10",
            say("assistant", "", tool_calls=[call("f", {})]),
            "<|tool_call>call:f{}<tool_call|><|tool_response>",
        ),
    ],
)
def test_what_is_taught(name, response, taught):
    chat = chat_for(real_template(name), stops=["<|user|>", "<|observation|>"] if name.startswith("glm") else [])
    assert chat.tokenizer.decode(chat.encode_exchanges([ASKED], [response])[0][1]) == taught


def test_the_token_between_gpt_oss_reasoning_and_its_answer_is_no_stop():
    assert set(chat_for(real_template("gptoss")).stop_texts()) == {"</s>", "<|return|>", "<|call|>"}
