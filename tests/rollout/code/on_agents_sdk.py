from unittest.mock import Mock

import openai.resources.chat  # noqa: F401 (the client would import it in each rollout)
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_trace_processors
from openai import AsyncOpenAI


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def agent(row, base_url, api_key, api=OpenAIChatCompletionsModel):
    model = api("policy", AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = Runner.run_streamed(Agent(name="adder", instructions="Add.", tools=[add], model=model), row["prompt"])
    async for _ in result.stream_events():
        pass
    return sum(item.type == "tool_call_output_item" for item in result.new_items)


async def on_responses(row, base_url, api_key):
    return await agent(row, base_url, api_key, OpenAIResponsesModel)


async def traced(row, base_url, api_key):
    """Gives the number of traces that the library would have uploaded."""
    uploader = Mock()
    set_trace_processors([uploader])
    await agent(row, base_url, api_key)
    return uploader.on_trace_end.call_count
