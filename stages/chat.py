"""From text or messages to token ids: one pass through the chat template, and at most one BOS token."""

from collections.abc import Sequence
from typing import Any

Prompt = str | Sequence[dict[str, Any]]


def render(tokenizer: Any, prompt: Prompt, response: str | None = None) -> str:
    """The text that a model sees: a prompt to go on from, or with `response` a finished exchange."""
    if isinstance(prompt, str):
        return prompt + (response or "")
    messages = list(prompt) if response is None else [*prompt, {"role": "assistant", "content": response}]
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages)
    tools = messages[0].get("tools")  # a row's tools travel on its first message
    return str(
        tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=response is None)
    )


def encode(tokenizer: Any, prompts: Sequence[Prompt], responses: Sequence[str] | None = None) -> list[list[int]]:
    texts = [render(tokenizer, prompt, responses[i] if responses else None) for i, prompt in enumerate(prompts)]
    # A template, or text that starts with BOS, has brought its own special tokens.
    bos = tokenizer.bos_token
    complete = [
        _is_templated(tokenizer, prompt) or bool(bos and text.startswith(bos))
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    encoded: list[list[int]] = [[] for _ in texts]
    for has_special_tokens in set(complete):
        rows = [row for row, flag in enumerate(complete) if flag == has_special_tokens]
        result = tokenizer(
            [texts[row] for row in rows],
            add_special_tokens=not has_special_tokens,
            return_attention_mask=False,
            verbose=False,
        )
        for row, ids in zip(rows, result["input_ids"], strict=True):
            encoded[row] = ids
    return encoded


def encode_exchanges(
    tokenizer: Any, prompts: Sequence[Prompt], responses: Sequence[str]
) -> list[tuple[list[int], list[int]]]:
    """Each finished exchange up to its end token, as a prompt's ids and a response's. Neither is empty.

    A token that spans the two belongs to the response. With no prompt, the first token stands in for one.
    """
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    eos = tokenizer.eos_token_id
    exchanges = []
    for prompt, start, ids in zip(
        prompts, encode(tokenizer, prompts), encode(tokenizer, prompts, responses), strict=True
    ):
        split = next((at for at, (a, b) in enumerate(zip(start, ids, strict=False)) if a != b), len(start))
        last = next((at for at in reversed(range(split, len(ids))) if ids[at] in special), None)
        if _is_templated(tokenizer, prompt) and last is not None and not tokenizer.decode(ids[last + 1 :]).strip():
            ids = ids[: last + 1]  # the line break after the end of a turn is never generated
        elif eos is not None and (ids[-1:] != [eos] or len(ids) == 1):
            ids = [*ids, eos]
        split = max(1, min(split, len(ids) - 1))
        exchanges.append((ids[:split], ids[split:]))
    return exchanges


def _is_templated(tokenizer: Any, prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and bool(tokenizer.chat_template)
