import asyncio
import contextlib
import json
import time

import openai
import openai.resources.chat  # the client would import it in each rollout

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


async def calling(row, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    messages, calls = [{"role": "user", "content": row["prompt"]}], 0
    while True:
        if row.get("stream"):
            async with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
                reply = [event async for event in stream][-1] and stream.current_completion_snapshot
        else:
            reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, temperature=0)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return calls
        for call in message.tool_calls:
            calls += 1
            result = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def forgetting(row, base_url, api_key):
    """Two turns in one history, and then one in another."""
    ask = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    messages = [{"role": "user", "content": row["prompt"]}]
    messages += [ask(model="any", messages=messages, max_tokens=4).choices[0].message, messages[0]]
    second = ask(model="any", messages=messages, max_tokens=4).choices[0].message.content
    last = ask(model="any", messages=[{"role": "user", "content": f"In short: {second}"}], max_tokens=4)
    return len(second) + last.usage.completion_tokens


async def any_of_them(row, base_url, api_key):
    if row.get("does") == "hang":
        time.sleep(3600)
    if row.get("does") == "nothing":
        return 1
    if row.get("does") == "embed":
        await openai.AsyncOpenAI(base_url=base_url, api_key=api_key).embeddings.create(model="any", input="Hi")
    if row.get("does") == "insist":
        while True:
            with contextlib.suppress(openai.APIError):
                await calling(row, base_url, api_key)
    if row.get("does") == "hurry":
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=0.5, max_retries=9)
        reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        return len(reply.choices[0].message.content)
    if row.get("does") == "ask":
        create = openai.AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        for fields in row["fields"]:
            await create(model="any", messages=[{"role": "user", "content": "Hi"}], extra_body=fields)
        return 1
    if row.get("does") == "guess":
        api_key = "another"
    if row.get("does") == "forget":
        return await asyncio.to_thread(forgetting, row, base_url, api_key)
    return await calling(row, base_url, api_key)
