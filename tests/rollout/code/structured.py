"""Agents that ask for a temperature, a call or a format, through the real clients."""

import json
from typing import Literal

import openai
import openai.resources.chat  # the client would import it in each rollout
from pydantic import BaseModel

ASKED = {"model": "policy", "messages": [{"role": "user", "content": "Tide?"}]}


class Tide(BaseModel):
    port: Literal["north", "south"]
    is_high: bool


def parses(row, base_url, api_key):
    """Gives a reward only if every reply is what was asked for."""
    completions = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
    tide = completions.parse(**ASKED, response_format=Tide, temperature=0.7).choices[0].message.parsed
    tools = [openai.pydantic_function_tool(Tide, name=name) for name in ("tide", "other")]
    named = {"type": "function", "function": {"name": "other"}}
    (first,) = completions.parse(**ASKED, tools=tools, tool_choice="required", top_p=0.9).choices[0].message.tool_calls
    (second,) = (
        completions.create(**ASKED, tools=tools, tool_choice=named, temperature=1.3).choices[0].message.tool_calls
    )
    assert (second.function.name, set(json.loads(second.function.arguments))) == ("other", {"port", "is_high"})
    return tide.is_high + 2 * first.function.parsed_arguments.is_high + 4 * (tide.port == "north")


def greedy(row, base_url, api_key):
    openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(**ASKED, temperature=0, max_tokens=6)
    return 0


async def typed_output(row, base_url, api_key):
    from agents import Agent, OpenAIChatCompletionsModel, Runner

    model = OpenAIChatCompletionsModel("policy", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = await Runner.run(Agent(name="tides", model=model, output_type=Tide), "Tide?")
    return float(result.final_output.is_high)
