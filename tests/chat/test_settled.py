"""What is streamed of an unfinished reply is how the finished reply begins, wherever a part ends."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from stages.chat.replies import PROBE_TOOLS, Replies
from stages.chat.template import TOOL
from stages.chat.tokens import Chat
from tests.chat.support import PLAIN, call, chat_for, real_template, say

ASKED = [say("user", "Tide?", tools=PROBE_TOOLS)]
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "deepseekv3"]
STOP = "\nObservation:"


def spelt(chat, text):
    """Ids that end inside every marker and every character."""
    return [token for letter in text for token in chat.ids(letter)]


def settled_parts(replies, context, ids):
    """Check each beginning against the reply, whether that ends by itself or is cut."""
    parts = [replies.settled(context, ids[:size], True, [STOP]) for size in range(len(ids))]
    for tools in (PROBE_TOOLS, None):
        message = replies.read(context, ids, tools)
        for reasoning, content in parts:
            assert message.get("reasoning_content", "").startswith(reasoning)
            assert message["content"].partition(STOP)[0].startswith(content)
    return parts


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_comes_early_and_no_marker_leaks(name):
    chat = chat_for(real_template(name))
    replies, context = Replies(chat), chat.encode_prompts([ASKED])[0]
    thought = {"reasoning_content": "The 🌙 is full."} if name in ("qwen3", "qwen3_5_think", "gptoss") else {}
    answer = "".join(chat.response_text(ASKED, say("assistant", "Tromsø: 4 < 5 m", **thought)))
    calling = "".join(chat.response_text(ASKED, say("assistant", "", tool_calls=[call(TOOL)], **thought)))
    assert settled_parts(replies, context, spelt(chat, answer))[-1] == (
        thought.get("reasoning_content", ""),
        "Tromsø: 4 < 5 m",
    )
    assert replies.read(context, chat.ids(calling), PROBE_TOOLS)["tool_calls"]
    assert {content for _, content in settled_parts(replies, context, spelt(chat, calling))} == {""}

    generator, pieces = random.Random(0), [answer, calling, STOP, " \n", "é", "<", "</s>", "<think>", "</think>"]
    for _ in range(12):
        ends = [(piece, generator.randrange(2 * len(piece))) for piece in generator.choices(pieces, k=4)]
        settled_parts(replies, context, spelt(chat, "".join(piece[: end + 1] for piece, end in ends)))


def test_a_run_of_byte_tokens_waits_since_a_later_byte_may_garble_it():
    vocabulary = {text: token for token, text in enumerate(["</s>", "a", "<0xC3>", "<0xA9>", "<0xFF>"])}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    replies = Replies(Chat(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=PLAIN)))
    assert "é" not in replies.read([], [1, 2, 3, 4], None)["content"]
    assert [replies.settled([], ids, False, [])[1] for ids in ([1, 2, 3], [1, 2, 3, 1])] == ["a", "aéa"]
