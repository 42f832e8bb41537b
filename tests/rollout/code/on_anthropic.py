import anthropic.resources.messages  # noqa: F401 (the client would import it in each rollout)
from anthropic import Anthropic

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


def agent(row, base_url, api_key):

    client, messages = Anthropic(base_url=base_url, api_key=api_key), [{"role": "user", "content": row["prompt"]}]
    tools = [{"name": "add", "description": "Adds two numbers.", "input_schema": PARAMETERS}]
    while True:
        with client.messages.stream(model="policy", max_tokens=99, messages=messages, tools=tools) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return len(messages) + reply.usage.output_tokens
        results = [
            {"type": "tool_result", "tool_use_id": one.id, "content": str(sum(one.input.values()))} for one in calls
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
