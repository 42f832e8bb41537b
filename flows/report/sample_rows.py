"""Samples as rows of plain text, for a table."""

from typing import Any


def sample_rows(samples: list[dict[str, Any]], longest: int) -> list[dict[str, str]]:
    def cut(text: str) -> str:
        text = text.encode(errors="replace").decode()
        return text if len(text) <= longest else text[:longest] + " [...]"

    rows = []
    for sample in samples:
        row = {"prompt": cut(prompt_text(sample.get("prompt", ""))), "response": cut(sample.get("response", ""))}
        if "chosen" in sample:
            row["chosen"] = "yes" if sample["chosen"] else "no"
        for name in (name for name in sample if name.startswith("score")):
            row[name.replace("score", "reward", 1)] = (
                f"{sample[name]:.3f}" if isinstance(sample[name], int | float) else "missing"
            )
        rows.append(row)
    return rows


def prompt_text(prompt: Any) -> str:
    if isinstance(prompt, list):
        return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
    return str(prompt)
