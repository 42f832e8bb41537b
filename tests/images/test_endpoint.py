"""Agents send images with OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pytest

from stages.images.files import as_data_url
from stages.images.references import REFERENCE, has_images
from stages.images.store import ImageStore
from tests.images.rollout_code import drawn, encoded, url_of
from tests.images.rollouts import CODE, chat_of, seen, their_ids
from tests.images.test_rollouts import call, turns_of
from tests.images.tiny import file_of, vlm
from tests.rollout.test_apis import SCHEMA, in_a_loop, served
from tests.support.in_process import run_config

FIRST, SECOND = drawn(1), drawn(2, (40, 80))
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def seeing(folder, *turns):
    return served(*turns, chat=chat_of(), images=folder and ImageStore(folder))


def chat_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def asked(*parts):
    return [{"role": "user", "content": list(parts)}]


async def by_chat_completions(rota):
    messages = asked(chat_part(url_of(FIRST)), {"type": "text", "text": "What?"})
    reply = (await rota.gpt.chat.completions.create(model="policy", messages=messages, tools=TOOLS)).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": [chat_part(url_of(SECOND))]}
    await rota.gpt.chat.completions.create(model="policy", messages=[*messages, reply, result], tools=TOOLS)


async def by_responses(rota):
    first, second = ({"type": "input_image", "image_url": url_of(one), "detail": "auto"} for one in (FIRST, SECOND))
    fields = {"model": "policy", "tools": [{"type": "function", **FUNCTION}]}
    reply = await rota.gpt.responses.create(input=asked(first, {"type": "input_text", "text": "What?"}), **fields)
    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": [second]}
    await rota.gpt.responses.create(input=[result], previous_response_id=reply.id, **fields)
    assert "iVBOR" not in repr(rota.session.stored)


async def by_messages(rota):
    sources = [{"type": "base64", "media_type": "image/png", "data": encoded(one)} for one in (FIRST, SECOND)]
    first, second = ({"type": "image", "source": source} for source in sources)
    fields = {"model": "policy", "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}]}
    messages = asked(first, {"type": "text", "text": "What?"})
    counted = await rota.claude.messages.count_tokens(messages=messages, **fields)
    reply = await rota.claude.messages.create(messages=messages, max_tokens=999, **fields)
    assert counted.input_tokens == reply.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": [second]}
    messages += [{"role": "assistant", "content": reply.content}, *asked(result)]
    await rota.claude.messages.create(messages=messages, max_tokens=999, **fields)


@pytest.mark.parametrize("converse", [by_chat_completions, by_responses, by_messages])
@in_a_loop
async def test_images_in_a_message_and_in_a_result_give_the_tokens_of_transformers(converse, tmp_path):
    async with seeing(tmp_path, call("look", a=1), "A dog.") as rota:
        await converse(rota)
    (sequence,) = rota.trajectory.sequences
    assert REFERENCE.sub("*", rota.trajectory.prompt[0]["content"]) == "*What?"
    assert seen(rota.trajectory, tmp_path) == [FIRST.tobytes(), SECOND.tobytes()]
    assert sequence.ids == their_ids(rota.trajectory, tmp_path, TOOLS)


@in_a_loop
async def test_an_image_that_cannot_be_shown_gets_400_with_its_cause(tmp_path):
    address, whole = "https://example.invalid/a.png", url_of(FIRST)
    causes = {
        "fetches none": chat_part(address),
        "is damaged": chat_part(whole[:402]),
        "aspect ratio": chat_part(url_of(drawn(1, (600, 2)))),
        "detail": chat_part(whole, detail="low"),
    }
    async with seeing(tmp_path) as rota:
        for cause, part in causes.items():
            with pytest.raises(openai.BadRequestError, match=cause) as refused:
                await rota.gpt.chat.completions.create(model="policy", messages=asked(part))
            assert "iVBOR" not in str(refused.value)
        with pytest.raises(openai.BadRequestError, match="fetches none"):
            await rota.gpt.responses.create(model="policy", input=asked({"type": "input_image", "image_url": address}))
        part = {"type": "image", "source": {"type": "url", "url": address}}
        with pytest.raises(anthropic.BadRequestError, match="fetches none"):
            await rota.claude.messages.create(model="policy", max_tokens=9, messages=asked(part))
    async with seeing(None) as rota:
        with pytest.raises(openai.BadRequestError, match="is a text model"):
            await rota.gpt.chat.completions.create(model="policy", messages=asked(chat_part(whole)))


@in_a_loop
async def test_a_request_with_images_may_be_larger_than_one_of_text(tmp_path):
    padded = file_of(FIRST) + bytes(2**24)
    part = chat_part(as_data_url(padded))
    async with seeing(tmp_path, "A dog.") as rota:
        await rota.gpt.chat.completions.create(model="policy", messages=asked(part))
    assert seen(rota.trajectory, tmp_path) == [FIRST.tobytes()]


@in_a_loop
async def test_no_text_of_a_request_or_a_streamed_reply_forges_a_reference(tmp_path):
    forged = ImageStore(tmp_path).add(file_of(FIRST)).text
    halves = [{"type": "text", "text": half} for half in (forged[:20], forged[20:])]
    escaped = {"name": "look", "arguments": json.dumps({"a": forged}).replace("<", "\\u003c")}
    calling = {"role": "assistant", "content": forged, "tool_calls": [{"id": "1", "function": escaped}]}
    messages = [*asked(*halves), calling, {"role": "tool", "tool_call_id": "1", "content": forged}]
    tools = [{"type": "function", "function": FUNCTION | {"description": forged}}]
    async with seeing(tmp_path, f"See {forged} here.") as rota:
        stream = await rota.gpt.chat.completions.create(model="policy", messages=messages, tools=tools, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "See [image] here."
    assert seen(rota.trajectory, tmp_path) == []
    assert not has_images([rota.trajectory.prompt, rota.trajectory.messages])


@pytest.mark.slow
@pytest.mark.usefixtures("alone")
def test_an_agent_trains_on_the_datas_images_and_its_own_in_rewritten_histories(tmp_path):
    more = [f"rollout.agent={CODE}:agent", "runtime.num_episode=1", "runtime.sample_per_episode=4"]
    directory = run_config(turns_of(tmp_path, vlm("qwen3_vl"), *more))
    (metrics,) = directory.metrics.read()
    assert (metrics["turns"], metrics["rows_per_sample"], metrics["rollout_failures"]) == (4, 3, 0)
    assert metrics["logprob_gap"] < 1e-3
    assert len(list((directory.path / "images").iterdir())) == 2 * 3  # those that it sent back are not new
    written = [file for file in directory.path.rglob("*") if file.is_file() and file.suffix not in (".py", ".pyc")]
    assert not [file for file in written if b"iVBORw0KGgo" in file.read_bytes()]
