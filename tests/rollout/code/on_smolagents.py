import openai.resources.chat  # noqa: F401 (the client would import it in each rollout)
from smolagents import CodeAgent, OpenAIModel


def coding(row, base_url, api_key):

    agent = CodeAgent([], OpenAIModel("policy", api_base=base_url, api_key=api_key), max_steps=5, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Write code. " * 20  # its own would take 9,000 of this model's tokens
    agent.run(row["prompt"])
    return sum(step.token_usage.output_tokens for step in agent.memory.steps[1:])
