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
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=response is None))


def encode(tokenizer: Any, prompts: Sequence[Prompt], responses: Sequence[str] | None = None) -> list[list[int]]:
    texts = [render(tokenizer, prompt, responses[i] if responses else None) for i, prompt in enumerate(prompts)]
    # A template, or text that starts with BOS, has brought its own special tokens.
    complete = [
        (not isinstance(prompt, str) and bool(tokenizer.chat_template))
        or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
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
