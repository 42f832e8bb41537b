"""Scripted replies for the core, and a small real model that calls tools by chance for whole runs."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from conf.load import load_config
from stages.engines.requests import Completion
from stages.rollout.adapters import RolloutDriver, RolloutTask
from stages.rollout.conversation import Conversation, TurnRules
from stages.rollout.endpoint import AgentEndpoint
from stages.rollout.outages import Outages
from stages.rollout.processes import UserCode

CODE = Path(__file__).with_name("code")
MCP_OVER_STDIO = f"+rollout.mcp_servers.sums={{command:{sys.executable},args:[{CODE}/mcp_server.py]}}"
ROOMY = TurnRules(turns=16, turn_tokens=None, new_tokens=10**5, tokens=10**5)
TEMPLATE = (
    "{% for tool in tools or [] %}<turn>tool {{ tool.function.name }}</s>{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def called(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def scripted(chat, replies, limits=ROOMY, delay_s=0, images=None):
    """A conversation whose policy gives these texts or ids in turn."""
    left, reply = iter(replies), None

    async def complete(request):
        nonlocal reply
        await asyncio.sleep(delay_s)
        begun = len(request.input.response)
        reply = reply if begun else next(left)
        # `chat.ids` would make an image of a reference, which a policy can only spell.
        spelt = chat.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        ids = spelt[begun : begun + request.max_tokens]
        return Completion(np.array(ids), np.full(len(ids), -0.5), ids[-1] in chat.stop_ids, np.zeros(len(ids), int))

    async def with_chat(function, *args):
        return function(chat, *args)

    conversation = Conversation(complete, with_chat, limits, 0, {}, images)
    conversation.again = lambda: scripted(chat, replies, limits, delay_s, images)
    return conversation


def user_code(*overrides):
    return UserCode(load_config(list(overrides)))


@dataclass(frozen=True)
class ScriptedTask(RolloutTask):
    script: Conversation  # each attempt has a new one with the same replies


async def rolled_out(code, conversation, row=None, group_seed=0, prompt="Go."):
    async with AsyncExitStack() as stack:
        endpoint = AgentEndpoint("127.0.0.1", code.for_the_policy) if code.settings.has_agent else None
        if endpoint:
            serving = asyncio.create_task(endpoint.serve())
            stack.push_async_callback(asyncio.wait, [serving])
            stack.callback(serving.cancel)

        def attempt(task, patience):
            return RolloutDriver(code, endpoint, task.script.again(), task, patience).run()

        return await Outages(code, attempt).run(ScriptedTask(prompt, row or {}, 0, group_seed, {}, conversation))


def policy(*turns, limits=ROOMY):
    return scripted(plain_chat(), [f"{turn}</s>" for turn in (*turns, "Done.")], limits)


def roll(code, *turns, limits=ROOMY, **options):
    return asyncio.run(rolled_out(code, policy(*turns, limits=limits), **options))


@cache
def plain_chat():
    from tests.chat.support import chat_for

    return chat_for(TEMPLATE)


def results_of(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


def save_caller(folder, call=None, **shape):
    """A Llama whose head favours a few tokens: a whole call, a whole guess, two letters and the end of a turn."""
    import torch
    import transformers

    from stages.model_files.folders import load_tokenizer
    from stages.model_files.random_models import random_shape

    tokenizer = load_tokenizer("random:llama")
    wholes = [call or called("add", a=1, b=2), "\\boxed{7}"]
    tokenizer.add_tokens(wholes)
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    shape = random_shape("random:llama") | shape | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shape))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.5
        for token, weight in zip([*wholes, "</s>", "a", "b"], (1.6, 1.5, 1.6, 1.4, 1.4), strict=True):
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(token), 0] = weight
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def small_run(model, workflow="grpo"):
    return [
        *(f"workflow={workflow}", f"models.policy.path={model}", f"models.teacher.path={model}"),
        *("workflow.samples_per_prompt=4", "runtime.sample_per_episode=8", "runtime.train_global_batch_size=8"),
        *("runtime.num_episode=2", "runtime.offload=never", "runtime.eval_episode_interval=0"),
        *("sampling.max_new_tokens=256", "rollout.max_turns=5", "data.max_prompt_tokens=256"),
    ]


FIVE_TURNS = [f"rollout.environment={CODE}/environments.py:FiveSteps", "rollout.max_turn_tokens=6"]
