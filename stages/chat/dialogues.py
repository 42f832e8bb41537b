"""This module encodes a dialogue in which every turn of the assistant is trained on.

A template that marks those turns says itself which tokens count. With any other, each turn is encoded as generation
would give it, after the prompt that generation would see. Turns share a sequence for as long as each prompt continues
the tokens before it, so a template that rewrites earlier turns gives several sequences.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from stages.chat import Message, Prompt, Response, Unrenderable, as_turn, is_switched_off
from stages.chat.tokens import Chat
from stages.chat.turns import lost_part, require_calls
from stages.images.references import has_images

SPLIT = (
    "A later prompt does not always continue the tokens of an earlier turn, as when the chat template drops earlier "
    "reasoning. Such a dialogue is trained on as several sequences, which takes longer; flows.data shows them."
)
UNPROMPTED = "Some dialogues open with a turn of the assistant that no prompt leads to. It is not trained on."
PARTLY_MARKED = (
    "data.train_on=all follows the chat template's own marks, which leave out reasoning or a stop token of some turns. "
    "data.train_on=auto trains on those too."
)


class TrainedTurns(NamedTuple):
    prompt_ids: list[int]  # up to the first token that counts
    response_ids: list[int]
    loss_mask: list[bool]  # for `response_ids`
    last_turn: int  # the index in the dialogue of this sequence's last turn


def trained_turns(messages: Sequence[Message]) -> list[int]:
    return [at for at, one in enumerate(messages) if one["role"] == "assistant" and not is_switched_off(one)]


def encode_last_turn(chat: Chat, prompt: Prompt, response: Response) -> list[TrainedTurns]:
    ((start, end),) = chat.encode_exchanges([prompt], [response])
    return [TrainedTurns(start, end, [True] * len(end), 0 if isinstance(prompt, str) else len(prompt))]


def encode_dialogue(chat: Chat, prompt: Prompt, response: Response, by_any_marks: bool = False) -> list[TrainedTurns]:
    """Encode a dialogue. Marks that leave out reasoning or a stop token are followed only with `by_any_marks`."""
    if isinstance(prompt, str):
        return encode_last_turn(chat, prompt, response)
    messages = [*prompt, as_turn(response)]
    # The marks are of the tokenizer's ids, which lack what a processor adds.
    has_marks = chat.template and chat.template.marks_turns and not (has_images(prompt) or chat.opening_ids)
    marked = _as_marked(chat, messages, by_any_marks) if has_marks else None
    return [marked] if marked else _turn_by_turn(chat, messages)


def _as_marked(chat: Chat, messages: list[Message], by_any_marks: bool) -> TrainedTurns | None:
    """Return None where the marks lose a part of a turn, or cannot tell one that is switched off from the others."""
    assert chat.template
    ids, mask = chat.template.marked(messages)
    runs = [list(run) for counts, run in groupby(range(len(ids)), mask.__getitem__) if counts]
    turns = [message for message in messages if message["role"] == "assistant"]
    if any(map(is_switched_off, turns)):
        if len(runs) != len(turns):
            return None
        runs = [run for run, turn in zip(runs, turns, strict=True) if not is_switched_off(turn)]
    counted = {at for run in runs for at in run} - {0}  # nothing predicts the first token
    if not counted:
        return None
    text = chat.template.finished(messages)
    require_calls(messages[-1], text)  # those of earlier turns were checked with the prompt
    trained_text = chat.tokenizer.decode([ids[at] for at in sorted(counted)])
    hides_a_part = any(lost_part(turn, trained_text) for turn in turns if not is_switched_off(turn))
    if hides_a_part or not all(any(ids[at] in chat.stop_ids for at in run) for run in runs):
        if not by_any_marks:
            return None
        chat.notes.add(PARTLY_MARKED)
    first = min(counted)
    return TrainedTurns(ids[:first], ids[first:], [at in counted for at in range(first, len(ids))], len(messages) - 1)


def _turn_by_turn(chat: Chat, messages: list[Message]) -> list[TrainedTurns]:
    turns = trained_turns(messages)
    if len(turns) > 1 and not _is_prompted(chat, messages[: turns[0]]):
        chat.notes.add(UNPROMPTED)
        turns = turns[1:]
    sequences: list[TrainedTurns] = []
    for at in turns:  # one at a time, since all the prompts together grow with the square of the turns
        ((start, end),) = chat.encode_exchanges([messages[:at]], [messages[at]])
        so_far = sequences[-1].prompt_ids + sequences[-1].response_ids if sequences else []
        if so_far and start[: len(so_far)] == so_far:
            earlier, between = sequences.pop(), start[len(so_far) :]
            mask = earlier.loss_mask + [False] * len(between) + [True] * len(end)
            sequences.append(TrainedTurns(earlier.prompt_ids, earlier.response_ids + between + end, mask, at))
        else:
            sequences.append(TrainedTurns(start, end, [True] * len(end), at))
    if len(sequences) > 1:
        chat.notes.add(SPLIT)
    return sequences


def _is_prompted(chat: Chat, before: list[Message]) -> bool:
    """Return whether `before` renders as a prompt. A greeting has no question, and some templates want one."""
    if any(message["role"] == "user" for message in before):
        return True
    try:
        return bool(before and chat.prompt_text(before))
    except Unrenderable:
        return False
