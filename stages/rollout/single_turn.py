"""A task without tools is sampled here, in a run whose other tasks have several turns."""

from typing import Any

from stages.chat import Prompt
from stages.chat.tokens import Chat
from stages.chat.trajectory import TokenSequence, Trajectory
from stages.engines.inputs import ModelInput
from stages.engines.requests import Request
from stages.rollout import encoding
from stages.rollout.conversation import TOKENS, Complete, TurnRules, WithChat


async def single_turn(
    complete: Complete, with_chat: WithChat, rules: TurnRules, prompt: Prompt, seed: int, inputs: dict[str, Any]
) -> Trajectory:
    """Sample the response that the op `generate` would. A text prompt stays text, and needs no chat template."""
    ids, open_reasoning = await with_chat(encoding.as_in_the_data, prompt)
    given = ModelInput.of(ids, **inputs)
    room = min(rules.new_tokens, rules.tokens - len(ids))
    completion = await complete(Request(given, room, seed, rules.sampling, records_sets=rules.records_sets))
    sequence = TokenSequence(ids)
    sequence.add_turn([], completion, rules.sampling.temperature)
    texts = await with_chat(encoding.texts, [ids, sequence.response_ids])
    return Trajectory(
        prompt,
        sequences=[sequence],
        response=await with_chat(Chat.decode, sequence.response_ids),
        open_reasoning=open_reasoning,
        transcript=[{"row": 0, "trained": bool(place), "text": text} for place, text in enumerate(texts)],
        limit="" if completion.stopped else TOKENS,
        is_single_turn=True,
        turns=1,
        context_tokens=len(ids),
        cached_tokens=completion.cached_tokens,
    )
