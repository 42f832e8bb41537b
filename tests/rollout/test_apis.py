"""The endpoint's three APIs, as OpenAI's and Anthropic's own clients read them. The policy is scripted."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache, wraps
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from conf.redaction import Redactor
from stages.rollout.endpoint import AgentEndpoint
from tests.chat.support import chat_for, real_template
from tests.rollout.support import ROOMY, called, plain_chat, scripted

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
HI = [{"role": "user", "content": "Hi"}]
THOUGHT, TEXT = "The 🌙 is full, so I add.", "Tromsø has 4 < 5 m of 水 today."
CALLING = f"<think>\n{THOUGHT}\n</think>\n\n{TEXT}\n{called('add', a=1)}\n{called('add', a=2)}"
BODIES = {
    "chat/completions": {"messages": HI},
    "responses": {"input": "Hi"},
    "messages": {"messages": HI, "max_tokens": 999},
}


@cache
def qwen(name="qwen3"):
    return chat_for(real_template(name), stops=["<|im_end|>"])


def in_a_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@asynccontextmanager
async def served(*turns, limits=ROOMY, chat=None, images=None):
    """The policy samples a part after a turn's first two only while `gate` is set."""
    chat, gate = chat or qwen(), asyncio.Event()
    conversation = scripted(chat, [f"{turn}{chat.stop_texts()[-1]}" for turn in turns], limits, images=images)
    complete, endpoint, requests = conversation._complete, AgentEndpoint("127.0.0.1", Redactor({})), []

    async def gated(request):
        requests.append(request)
        if len(request.input.response) > 8:
            await gate.wait()
        return await complete(request)

    conversation._complete = gated
    gate.set()
    serving = asyncio.create_task(endpoint.serve())
    try:
        async with endpoint.session(conversation) as session, asyncio.timeout(60):
            access = {"base_url": endpoint.base_url, "api_key": session.key, "max_retries": 0}
            headers = {"x-api-key": session.key, "host": "[no host/"}
            async with (
                openai.AsyncOpenAI(**access) as gpt,
                anthropic.AsyncAnthropic(**access) as claude,
                httpx.AsyncClient(base_url=endpoint.base_url, headers=headers, trust_env=False, verify=False) as http,
            ):
                parts = {"trajectory": conversation.trajectory, "gate": gate, "requests": requests}
                try:
                    yield SimpleNamespace(gpt=gpt, claude=claude, http=http, session=session, **parts)
                finally:
                    gate.set()
        endpoint.raise_if_failed()
    finally:
        serving.cancel()
        await asyncio.wait([serving])


def read_by_the_policy(rota):
    (sequence,) = rota.trajectory.sequences
    return qwen().tokenizer.decode(sequence.ids)


async def by_chat(rota, streams):
    """Make two turns. Return the first one's reasoning, text and calls, and the last one's text."""
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]

    async def ask(messages):
        fields = {"model": "policy", "messages": [{"role": "system", "content": "Add."}, *messages], "tools": tools}
        if not streams:
            return (await rota.gpt.chat.completions.create(**fields)).choices[0].message
        async with rota.gpt.chat.completions.stream(**fields) as stream:
            return (await stream.get_final_completion()).choices[0].message

    first = await ask(HI)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in first.tool_calls]
    calls = [json.loads(call.function.arguments) for call in first.tool_calls]
    return first.reasoning_content, first.content, calls, (await ask([*HI, first, *results])).content


async def by_responses(rota, streams):
    tools = [{"type": "function", "name": "add", "description": "Adds.", "parameters": SCHEMA}]

    async def ask(**fields):
        fields |= {"model": "policy", "instructions": "Add.", "tools": tools}
        if not streams:
            return await rota.gpt.responses.create(**fields)
        async with rota.gpt.responses.stream(**fields) as stream:
            deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            response = await stream.get_final_response()
        assert "".join(deltas) == response.output_text
        return response

    first = await ask(input="Hi")
    reasoning, _, *calls = first.output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in calls]
    last = await ask(input=results, previous_response_id=first.id)
    arguments = [json.loads(call.arguments) for call in calls]
    return reasoning.content[0].text, first.output_text, arguments, last.output_text


async def by_messages(rota, streams):
    async def ask(messages):
        system = [f"x-anthropic-billing-header: cch={len(messages)};", "Add."]
        fields = {"model": "policy", "max_tokens": 999, "messages": messages}
        fields["system"] = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system]
        fields["tools"] = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
        counted = await rota.claude.messages.count_tokens(**{k: v for k, v in fields.items() if k != "max_tokens"})
        if streams:
            async with rota.claude.messages.stream(**fields) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await rota.claude.messages.create(**fields)
        assert counted.input_tokens == reply.usage.input_tokens == len(rota.requests[-1].input.prompt)
        return reply

    first = await ask(HI)
    thinking, text, *calls = first.content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "3"} for call in calls]
    last = await ask([*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    return thinking.thinking, text.text, [call.input for call in calls], last.content[0].text


@in_a_loop
async def test_every_api_gives_the_same_reply_and_the_same_tokens_streamed_or_not():
    sequences = []
    for talk in (by_chat, by_responses, by_messages):
        for streams in (False, True):
            async with served(CALLING, "It is 3.") as rota:
                assert await talk(rota, streams) == (THOUGHT, TEXT, [{"a": 1}, {"a": 2}], "It is 3.")
            sequences += [(one.ids, one.loss_mask) for one in rota.trajectory.sequences]
    assert sequences == sequences[:1] * 6


async def events_of(reply):
    async for line in reply.aiter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


@pytest.mark.parametrize("route", BODIES)
@in_a_loop
async def test_text_comes_during_the_turn_and_a_client_that_leaves_gets_that_turn_again(route):
    async with served(f"Early {TEXT}", "Another.") as rota:
        rota.gate.clear()
        async with rota.http.stream("POST", route, json=BODIES[route] | {"stream": True}) as reply:
            async for event in events_of(reply):
                if "Early" in str(event):
                    break
        await rota.http.get("models")  # by its answer, the server has seen the other connection close
        assert rota.trajectory.turns == 0
        rota.gate.set()
        again, another = [(await rota.http.post(route, json=BODIES[route])).json() for _ in range(2)]
    assert (f"Early {TEXT}" in str(again), "Another." in str(another), rota.trajectory.turns) == (True, True, 2)


@in_a_loop
async def test_the_events_of_responses_are_openais_in_their_order():
    tools = [{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "sums", "description": "Of sums."}]
    tools[1]["tools"] = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    body = {"input": HI, "tools": tools, "reasoning": {"summary": "auto", "effort": "medium"}, "store": False}
    body |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {}}
    turn = f"<think>\n{THOUGHT}\n</think>\n\n{TEXT}{called('patch', input='+a')}{called('sums__add', a=1)}"
    async with served(turn, "Done.") as rota:
        async with rota.http.stream("POST", "responses", json=body | {"stream": True}) as reply:
            events = [event async for event in events_of(reply)]
        response = events[-1]["response"]
        reasoning, _, patch, add = response["output"]
        results = [
            {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"} for call in (patch, add)
        ]
        await rota.http.post("responses", json=body | {"input": [*HI, *response["output"], *results]})
        unstored = await rota.http.post("responses", json={"input": "Hi", "previous_response_id": response["id"]})
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    assert " ".join(name for name, last in zip(names, ["", *names], strict=False) if name != last) == (
        "created in_progress output_item.added reasoning_summary_part.added reasoning_summary_text.delta "
        "reasoning_summary_text.done reasoning_summary_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"
    )
    assert (reasoning["summary"][0]["text"], patch["input"], add["namespace"], add["name"]) == (
        *(THOUGHT, "+a", "sums", "add"),
    )
    assert (len(rota.trajectory.sequences), rota.trajectory.turns, unstored.status_code) == (1, 2, 400)


@in_a_loop
async def test_a_stop_string_is_named_and_not_streamed():
    async with served("Twenty-one letters.\nObservation: more") as rota:
        asked = {"model": "policy", "max_tokens": 99, "messages": HI, "stop_sequences": ["x!", "\nObservation:"]}
        async with rota.claude.messages.stream(**asked) as stream:
            texts, reply = [text async for text in stream.text_stream], await stream.get_final_message()
    assert ("".join(texts), len(texts) > 1) == ("Twenty-one letters.", True)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "\nObservation:")


@in_a_loop
async def test_later_system_messages_stay_in_place_for_a_template_that_takes_only_one():
    first = [*HI, {"role": "system", "content": "It is noon."}]
    later = [*first, {"role": "assistant", "content": "One."}, *HI, {"role": "system", "content": "It is night."}]
    async with served("</think>One.", "</think>Two.", "</think>Three.", chat=qwen("qwen3_5_think")) as rota:
        for messages in (first, later):
            await rota.claude.messages.create(model="policy", max_tokens=99, system="Add.", messages=messages)
        developer = {"role": "developer", "content": "Be brief."}
        await rota.gpt.responses.create(model="policy", instructions="Add.", input=[developer, *HI])
    continued, other = (qwen("qwen3_5_think").tokenizer.decode(one.ids) for one in rota.trajectory.sequences)
    assert "user\nHi\n\nIt is night.<|im_end|>" in continued
    assert other.startswith("<|im_start|>system\nAdd.\n\nBe brief.<|im_end|>")


@in_a_loop
async def test_omitted_thinking_returns_in_a_rewritten_history_and_a_deferred_tool_is_shown_once_it_is_found():
    tools = [
        {"name": "search", "input_schema": SCHEMA},
        {"name": "hidden", "input_schema": SCHEMA, "defer_loading": True},
    ]
    body = {"max_tokens": 999, "tools": tools, "thinking": {"type": "adaptive", "display": "omitted"}}
    async with served(f"<think>\n{THOUGHT}\n</think>\n\n{called('search')}", "Done.") as rota:
        thinking, call = (await rota.http.post("messages", json=body | {"messages": HI})).json()["content"]
        found = {"type": "tool_result", "tool_use_id": call["id"]}
        found["content"] = [{"type": "tool_reference", "tool_name": "hidden"}]
        history = [*HI, {"role": "assistant", "content": [thinking, call]}, {"role": "user", "content": [found]}]
        await rota.http.post("messages", json=body | {"system": "Another.", "messages": history})
    first, second = (qwen().tokenizer.decode(one.prompt_ids) for one in rota.trajectory.sequences)
    assert (thinking["thinking"], THOUGHT in second, "hidden" in first, "hidden" in second) == ("", True, False, True)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"reasoning_effort": "none"}),
        ("responses", {"reasoning": {"effort": "none"}}),
        ("messages", {"thinking": {"type": "disabled"}}),
    ],
)
@in_a_loop
async def test_thinking_is_switched_off_by_the_template(route, fields):
    async with served("One.") as rota:
        await rota.http.post(route, json=BODIES[route] | fields)
    assert read_by_the_policy(rota).endswith("<think>\n\n</think>\n\nOne.<|im_end|>")


@in_a_loop
async def test_a_format_and_a_tool_choice_reach_the_sampler():
    form = {"type": "json_schema", "schema": SCHEMA}
    functions = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("add", "other")]
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("add", "other")]
    async with served(*["{}"] * 4, chat=plain_chat()) as rota:
        for route, fields in [
            ("responses", {"text": {"format": form | {"name": "reply"}}}),
            ("messages", {"output_config": {"format": form}}),
            ("responses", {"tools": functions, "tool_choice": {"type": "function", "name": "other"}}),
            ("messages", {"tools": tools, "tool_choice": {"type": "tool", "name": "other"}}),
        ]:
            await rota.http.post(route, json=BODIES[route] | fields | {"stream": True})
    forced = [(one.constraint.schema, [tool["name"] for tool in one.constraint.tools]) for one in rota.requests]
    assert forced == [(SCHEMA, [])] * 2 + [(None, ["other"])] * 2
    assert all(one.grammar and one.max_tokens > 256 for one in rota.requests)


REFUSED = [
    ("responses", {"background": True}, "`background`"),
    ("responses", {"tools": [{"type": "web_search"}]}, "`tools.web_search`"),
    ("responses", {"include": ["message.output_text.logprobs"]}, "`include.message"),
    ("responses", {"text": {"verbosity": "low"}}, "`text.verbosity`"),
    ("responses", {"reasoning": {"effort": "low"}}, "`reasoning.effort`"),
    ("responses", {"reasoning": {"effort": "high"}}, "`reasoning.effort`"),
    ("chat/completions", {"reasoning_effort": "high"}, "`reasoning_effort`"),
    ("chat/completions", {"chat_template_kwargs": {"reasoning_effort": "medium"}}, "kwargs.reasoning_effort`"),
    ("messages", {"output_config": {"effort": "medium"}}, "`output_config.effort`"),
    ("responses", {"parallel_tool_calls": False}, "`parallel_tool_calls`"),
    ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id`"),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0"),
    ("messages", {"top_k": 5}, "sampling.top_k"),
    ("messages", {"mcp_servers": [{}]}, "`mcp_servers`"),
    ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`tools.bash_20250124`"),
    ("messages", {"thinking": {"type": "enabled", "budget_tokens": 998}}, "`thinking`"),
    ("messages", {"thinking": {"type": "enabled", "budget_tokens": 5}}, "`thinking.budget_tokens`"),
    ("messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "`context_management`"),
    ("messages", {"messages": [*HI, {"role": "assistant", "content": "It is"}]}, "prefilled"),
    ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0"),
]


@in_a_loop
async def test_a_field_with_no_effect_is_refused_by_name_before_a_stream_begins():
    async with served(chat=plain_chat()) as rota:
        for route, fields, name in REFUSED:
            reply = await rota.http.post(route, json=BODIES[route] | fields | {"stream": True})
            assert (reply.status_code, name in reply.json()["error"]["message"]) == (400, True), reply.text
        with pytest.raises(anthropic.AuthenticationError) as refused:
            await rota.claude.with_options(api_key="another").messages.create(model="policy", **BODIES["messages"])
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")


@in_a_loop
async def test_a_cut_turn_says_so_but_the_notice_of_a_limit_lets_a_harness_end():
    limits = replace(ROOMY, turns=1, turn_tokens=9)
    async with served(TEXT, limits=limits) as rota:
        replies = [await rota.gpt.responses.create(model="policy", input="Hi") for _ in range(2)]
    assert [reply.status for reply in replies] == ["incomplete", "completed"]
    async with served(TEXT, limits=limits) as rota:
        replies = [await rota.claude.messages.create(model="policy", **BODIES["messages"]) for _ in range(2)]
    assert [reply.stop_reason for reply in replies] == ["max_tokens", "end_turn"]


@in_a_loop
async def test_a_rewritten_history_is_bounded_by_its_own_length_and_not_with_the_earlier_ones():
    async with served(*["One."] * 4, limits=replace(ROOMY, tokens=150, new_tokens=50)) as rota:
        replies = [await rota.gpt.responses.create(model="policy", input="x" * size) for size in (100, 101, 102, 150)]
    assert [reply.output_text for reply in replies] == [*["One."] * 3, "[The rollout is at its limit.]"]
